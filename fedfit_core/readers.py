"""The places where a layer that mixes channels reads a group."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fedfit_core.blueprint import Blueprint, Conv, Linear
from fedfit_core.layout import Widths, axis_length, layout_of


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
    for node in blueprint.nodes:
        if isinstance(node, Linear) or (isinstance(node, Conv) and node.groups == 1):
            start, source = 0, node.inputs[0]
            for segment in layout.channels[source]:
                end, group = start + axis_length((segment,), widths), segment.group
                if group:
                    readers.append(Reader(group, node.name, source, start, end, widths[group]))
                start = end
    return readers
