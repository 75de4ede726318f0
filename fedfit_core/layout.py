"""The tensors that a blueprint needs, and their shapes and cost at any widths."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

from fedfit_core import blueprint as ops
from fedfit_core.blueprint import Blueprint, Node
from fedfit_core.groups import Axis, Segment, find_groups
from fedfit_core.shapes import Shape, infer_shapes

Widths = Mapping[str, int]
"""How many channels of each group a model keeps."""

WEIGHT = "weight"
"""The kind of tensor that gradients train."""
STATISTIC = "statistic"
"""The kind of tensor that batch norm collects."""


def axis_length(axis: Axis, widths: Widths) -> int:
    return sum(repeat * (1 if group is None else widths[group]) for group, repeat in axis)


@dataclass(frozen=True)
class TensorSpec:
    """`axes` are the leading, prunable dimensions; `kernel` is the rest."""

    node: str
    role: str
    axes: tuple[Axis, ...]
    kernel: Shape = ()
    kind: str = WEIGHT
    frozen: bool = False
    scale_free: bool = False
    """Multiplying it by a positive number changes nothing that the model computes."""

    @property
    def name(self) -> str:
        return f"{self.node}.{self.role}"

    def shape(self, widths: Widths) -> Shape:
        return (*(axis_length(axis, widths) for axis in self.axes), *self.kernel)


@dataclass(frozen=True)
class Layout:
    widths: Widths
    """The full width of each channel group."""
    shapes: Mapping[str, Shape]
    channels: Mapping[str, Axis]
    tensors: Mapping[str, TensorSpec]

    def parameters(self, widths: Widths | None = None) -> int:
        """Frozen ones count. Batch-norm statistics do not count."""
        trained = (spec for spec in self.tensors.values() if spec.kind == WEIGHT)
        return sum(math.prod(spec.shape(widths or self.widths)) for spec in trained)

    def macs(self, widths: Widths | None = None) -> int:
        """Multiply-accumulates of the convolutions and linear layers, for one image."""
        return sum(
            math.prod(spec.shape(widths or self.widths)) * math.prod(self.shapes[spec.node][1:])
            for spec in self.tensors.values()
            if len(spec.axes) == 2
        )

    def activations(self, widths: Widths | None = None) -> int:
        """Values in all the nodes' outputs, for one image."""
        return sum(
            axis_length(axis, widths or self.widths) * math.prod(self.shapes[name][1:])
            for name, axis in self.channels.items()
        )


@lru_cache(maxsize=64)
def layout_of(blueprint: Blueprint) -> Layout:
    """Analyse a blueprint. Raises `InputError` if its shapes do not fit together."""
    shapes = infer_shapes(blueprint)
    widths, channels = find_groups(blueprint, shapes)
    specs = (spec for node in blueprint.nodes for spec in _tensors_of(node, shapes, channels))
    return Layout(widths, shapes, channels, {spec.name: spec for spec in specs})


def _tensors_of(
    node: Node, shapes: Mapping[str, Shape], channels: Mapping[str, Axis]
) -> Iterator[TensorSpec]:
    if not isinstance(node, ops.Conv | ops.Linear | ops.BatchNorm):
        return
    outputs, inputs = channels[node.name], channels[node.inputs[0]]
    tensor = partial(TensorSpec, node.name, frozen=node.frozen)
    match node:
        case ops.Conv():
            if node.groups > 1:
                inputs = (Segment(None, shapes[node.inputs[0]][0] // node.groups),)
            yield tensor("weight", (outputs, inputs), node.kernel, scale_free=node.standardised)
            if node.standardised:
                yield tensor("gain", (outputs,))
        case ops.Linear():
            yield tensor("weight", (outputs, inputs))
        case ops.BatchNorm():
            yield tensor("gain", (outputs,))
            for role in ("mean", "variance"):
                yield tensor(role, (outputs,), kind=STATISTIC, frozen=not node.collects_statistics)
    if isinstance(node, ops.BatchNorm) or node.bias:
        yield tensor("bias", (outputs,))
