"""The words for a model's tensors: their shapes, their prunable axes and their values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]

Array = NDArray[np.float32]
Arrays = dict[str, Array]
Masks = dict[str, NDArray[np.bool_]]

MAX_MAGNITUDE = 1e9
"""Far above any real weight or change, and so far below float32's limit that sums fit."""

Widths = Mapping[str, int]
"""How many channels of each group a model keeps."""

WEIGHT = "weight"
"""The kind of tensor that gradients train."""
STATISTIC = "statistic"
"""The kind of tensor that batch norm collects."""


class Segment(NamedTuple):
    """A stretch of a tensor axis in which each channel of `group` owns `repeat` positions.

    A flatten gives a repeat of H x W; a grouped convolution, the size of its groups.
    With no group, the stretch is `repeat` positions that are never pruned.
    """

    group: str | None
    repeat: int


Axis = tuple[Segment, ...]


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
    uses: int = 0
    """The multiply-accumulates that each of its values costs for one sample."""
    start: float = 0
    """Its value before training, unless it is a random `weight`."""

    @property
    def name(self) -> str:
        return f"{self.node}.{self.role}"

    def shape(self, widths: Widths) -> Shape:
        return (*(axis_length(axis, widths) for axis in self.axes), *self.kernel)


def rung_tensor(rung: int, *parts: str) -> str:
    """The name of a tensor that belongs to one rung alone."""
    return "/".join((f"rung{rung}", *parts))
