"""The operations without weights, which a training network and a standalone module share."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedfit_core.model import operations as ops
from fedfit_core.model.blueprint import Node

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "elu": functional.elu,
    "mish": functional.mish,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
}


def weightless_layer(node: Node) -> nn.Module | None:
    match node:
        case ops.Pad():
            return nn.ZeroPad2d(node.last_axis_first)
        case ops.MaxPool():
            return nn.MaxPool2d(node.kernel, node.stride, node.padding, ceil_mode=node.ceil_mode)
        case ops.AveragePool():
            return nn.AvgPool2d(node.kernel, node.stride, node.padding)
        case ops.Resize():
            return nn.Upsample(node.size, mode="bilinear")
        case ops.Dropout():
            return nn.Dropout(node.rate)
    return None


def call_of(node: Node, inputs: Sequence[Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A function and its arguments, for an operation that has no layer."""
    match node:
        case ops.Activation(function="leaky_relu"):
            return functional.leaky_relu, (*inputs, node.slope)
        case ops.Activation():
            return _ACTIVATIONS[node.function], (*inputs,)
        case ops.GlobalPool():
            return torch.mean, (*inputs, (2, 3), True)
        case ops.Flatten():
            return torch.flatten, (*inputs, 1)
        case ops.Unflatten():
            return operator.getitem, (*inputs, (..., None, None))
        case ops.Select():
            return operator.getitem, (*inputs, (slice(None), list(node.indices)))
        case ops.Concat():
            return torch.cat, (list(inputs), 1)
    return operator.add if isinstance(node, ops.Add) else operator.mul, (*inputs,)
