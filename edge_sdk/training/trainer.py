"""The training loop that every method shares. A method supplies the objective."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# The optimiser classes import torch's compiler: 70 MB and 2 s for the same fused kernel.
from torch.optim.sgd import sgd

from edge_sdk.methods import Assignment, Effort
from edge_sdk.training.batches import training_batches
from edge_sdk.training.network import Network
from fedfit_core.methods import TrainingSettings
from fedfit_core.protocol import Task

Objective = Callable[[Network, Tensor, Tensor], Iterable[Tensor]]
"""The terms of one batch's loss, the main one first.

Each is differentiated before the next is computed, so only one's activations are in memory.
"""

# A gradient below this is rounding noise, and is not scaled up to a full step.
_FAINT = 1e-6


def cross_entropy(network: Network, images: Tensor, labels: Tensor) -> Iterable[Tensor]:
    yield functional.cross_entropy(network(images), labels)


def learning_rate(settings: TrainingSettings, task: Task, share_of_round: float) -> float:
    """A cosine to the last round. With no last round, a slow decay that never reaches zero."""
    if settings.schedule == "constant":
        return settings.learning_rate
    rounds_done = task.round - 1 + share_of_round
    if task.last_round is None:
        return settings.learning_rate * max(0.1, 1 / math.sqrt(1 + rounds_done / 5))
    return settings.learning_rate * (1 + math.cos(math.pi * rounds_done / task.last_round)) / 2


def fit(
    network: Network,
    work: Assignment,
    settings: TrainingSettings,
    objective: Objective = cross_entropy,
    after_step: Callable[[int], None] = lambda step: None,
) -> Effort:
    """Train in place for the assignment's steps, or until its time is about to run out."""
    torch.manual_seed(work.task.seed)
    batches = training_batches(work.examples, settings, np.random.default_rng(work.task.seed))
    optimiser = _Sgd(network, settings)
    network.train()
    losses: list[float] = []
    started = work.link.now()
    for step in range(work.steps):
        work.link.checkpoint()
        now = work.link.now()
        if step and now + 2 * (now - started) / step > work.finish_by:
            break
        images, labels = map(torch.from_numpy, next(batches))
        for position, term in enumerate(objective(network, images, labels)):
            term.backward()  # type: ignore[no-untyped-call]
            if position == 0:
                losses.append(term.item())
        optimiser.step(learning_rate(settings, work.task, step / work.steps))
        after_step(step)
    return Effort(steps=len(losses), loss=float(np.mean(losses)), seconds=work.link.now() - started)


class _Sgd:
    """With a `body_rate`, layers below the head move in proportion to their own size.

    Published weights differ in scale by a factor of ten or more, and no one rate suits them all.
    """

    def __init__(self, network: Network, settings: TrainingSettings) -> None:
        self._settings = settings
        layers = (layer for name, layer in network.layers.items() if name != network.head)
        in_body = {id(p) for layer in layers for p in layer.parameters() if settings.body_rate}
        learning: list[Tensor] = [p for p in network.parameters() if p.requires_grad]
        self._body = [parameter for parameter in learning if id(parameter) in in_body]
        self._others = [parameter for parameter in learning if id(parameter) not in in_body]
        self._velocities: list[list[Tensor | None]] = [
            [None] * len(group) for group in (self._others, self._body)
        ]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        settings = self._settings
        torch.nn.utils.clip_grad_norm_(self._others, settings.max_gradient_norm, foreach=True)
        self._descend(self._others, self._velocities[0], rate)
        if settings.body_rate and self._body:
            for parameter in self._body:
                if parameter.grad is not None:
                    parameter.grad *= parameter.norm() / parameter.grad.norm().clamp(min=_FAINT)
            body_rate = settings.body_rate * rate / settings.learning_rate
            self._descend(self._body, self._velocities[1], body_rate)

    def _descend(
        self, parameters: list[Tensor], velocities: list[Tensor | None], rate: float
    ) -> None:
        sgd(
            parameters,
            [parameter.grad for parameter in parameters if parameter.grad is not None],
            velocities,
            fused=True,
            lr=rate,
            momentum=self._settings.momentum,
            weight_decay=self._settings.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None
