"""ATTENDING's attention, which scores channels while a model trains with it."""

import math

import torch
from torch import Tensor, nn

from edge_sdk.engines.torch.network import MOST_IMAGES, Network, run_over
from edge_sdk.engines.torch.trainer import fit
from edge_sdk.learning.fit import FitConfig, Metrics
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.blueprint import Model
from fedfit_core.model.tensors import Arrays
from fedfit_core.model.topology import blocks_of

_LEAST_GROUP_SIZE = 4


class Attention(nn.Module):
    """Multiplies its input by a spatial gate and a channel gate, and sums what it let through."""

    def __init__(self, channels: int, is_spatial: bool) -> None:
        super().__init__()
        groups = math.gcd(16, channels)
        while groups > 1 and channels // groups < _LEAST_GROUP_SIZE:
            groups //= 2
        self._groups, self._is_spatial = groups, is_spatial
        self.of_average, self.of_maximum = (
            nn.GroupNorm(groups, channels),
            nn.GroupNorm(groups, channels),
        )
        # Starts as an even gate that is mostly open.
        self.scale = nn.Parameter(torch.zeros(groups, 1), requires_grad=is_spatial)
        self.shift = nn.Parameter(torch.ones(groups, 1), requires_grad=is_spatial)
        self.gate_sums = torch.zeros(channels)

    def forward(self, x: Tensor) -> Tensor:
        values = x.reshape(len(x), x.shape[1], -1)
        gate = self._spatial_gate(values) if self._is_spatial else torch.ones_like(values)
        gated = values * gate
        pooled = self.of_average(gated.mean(2)) + self.of_maximum(gated.amax(2))
        gate = gate * torch.sigmoid(pooled)[:, :, None]
        if not self.training:
            self.gate_sums += gate.mean(2).sum(0)
        return (values * gate).view(x.shape)

    def _spatial_gate(self, values: Tensor) -> Tensor:
        grouped = values.reshape(len(values), self._groups, -1, values.shape[2])
        descriptors = grouped.mean(3, keepdim=True) + grouped.amax(3, keepdim=True)
        likeness = (grouped * descriptors).sum(2)
        likeness = nn.functional.layer_norm(likeness, likeness.shape[2:])
        gate = torch.sigmoid(likeness * self.scale + self.shift)
        return gate[:, :, None].expand_as(grouped).reshape(values.shape)


def score_channels(
    model: Model, work: FitConfig, settings: TrainingSettings
) -> tuple[Arrays, Arrays, Metrics]:
    """Train with attention. Returns the weights, and each group's mean gates."""
    network, attentions = Network(model), {}
    for group, block in blocks_of(model.blueprint).items():
        channels, *pixels = model.layout.shapes[block.end]
        attention = attentions[group] = Attention(channels, math.prod(pixels) > 1)
        network.add_module(f"attention_{len(attentions)}", attention)
        network.layers[block.end].register_forward_hook(
            lambda _, __, out, gate=attention: gate(out)
        )
    metrics = fit(network, work, settings)
    examples = work.examples.sample(MOST_IMAGES)
    list(run_over(network.eval(), examples))
    scores = {group: (each.gate_sums / len(examples)).numpy() for group, each in attentions.items()}
    return network.arrays(), scores, metrics
