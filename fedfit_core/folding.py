"""Fold what only training needs into plain convolutions and linear layers."""

from collections import Counter
from functools import lru_cache

import numpy as np

from fedfit_core.blueprint import (
    STANDARDISE_EPSILON,
    BatchNorm,
    Blueprint,
    Conv,
    Dropout,
    Linear,
    Node,
)
from fedfit_core.layout import Layout
from fedfit_core.model import Array, Arrays, Model, initial_model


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
        node = original.model_copy(update={"inputs": inputs})
        if isinstance(node, Conv | Linear):
            nodes[node.name] = _made_plain(node, weights)
        elif isinstance(node, Dropout):
            replaced[node.name] = inputs[0]
        elif (
            isinstance(node, BatchNorm)
            and isinstance(nodes.get(original.inputs[0]), Conv | Linear)
            and readers[inputs[0]] == 1
        ):
            _absorb(node, weights)
            replaced[node.name] = inputs[0]
        else:
            nodes[node.name] = node
    return Model(model.blueprint.model_copy(update={"nodes": tuple(nodes.values())}), weights)


def unstandardised(model: Model) -> Model:
    """The same function with plain filters, and every other layer as it was."""
    weights = dict(model.weights)
    nodes = tuple(
        _made_plain(node, weights) if isinstance(node, Conv) and node.standardised else node
        for node in model.blueprint.nodes
    )
    return Model(model.blueprint.model_copy(update={"nodes": nodes}), weights)


@lru_cache(maxsize=64)
def exported_layout(blueprint: Blueprint) -> Layout:
    """The tensors that are left after folding, under the same channel groups."""
    return fold(initial_model(blueprint, seed=0)).layout


def _made_plain(node: Conv | Linear, weights: Arrays) -> Node:
    weights.setdefault(f"{node.name}.bias", np.zeros(node.channels, np.float32))
    if not (isinstance(node, Conv) and node.standardised):
        return node.model_copy(update={"bias": True})
    filters = weights[f"{node.name}.weight"]
    centred = filters - filters.mean(axis=(1, 2, 3), keepdims=True)
    norms = np.sqrt(np.square(centred).sum(axis=(1, 2, 3)) + np.float32(STANDARDISE_EPSILON))
    weights[f"{node.name}.weight"] = _scale_rows(centred, weights.pop(f"{node.name}.gain") / norms)
    return node.model_copy(update={"bias": True, "standardised": False})


def _absorb(norm: BatchNorm, weights: Arrays) -> None:
    gain, bias, mean, variance = (
        weights.pop(f"{norm.name}.{role}") for role in ("gain", "bias", "mean", "variance")
    )
    scale = gain / np.sqrt(variance + np.float32(norm.epsilon))
    layer = norm.inputs[0]
    weights[f"{layer}.weight"] = _scale_rows(weights[f"{layer}.weight"], scale)
    weights[f"{layer}.bias"] = (weights[f"{layer}.bias"] - mean) * scale + bias


def _scale_rows(weight: Array, scale: Array) -> Array:
    return weight * scale.reshape(-1, *(1,) * (weight.ndim - 1))
