"""Fold what only training needs into plain convolutions and linear layers."""

from collections import Counter
from collections.abc import Collection
from functools import lru_cache

import numpy as np

from fedfit_core.model.blueprint import Blueprint, Layout, Model, Node, initial_model
from fedfit_core.model.layers import STANDARDISE_EPSILON
from fedfit_core.model.slicing import axis_index, tensor_index
from fedfit_core.model.tensors import Arrays


def fold(model: Model) -> Model:
    """The same function without standardisation or dropout, and with a bias in every layer.

    A batch norm stays only where no layer before it can absorb it.
    """
    weights = dict(model.weights)
    readers = Counter(name for node in model.blueprint.nodes for name in node.inputs)
    nodes: dict[str, Node] = {}
    replaced: dict[str, str] = {}
    for original in model.blueprint.nodes:
        inputs = tuple(replaced.get(name, name) for name in original.inputs)
        sole_source = nodes.get(original.inputs[0]) if readers[inputs[0]] == 1 else None
        if node := original.model_copy(update={"inputs": inputs}).fold(weights, sole_source):
            nodes[node.name] = node
        else:
            replaced[original.name] = inputs[0]
    return Model(model.blueprint.model_copy(update={"nodes": tuple(nodes.values())}), weights)


def unstandardised(model: Model) -> Model:
    """The same function with plain filters, and every other layer as it was."""
    return fold_only(model, model.layout.standardised_layers)


def fold_only(model: Model, layers: Collection[str]) -> Model:
    weights, before = dict(model.weights), model.blueprint.nodes
    nodes = tuple(node.fold(weights, None) if node.name in layers else node for node in before)
    return Model(model.blueprint.model_copy(update={"nodes": nodes}), weights)


@lru_cache(maxsize=64)
def exported_layout(blueprint: Blueprint) -> Layout:
    """The tensors that are left after folding, under the same channel groups."""
    return fold(initial_model(blueprint, seed=0)).layout


def blended(model: Model, smaller: Model, share: float) -> Arrays:
    """`model`'s weights, moved to this share of the way from those that act as `smaller` does.

    There the smaller size's channels ignore the others. Neither model may have a norm.
    """
    own, other, layout = unstandardised(model), unstandardised(smaller), model.layout
    kept = {group: smaller.layout.widths.get(group, 1) for group in layout.widths}
    weights = {}
    for name, spec in own.layout.tensors.items():
        target = own.weights[name].copy()
        target[axis_index(spec.axes[0], kept, layout.widths)] = 0
        target[tensor_index(spec, kept, layout.widths)] = other.weights[name]
        weights[name] = target + np.float32(share) * (own.weights[name] - target)
    for layer in layout.standardised_layers:
        # Both sets of filters have a mean of zero, so standardising only has to restore the norm.
        squares = np.square(weights[f"{layer}.weight"]).sum(axis=(1, 2, 3))
        weights[f"{layer}.gain"] = np.sqrt(squares + np.float32(STANDARDISE_EPSILON))
    return {name: weights[name] for name in layout.tensors}
