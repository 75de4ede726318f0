"""Take steps on a torch network, towards a loss that is given as data or as a function."""

from collections.abc import Callable, Iterable
from itertools import count

import torch
from torch import Tensor
from torch.nn import functional

# The optimiser classes import torch's compiler: 70 MB and 2 s for the same fused kernel.
from torch.optim.sgd import sgd

from edge_sdk.data.examples import Indices
from edge_sdk.engines.torch.network import Network
from edge_sdk.learning.fit import Engine, FitConfig, Metrics
from edge_sdk.learning.loop import take_steps
from edge_sdk.learning.recipe import DAMPING, FAINT, FILTERS_AT_ONCE, Loss, Optimiser
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.tensors import Arrays
from fedfit_core.support.errors import InputError
from fedfit_export.inputs import modality_of
from fedfit_export.inputs.samples import Samples

Objective = Callable[[Network, Tensor, Tensor], Iterable[Tensor]]
"""The terms of one batch's loss, the main one first.

Each is differentiated before the next is computed, so only one's activations are in memory.
"""


def prepare_process(engine: Engine) -> None:
    # Weight decay drives unused weights into denormals, which are many times slower.
    torch.set_flush_denormal(True)
    torch.zeros(1, device=processor_for(engine))


def processor_for(engine: Engine) -> torch.device:
    if engine != Engine.TORCH_GPU:
        return torch.device("cpu")
    if gpu := torch.accelerator.current_accelerator(check_available=True):
        return gpu
    raise InputError(
        f"torch {torch.__version__} finds no GPU: install a build for it, or use another engine"
    )


def cross_entropy(network: Network, samples: Tensor, labels: Tensor) -> Iterable[Tensor]:
    yield functional.cross_entropy(network(samples), labels)


def objective_of(network: Network, loss: Loss, seed: int) -> Objective:
    for name, scale in loss.output_scales.items():
        network.layers[name].register_forward_hook(lambda _, __, out, scale=scale: out * scale)
    slices, turns = [network.slice_index(widths) for widths in loss.smaller_sizes], loss.turns(seed)
    prior, present = (
        None if array is None else torch.from_numpy(array).to(network.processor)
        for array in (loss.log_prior, loss.present_classes)
    )

    def adjusted(logits: Tensor) -> Tensor:
        logits = logits if present is None else logits * present
        return logits if prior is None else logits + prior

    def objective(network: Network, samples: Tensor, labels: Tensor) -> Iterable[Tensor]:
        targets, smoothing = labels, loss.label_smoothing
        if prior is not None:
            targets = (1 - smoothing) * functional.one_hot(labels, len(prior))
            targets += smoothing * prior.softmax(0)
        yield functional.cross_entropy(logits := adjusted(network(samples)), targets)
        if slices:
            targets = targets + loss.distillation * (logits.detach().softmax(1) - targets)
            yield functional.cross_entropy(adjusted(network(samples, slices[next(turns)])), targets)

    return objective


class TorchTrainer:
    def __init__(
        self,
        network: Network,
        objective: Objective,
        optimiser: Optimiser,
        seed: int,
        after_step: Callable[[int], None] = lambda step: None,
    ) -> None:
        torch.manual_seed(seed)
        self._network, self._objective = network.train(), objective
        self._optimiser = TorchOptimiser(network, optimiser)
        self.modality = modality_of(network.image)
        self._after_step, self._steps = after_step, count()

    def step(self, samples: Samples, labels: Indices, pace: float) -> float:
        losses = []
        batch = (torch.from_numpy(array).to(self._network.processor) for array in (samples, labels))
        for term in self._objective(self._network, *batch):
            term.backward()  # type: ignore[no-untyped-call]
            losses.append(term.item())
        self._optimiser.step(pace, losses[0])
        self._after_step(next(self._steps))
        return losses[0]

    def arrays(self) -> Arrays:
        return self._network.arrays()


def fit(
    network: Network,
    work: FitConfig,
    settings: TrainingSettings,
    objective: Objective = cross_entropy,
    after_step: Callable[[int], None] = lambda step: None,
    filter_rate: float = 0,
) -> Metrics:
    """Train in place, for a method that has its own network or objective."""
    optimiser = Optimiser.of(settings, filter_rate)
    return take_steps(
        TorchTrainer(network, objective, optimiser, work.task.seed, after_step), work, settings
    )


class TorchOptimiser:
    def __init__(self, network: Network, settings: Optimiser) -> None:
        self._settings, filter_rate = settings, settings.filter_rate
        free = (spec for spec in network.layout.tensors.values() if spec.scale_free and filter_rate)
        in_filters = {id(network.layers[spec.node].weight) for spec in free}
        layers = (layer for name, layer in network.layers.items() if name != network.head)
        in_backbone = {id(p) for layer in layers for p in layer.parameters() if settings.body_rate}
        # From the network and not its layout, as a method may have added parameters of its own.
        learning: list[Tensor] = [p for p in network.parameters() if p.requires_grad]
        self._filters = [p for p in learning if id(p) in in_filters]
        self._backbone = [p for p in learning if id(p) in in_backbone - in_filters]
        self._others = [p for p in learning if id(p) not in in_backbone | in_filters]
        self._filter_norms = [filters.detach().norm().item() for filters in self._filters]
        self._filter_velocities = [torch.zeros_like(_rows(filters)) for filters in self._filters]
        self._velocities: list[list[Tensor | None]] = [
            [None] * len(group) for group in (self._others, self._backbone)
        ]

    @torch.no_grad()
    def step(self, pace: float, loss: float) -> None:
        settings = self._settings
        torch.nn.utils.clip_grad_norm_(self._others, settings.max_gradient_norm, foreach=True)
        self._descend(self._others, self._velocities[0], pace * settings.learning_rate)
        if settings.body_rate and self._backbone:
            self._scale_backbone_gradients(loss)
            self._descend(self._backbone, self._velocities[1], pace * settings.body_rate)
        for filters, velocity, norm in zip(
            self._filters, self._filter_velocities, self._filter_norms, strict=True
        ):
            velocity.mul_(settings.momentum)
            if filters.grad is not None:
                velocity.add_(_rows(filters.grad))
            direction = orthogonalised(velocity)
            length = pace * settings.filter_rate * norm * min(1, velocity.norm().item() / FAINT)
            _rows(filters).sub_(direction, alpha=length / max(direction.norm().item(), FAINT))
            filters.grad = None

    def _scale_backbone_gradients(self, loss: float) -> None:
        by_filter, slope, gradients = self._settings.target_loss is not None, 0.0, []
        for parameter in self._backbone:
            if (gradient := parameter.grad) is not None:
                axes = tuple(range(1, parameter.ndim)) if by_filter else ()
                size, steepness = (
                    torch.linalg.vector_norm(one, dim=axes or None, keepdim=True)
                    for one in (parameter, gradient)
                )
                gradients.append(gradient.mul_(size / steepness.clamp(min=FAINT)))
                slope += (size * steepness).sum().item()
        if (stretch := self._settings.backbone_stretch(loss, slope)) != 1:
            for gradient in gradients:
                gradient.mul_(stretch)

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


def orthogonalised(rows: Tensor) -> Tensor:
    """Each row less its part along those above it, at about unit length: Gram-Schmidt, damped.

    A gradient's rows are much alike, so plain steps teach all filters the same few things. In
    this order the leading channels, which every smaller size holds, keep their own direction.
    """
    blocks = []
    # Rows with a mean of zero have room for one fewer than their length.
    for block in torch.split(rows, max(1, min(FILTERS_AT_ONCE, rows.shape[1] - 1))):
        overlaps = block @ block.T
        overlaps.diagonal().add_(DAMPING * overlaps.diagonal().mean() + FAINT**2)
        # A diverged gradient must not raise here: the check of the update says what happened.
        factor, _ = torch.linalg.cholesky_ex(overlaps)
        blocks.append(torch.linalg.solve_triangular(factor, block, upper=False))
    return torch.cat(blocks)


def _rows(filters: Tensor) -> Tensor:
    """A view with a row for each filter, as they lie in channels-last memory."""
    return filters.permute(0, 2, 3, 1).view(len(filters), -1)
