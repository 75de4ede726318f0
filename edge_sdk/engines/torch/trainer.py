"""Take steps on a torch network, towards a loss that is given as data or as a function."""

from collections.abc import Callable, Iterable
from itertools import count

import torch
from torch import Tensor
from torch.nn import functional

from edge_sdk.data.examples import Indices
from edge_sdk.engines.torch.network import Network
from edge_sdk.engines.torch.optimiser import TorchOptimiser
from edge_sdk.learning.fit import Engine, FitConfig, Metrics
from edge_sdk.learning.loop import take_steps
from edge_sdk.learning.recipe import Loss, Optimiser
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
