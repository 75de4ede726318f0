"""SpaFL's training: each unit is on while its mean weight size exceeds a trained threshold."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from edge_sdk.engines.torch.network import Network
from edge_sdk.engines.torch.trainer import fit
from edge_sdk.learning.fit import FitConfig, Metrics
from fedfit_core.methods.baselines import SpaFlSettings
from fedfit_core.model.blueprint import Model
from fedfit_core.model.tensors import Array, Arrays


class ThresholdGate(nn.Module):
    """Masks the rows of a compact weight, with a straight-through step.

    It holds the whole layer's thresholds, so those of absent units get the penalty's push too.
    """

    def __init__(self, stored: Array, compact: Array, living: list[int], thresholds: Array) -> None:
        super().__init__()
        self.thresholds = nn.Parameter(torch.tensor(thresholds))
        self._living, self._row_length = living, stored[0].size
        whole, held = (np.abs(w).reshape(len(w), -1).sum(1) for w in (stored[living], compact))
        self._absent_size = torch.from_numpy(whole - held)

    def forward(self, weight: Tensor) -> Tensor:
        mean_size = (weight.abs().flatten(1).sum(1) + self._absent_size) / self._row_length
        margin = mean_size - self.thresholds[self._living]
        mask: Tensor = (margin > 0) + margin - margin.detach()
        return weight * mask.view(-1, *[1] * (weight.ndim - 1))


def sparsity_penalty(gates: Iterable[ThresholdGate], alpha: float) -> Tensor:
    return alpha * torch.cat([gate.thresholds for gate in gates]).neg().exp().sum()


def fit_with_thresholds(
    stored: Model,
    compact: Model,
    living: dict[str, list[int]],
    thresholds: Arrays,
    work: FitConfig,
    settings: SpaFlSettings,
) -> tuple[Arrays, Arrays, Metrics]:
    """Returns the compact model's weights, and every unit's threshold."""
    network, gates = Network(compact), {}
    for layer, units in living.items():
        weights = (model.weights[f"{layer}.weight"] for model in (stored, compact))
        gates[layer] = ThresholdGate(next(weights), next(weights), units, thresholds[layer])
        parametrize.register_parametrization(network.layers[layer], "weight", gates[layer])

    def objective(network: Network, images: Tensor, labels: Tensor) -> Iterable[Tensor]:
        yield functional.cross_entropy(network(images), labels)
        yield sparsity_penalty(gates.values(), settings.alpha)

    def keep_in_range(_step: int) -> None:
        for gate in gates.values():
            gate.thresholds.data.clamp_(0, 1)

    metrics = fit(network, work, settings, objective, keep_in_range)
    for layer in living:
        parametrize.remove_parametrizations(
            network.layers[layer], "weight", leave_parametrized=False
        )
    return (
        network.arrays(),
        {g: gate.thresholds.detach().numpy() for g, gate in gates.items()},
        metrics,
    )
