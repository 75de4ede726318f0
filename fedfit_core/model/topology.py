"""Which layers read each channel group, and whether a model is a plain chain."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fedfit_core.model.blueprint import Blueprint, layout_of
from fedfit_core.model.layers import BatchNorm, Layer
from fedfit_core.model.tensors import Widths, axis_length
from fedfit_core.support.errors import InputError


@dataclass(frozen=True)
class Reader:
    """Adds, depthwise convolutions and norms pass a group along, so a residual group has one
    reader for each block on it."""

    group: str
    layer: str
    source: str
    start: int
    end: int
    width: int

    def by_channel(self, array: NDArray[Any]) -> NDArray[Any]:
        """This group's part of a weight or an input, as rows x channels x everything else."""
        return array[:, self.start : self.end].reshape(len(array), self.width, -1)

    def write(self, weight: NDArray[Any], by_channel: NDArray[Any]) -> None:
        weight[:, self.start : self.end] = by_channel.reshape(len(weight), -1, *weight.shape[2:])


def readers_of(blueprint: Blueprint, widths: Widths | None = None) -> list[Reader]:
    """In running order, which is the same at any widths."""
    layout, readers = layout_of(blueprint), []
    widths = widths or layout.widths
    for node in blueprint.layers:
        if not node.couples_channels:
            start, source = 0, node.inputs[0]
            for segment in layout.channels[source]:
                end, group = start + axis_length((segment,), widths), segment.group
                if group:
                    readers.append(Reader(group, node.name, source, start, end, widths[group]))
                start = end
    return readers


class Block(NamedTuple):
    norm: str | None
    """The batch norm after the layer, if it has one."""
    end: str
    """The last node before the channels are averaged, flattened or read."""
    reader: str


def blocks_of(blueprint: Blueprint) -> dict[str, Block]:
    """By group, which is also its layer's name. Raises `InputError` for any other topology."""
    blocks: dict[str, Block] = {}
    layer, norm, end = None, None, ""
    for node in blueprint.nodes:
        if node.couples_channels:
            raise InputError(
                f"it needs a plain chain of layers, and {node.name!r} couples channels"
            )
        if isinstance(node, Layer):
            if layer and layer in layout_of(blueprint).widths:
                blocks[layer] = Block(norm, end, node.name)
            layer, norm, end = node.name, None, node.name
        elif node.inputs[0] == end and node.keeps_positions:
            norm, end = node.name if isinstance(node, BatchNorm) else norm, node.name
    return blocks
