"""A model's tensors: their shapes, and the groups of channels that must shrink together."""

import math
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


class Span(NamedTuple):
    """A segment while the groups are still merging: the layer it came from, and its length."""

    origin: str
    length: int


Spans = list[Span]


class Coupling:
    """Union-find over layers. A set's width must divide the length of each span in it.

    A group is named after the first layer that produces it. Stored ladders and selections use
    those names, so the rule is part of the blueprint format.
    """

    def __init__(self) -> None:
        self._parent: dict[str, str] = {}
        self._order: dict[str, int] = {}
        self._width: dict[str, int] = {}

    def start(self, origin: str, length: int) -> Spans:
        self._parent[origin] = origin
        self._order[origin] = len(self._order)
        self._width[origin] = length
        return [Span(origin, length)]

    def fix(self, spans: Spans) -> None:
        """These are never pruned."""
        for span in spans:
            self._width[self._root(span.origin)] = 1

    def in_blocks(self, spans: Spans, blocks: int, length: int) -> Spans:
        """Only whole blocks go, so those that stay keep their size."""
        if len(spans) > 1:
            self.fix(spans)
        root = self._root(spans[0].origin)
        self._width[root] = math.gcd(self._width[root], blocks)
        return [Span(root, length)]

    def tie(self, left: Spans, right: Spans) -> None:
        if [span.length for span in left] != [span.length for span in right]:
            # Concats whose seams do not line up have no common way to shrink.
            self.fix(left + right)
            return
        for one, other in zip(left, right, strict=True):
            roots = sorted(
                {self._root(one.origin), self._root(other.origin)}, key=self._order.__getitem__
            )
            for later in roots[1:]:
                self._parent[later] = roots[0]
                self._width[roots[0]] = math.gcd(self._width[roots[0]], self._width.pop(later))

    def widths(self) -> dict[str, int]:
        return {group: width for group, width in self._width.items() if width > 1}

    def axis(self, spans: Spans) -> Axis:
        """Once every node has been coupled."""

        def segment(span: Span) -> Segment:
            width = self._width[group := self._root(span.origin)]
            return Segment(group if width > 1 else None, span.length // width)

        return tuple(map(segment, spans))

    def _root(self, origin: str) -> str:
        while self._parent[origin] != origin:
            origin = self._parent[origin]
        return origin


def stretched(spans: Spans, factor: int) -> Spans:
    return [Span(span.origin, span.length * factor) for span in spans]
