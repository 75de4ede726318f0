"""What follows from a blueprint: its tensors, their cost at any widths, and first weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fedfit_core.model.blueprint import Blueprint
from fedfit_core.model.groups import Coupling
from fedfit_core.model.operations import IMAGE
from fedfit_core.model.tensors import WEIGHT, Arrays, Axis, Shape, TensorSpec, Widths, axis_length
from fedfit_core.support.errors import InputError

_MOST_SEGMENTS = 50_000


@dataclass(frozen=True)
class Layout:
    widths: Widths
    """The full width of each channel group."""
    shapes: Mapping[str, Shape]
    channels: Mapping[str, Axis]
    tensors: Mapping[str, TensorSpec]

    @property
    def standardised_layers(self) -> set[str]:
        return {spec.node for spec in self.tensors.values() if spec.scale_free}

    def parameters(self, widths: Widths | None = None) -> int:
        """Frozen ones count. Batch-norm statistics do not count."""
        trained = (spec for spec in self.tensors.values() if spec.kind == WEIGHT)
        return sum(math.prod(spec.shape(widths or self.widths)) for spec in trained)

    def macs(self, widths: Widths | None = None) -> int:
        """Multiply-accumulates of the convolutions and linear layers, for one sample."""
        used = (spec for spec in self.tensors.values() if spec.uses)
        return sum(spec.uses * math.prod(spec.shape(widths or self.widths)) for spec in used)

    def activations(self, widths: Widths | None = None) -> int:
        """Values in all the nodes' outputs, for one sample."""
        return sum(
            axis_length(axis, widths or self.widths) * math.prod(self.shapes[name][1:])
            for name, axis in self.channels.items()
        )


def layout_of(blueprint: Blueprint) -> Layout:
    """Analyse a blueprint. Raises `InputError` if its shapes do not fit together."""
    # Even hashing one walks all its nodes, and callers ask for the same object again and again.
    if (last := _last_analysed[0]) and last[0] is blueprint:
        return last[1]
    _last_analysed[0] = (blueprint, layout := _analyse(blueprint))
    return layout


_last_analysed: list[tuple[Blueprint, Layout] | None] = [None]


@lru_cache(maxsize=64)
def _analyse(blueprint: Blueprint) -> Layout:
    shapes = _infer_shapes(blueprint)
    widths, channels = _find_groups(blueprint, shapes)
    tensors = {}
    for node in blueprint.nodes:
        source = node.inputs[0]
        for spec in node.tensors(channels[node.name], channels[source], shapes[source]):
            tensors[spec.name] = spec
    return Layout(widths, shapes, channels, tensors)


def _infer_shapes(blueprint: Blueprint) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {IMAGE: blueprint.image.features}
    for node in blueprint.nodes:
        try:
            shapes[node.name] = node.output_shape([shapes[name] for name in node.inputs])
        except InputError as error:
            raise InputError(f"node {node.name!r} ({node.op}) {error}") from None
    return shapes


def _find_groups(
    blueprint: Blueprint, shapes: Mapping[str, Shape]
) -> tuple[dict[str, int], dict[str, Axis]]:
    """Each group's width, and each node's channel axis."""
    coupling, segments = Coupling(), 0
    spans = {IMAGE: coupling.start(IMAGE, shapes[IMAGE][0])}
    for node in blueprint.nodes:
        inputs = [spans[name] for name in node.inputs]
        # Concats of concats grow exponentially.
        if (segments := segments + sum(map(len, inputs))) > _MOST_SEGMENTS:
            raise InputError(f"the model's concats make more than {_MOST_SEGMENTS:,} segments")
        spans[node.name] = node.couple(coupling, inputs, shapes[node.inputs[0]])
    coupling.fix(spans[IMAGE] + spans[blueprint.head.name])
    return coupling.widths(), {name: coupling.axis(own) for name, own in spans.items()}


@dataclass(frozen=True)
class Model:
    """A blueprint with its weights."""

    blueprint: Blueprint
    weights: Arrays

    @property
    def layout(self) -> Layout:
        return layout_of(self.blueprint)


def initial_model(blueprint: Blueprint, seed: int) -> Model:
    """Random weights that depend only on the blueprint and the seed."""
    rng, layout, weights = np.random.default_rng(seed), layout_of(blueprint), Arrays()
    for name, spec in layout.tensors.items():
        shape = spec.shape(layout.widths)
        if spec.role == "weight":
            # He's bound where the scale reaches a ReLU. A smaller one elsewhere: it keeps the
            # first logits small, and lets scale-free filters turn faster.
            feeds_relu = not spec.scale_free and spec.node != blueprint.head.name
            bound = math.sqrt((6 if feeds_relu else 1) / math.prod(shape[1:]))
            weights[name] = (rng.random(shape, dtype=np.float32) * 2 - 1) * np.float32(bound)
        else:
            weights[name] = np.full(shape, spec.start, np.float32)
    return Model(blueprint, weights)
