"""FedMAP's probing: learn which channels matter, with the weights frozen."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_sdk.engines.torch.network import Network
from edge_sdk.engines.torch.trainer import fit
from edge_sdk.learning.fit import FitConfig, Metrics
from fedfit_core.methods.baselines import FedMapSettings
from fedfit_core.model.blueprint import Model
from fedfit_core.model.tensors import Arrays, Axis, Widths


def probe(
    model: Model, logits: Arrays, widths: Widths, work: FitConfig, settings: FedMapSettings
) -> tuple[Arrays, Metrics]:
    """Train a Bernoulli gate on each channel, and return the logits' changes, centred by group."""
    network = Network(model).requires_grad_(False)
    open_ = {group: width for group, width in widths.items() if width < len(logits[group])}
    changes = {group: nn.Parameter(torch.zeros(len(logits[group]))) for group in widths}
    network.add_module("probes", nn.ParameterList(changes.values()))
    gates: dict[str, Tensor] = {}
    for layer in model.blueprint.layers:
        axis = model.layout.channels[layer.inputs[0]]
        network.layers[layer.name].register_forward_pre_hook(
            lambda _, args, axis=axis: ([_gated(args[0][0], axis, gates)], *args[1:])
        )

    def objective(network: Network, images: Tensor, labels: Tensor) -> Iterable[Tensor]:
        penalty = torch.zeros(())
        for group, change in changes.items():
            # Offset, so that the gates start at the budget's share. With no channel to spare,
            # they stay almost all open and still learn an order.
            share = widths[group] / len(change) if group in open_ else 0.95
            start = torch.from_numpy(logits[group] - logits[group].mean())
            odds = torch.sigmoid(start + change + math.log(share / (1 - share)))
            gates[group] = torch.bernoulli(odds.detach()) + odds - odds.detach()
            penalty = penalty + (odds.mean() - share) ** 2
        yield functional.cross_entropy(network(images), labels) + settings.width_penalty * penalty

    steady = {"learning_rate": settings.probe_rate, "schedule": "constant", "weight_decay": 0}
    metrics = fit(network, work, settings.model_copy(update=steady), objective)
    return {g: (change - change.mean()).detach().numpy() for g, change in changes.items()}, metrics


def _gated(x: Tensor, axis: Axis, gates: dict[str, Tensor]) -> Tensor:
    parts = [gates[g].repeat_interleave(n) if g else torch.ones(n) for g, n in axis]
    return x * torch.cat(parts).view(-1, *[1] * (x.ndim - 2))
