"""The training loop that every method shares. A method supplies the objective."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_sdk.methods import Assignment, Effort
from edge_sdk.training.batches import training_batches
from edge_sdk.training.network import Network
from edge_sdk.training.optimiser import Optimiser
from fedfit_core.methods import TrainingSettings
from fedfit_core.protocol import Task

Objective = Callable[[Network, Tensor, Tensor], Iterable[Tensor]]
"""The terms of one batch's loss, the main one first.

Each is differentiated before the next is computed, so only one's activations are in memory.
"""


def cross_entropy(network: Network, images: Tensor, labels: Tensor) -> Iterable[Tensor]:
    yield functional.cross_entropy(network(images), labels)


def pace(settings: TrainingSettings, task: Task, share_of_round: float) -> float:
    """The share of the full learning rate. With no last round it falls slowly, never to zero."""
    if settings.schedule == "constant":
        return 1
    rounds_done = task.round - 1 + share_of_round
    if task.last_round is None:
        return max(0.1, 1 / math.sqrt(1 + rounds_done / 5))
    done = rounds_done / task.last_round
    if settings.schedule == "plateau":
        return min(1, 2 * (1 - done))
    return (1 + math.cos(math.pi * done)) / 2


def fit(
    network: Network,
    work: Assignment,
    settings: TrainingSettings,
    objective: Objective = cross_entropy,
    after_step: Callable[[int], None] = lambda step: None,
    filter_rate: float = 0,
) -> Effort:
    """Train in place for the assignment's steps, or until its time is about to run out."""
    torch.manual_seed(work.task.seed)
    batches = training_batches(work.examples, settings, np.random.default_rng(work.task.seed))
    optimiser = Optimiser(network, settings, filter_rate)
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
        optimiser.step(pace(settings, work.task, step / work.steps))
        after_step(step)
    return Effort(steps=len(losses), loss=float(np.mean(losses)), seconds=work.link.now() - started)
