"""Find the channel groups: the sets of channels that must shrink together."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fedfit_core import blueprint as ops
from fedfit_core.blueprint import IMAGE, Blueprint, Node
from fedfit_core.errors import InputError
from fedfit_core.shapes import Shape

_MOST_SEGMENTS = 50_000


class Segment(NamedTuple):
    """A stretch of a tensor axis in which each channel of `group` owns `repeat` positions.

    A flatten gives a repeat of H x W; a grouped convolution, the size of its groups.
    With no group, the stretch is `repeat` positions that are never pruned.
    """

    group: str | None
    repeat: int


Axis = tuple[Segment, ...]


class _Run(NamedTuple):
    """A segment while the groups are still merging: the layer it came from, and its length."""

    origin: str
    length: int


def find_groups(
    blueprint: Blueprint, shapes: Mapping[str, Shape]
) -> tuple[dict[str, int], dict[str, Axis]]:
    """Return each group's width, and each node's channel axis.

    A group is named after the first layer that produces it. Stored ladders and selections use
    those names, so the rule is part of the blueprint format.
    """
    coupling = _Coupling()
    runs = {IMAGE: [coupling.start(IMAGE, shapes[IMAGE][0])]}
    segments = 0
    for node in blueprint.nodes:
        # Concats of concats grow exponentially.
        if (segments := segments + sum(len(runs[name]) for name in node.inputs)) > _MOST_SEGMENTS:
            raise InputError(f"the model's concats make more than {_MOST_SEGMENTS:,} segments")
        source_shape = shapes[node.inputs[0]]
        runs[node.name] = coupling.follow(node, [runs[name] for name in node.inputs], source_shape)
        if isinstance(node, ops.Conv | ops.Linear) and not node.prunable:
            coupling.fix(runs[node.name])
    coupling.fix(runs[IMAGE] + runs[blueprint.head.name])
    widths = coupling.widths()

    def segment(run: _Run) -> Segment:
        group = coupling.root(run.origin)
        if group in widths:
            return Segment(group, run.length // widths[group])
        return Segment(None, run.length)

    return widths, {name: tuple(map(segment, axis)) for name, axis in runs.items()}


class _Coupling:
    """Union-find over layers. A set's width must divide the length of each run in it."""

    def __init__(self) -> None:
        self._parent: dict[str, str] = {}
        self._order: dict[str, int] = {}
        self._width: dict[str, int] = {}

    def start(self, origin: str, length: int) -> _Run:
        self._parent[origin] = origin
        self._order[origin] = len(self._order)
        self._width[origin] = length
        return _Run(origin, length)

    def root(self, origin: str) -> str:
        while self._parent[origin] != origin:
            origin = self._parent[origin]
        return origin

    def widths(self) -> dict[str, int]:
        return {group: width for group, width in self._width.items() if width > 1}

    def fix(self, runs: list[_Run]) -> None:
        for run in runs:
            self._width[self.root(run.origin)] = 1

    def follow(self, node: Node, inputs: list[list[_Run]], source_shape: Shape) -> list[_Run]:
        match node:
            case ops.Conv() if node.groups > 1:
                return self._follow_grouped(node, inputs[0], source_shape[0])
            case ops.Conv() | ops.Linear():
                return [self.start(node.name, node.channels)]
            case ops.Flatten():
                return _stretched(inputs[0], math.prod(source_shape[1:]))
            case ops.Concat():
                return [run for runs in inputs for run in runs]
            case ops.Add() | ops.Multiply():
                self._tie(*inputs)
        return inputs[0]

    def _follow_grouped(self, node: ops.Conv, runs: list[_Run], in_channels: int) -> list[_Run]:
        if node.groups == in_channels:
            return _stretched(runs, node.channels // in_channels)
        # Whole convolution groups go, so those that stay keep their size.
        if len(runs) > 1:
            self.fix(runs)
        root = self.root(runs[0].origin)
        self._width[root] = math.gcd(self._width[root], node.groups)
        return [_Run(root, node.channels)]

    def _tie(self, left: list[_Run], right: list[_Run]) -> None:
        if [run.length for run in left] != [run.length for run in right]:
            # Concats whose seams do not line up have no common way to shrink.
            self.fix(left + right)
            return
        for one, other in zip(left, right, strict=True):
            roots = sorted(
                {self.root(one.origin), self.root(other.origin)}, key=self._order.__getitem__
            )
            for later in roots[1:]:
                self._parent[later] = roots[0]
                self._width[roots[0]] = math.gcd(self._width[roots[0]], self._width.pop(later))


def _stretched(runs: list[_Run], factor: int) -> list[_Run]:
    return [_Run(run.origin, run.length * factor) for run in runs]
