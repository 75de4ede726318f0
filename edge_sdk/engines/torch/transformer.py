"""The teacher in torch, for an exported model that is loaded as a module."""

import math
from functools import reduce
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedfit_core.model.transformer import NORM_EPSILON, Transformer


class TransformerModule(nn.Module):
    def __init__(self, node: Transformer, channels: int) -> None:
        super().__init__()
        self._sizes, self._grid = node.architecture, node.grid
        for stage in range(self._sizes.depth + 1):
            shapes = self._sizes.stage_shapes(stage, channels, math.prod(node.grid))
            for role, shape in shapes.items():
                *path, name = role.split(".")
                reduce(_child, path, cast(nn.Module, self)).register_buffer(
                    name, torch.empty(shape)
                )

    def forward(self, planes: Tensor) -> Tensor:
        sizes, tensor = self._sizes, self.get_buffer
        sides = [sizes.patch * count for count in self._grid]
        if (factor := min(planes.shape[2] // sides[0], planes.shape[3] // sides[1])) > 1:
            planes = functional.avg_pool2d(planes, factor)
        planes = functional.interpolate(planes, sides, mode="bilinear")
        x = functional.conv2d(planes, tensor("0.filters"), stride=sizes.patch).flatten(2).mT
        x = torch.cat([tensor("0.token").expand(len(x), 1, -1), x + tensor("0.positions")], 1)
        for stage in range(1, sizes.depth + 1):
            parts = self._linear(stage, "qkv", _norm(x)).view(*x.shape[:2], 3 * sizes.heads, -1)
            queries, keys, values = parts.transpose(1, 2).chunk(3, 1)
            mixed = functional.scaled_dot_product_attention(queries, keys, values, scale=1)
            x = x + self._linear(stage, "mix", mixed.transpose(1, 2).flatten(2))
            x = x + self._linear(
                stage, "down", functional.gelu(self._linear(stage, "up", _norm(x)))
            )
        x = _norm(x) * tensor(f"{sizes.depth}.last.scale") + tensor(f"{sizes.depth}.last.offset")
        return torch.cat([x[:, 0], x[:, 1:].mean(1)], 1)

    def _linear(self, stage: int, layer: str, x: Tensor) -> Tensor:
        matrix, offset = (self.get_buffer(f"{stage}.{layer}.{one}") for one in ("matrix", "offset"))
        return x @ matrix + offset


def _norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=NORM_EPSILON)


def _child(module: nn.Module, name: str) -> nn.Module:
    if not hasattr(module, name):
        module.add_module(name, nn.Module())
    return module.get_submodule(name)
