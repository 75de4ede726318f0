"""Find the channel groups: the sets of channels that must shrink together."""

import math
from typing import NamedTuple

from fedfit_core.model.tensors import Axis, Segment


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
