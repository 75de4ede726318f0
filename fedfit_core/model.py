"""A blueprint with its weights."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedfit_core.blueprint import Blueprint, Conv
from fedfit_core.layout import Layout, layout_of

Array = NDArray[np.float32]
Arrays = dict[str, Array]
Masks = dict[str, NDArray[np.bool_]]

MAX_MAGNITUDE = 1e9
"""Far above any real weight or change, and so far below float32's limit that sums fit."""

# Roughly restores the variance that pooling and ReLU take away after a unit-norm filter.
_STANDARDISED_GAIN = 1.2


@dataclass(frozen=True)
class Model:
    blueprint: Blueprint
    weights: Arrays

    @property
    def layout(self) -> Layout:
        return layout_of(self.blueprint)


def initial_model(blueprint: Blueprint, seed: int) -> Model:
    """Random weights that depend only on the blueprint and the seed."""
    rng = np.random.default_rng(seed)
    layout = layout_of(blueprint)
    standardised = {
        node.name for node in blueprint.nodes if isinstance(node, Conv) and node.standardised
    }
    weights: Arrays = {}
    for name, spec in layout.tensors.items():
        shape = spec.shape(layout.widths)
        if spec.role == "weight":
            # He's bound where the scale reaches a ReLU. A smaller one elsewhere: it keeps the
            # first logits small, and lets scale-free filters turn faster.
            feeds_relu = spec.node not in standardised and spec.node != blueprint.head.name
            bound = math.sqrt((6 if feeds_relu else 1) / math.prod(shape[1:]))
            weights[name] = (rng.random(shape, dtype=np.float32) * 2 - 1) * np.float32(bound)
        elif spec.role == "gain" and spec.node in standardised:
            weights[name] = np.full(shape, _STANDARDISED_GAIN, np.float32)
        else:
            weights[name] = np.full(shape, spec.role in ("gain", "variance"), np.float32)
    return Model(blueprint, weights)
