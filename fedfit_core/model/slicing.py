"""A sub-model is a selection of channels. This cuts one out of a larger model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfit_core.model.blueprint import Blueprint
from fedfit_core.model.layout import Layout, Model, layout_of
from fedfit_core.model.tensors import Arrays, Axis, TensorSpec, Widths, axis_length
from fedfit_core.support.errors import InputError

Selection = Mapping[str, int | Sequence[int]]
"""The kept channels of each group, in the full model's numbering.

A number n stands for the prefix 0..n-1, so any `Widths` is a selection too.
"""


def widths_of(selection: Selection) -> dict[str, int]:
    return {
        group: kept if isinstance(kept, int) else len(kept) for group, kept in selection.items()
    }


def check_selection(selection: Selection, within: Widths) -> None:
    """Raise `InputError` unless it keeps, of every group, distinct channels below `within`."""
    if unknown := selection.keys() - within.keys():
        raise InputError(f"the selection names an unknown channel group, {min(unknown)[:100]!r}")
    for group, width in within.items():
        kept = selection.get(group, 0)
        indices = range(min(kept, width + 1)) if isinstance(kept, int) else kept
        if not indices:
            raise InputError(f"the selection keeps no channel of group {group!r}")
        if min(indices) < 0 or max(indices) >= width:
            raise InputError(f"the selection has an index outside 0..{width - 1} in {group!r}")
        if len(set(indices)) < len(indices):
            raise InputError(f"the selection repeats an index in group {group!r}")


def axis_index(axis: Axis, selection: Selection, full: Widths) -> slice | NDArray[np.intp]:
    """The positions that a selection keeps along one axis: a slice where they are a prefix."""
    if len(axis) == 1:
        group, repeat = axis[0]
        kept = 1 if group is None else selection[group]
        if isinstance(kept, int):
            return slice(0, kept * repeat)
    parts, offset = [], 0
    for group, repeat in axis:
        kept = 1 if group is None else selection[group]
        channels = np.arange(kept) if isinstance(kept, int) else np.asarray(kept, np.intp)
        parts.append(offset + (channels[:, None] * repeat + np.arange(repeat)).ravel())
        offset += repeat * (1 if group is None else full[group])
    return np.concatenate(parts)


def tensor_index(spec: TensorSpec, selection: Selection, full: Widths) -> tuple[Any, ...]:
    """An index that reads, or writes, a selection's part of a full-size tensor."""
    index = [axis_index(axis, selection, full) for axis in spec.axes]
    lists = [part for part in index if isinstance(part, np.ndarray)]
    return np.ix_(*lists) if len(lists) > 1 else tuple(index)


def slice_weights(layout: Layout, weights: Arrays, selection: Selection) -> Arrays:
    return {
        name: weights[name][tensor_index(spec, selection, layout.widths)].copy(order="C")
        for name, spec in layout.tensors.items()
    }


def resize_blueprint(blueprint: Blueprint, widths: Widths) -> Blueprint:
    channels = layout_of(blueprint).channels
    nodes = (node.resized(axis_length(channels[node.name], widths)) for node in blueprint.nodes)
    return blueprint.model_copy(update={"nodes": tuple(nodes)})


def slice_model(model: Model, selection: Selection) -> Model:
    """A model of its own with physically smaller tensors."""
    return Model(
        resize_blueprint(model.blueprint, widths_of(selection)),
        slice_weights(model.layout, model.weights, selection),
    )


def indices_of(kept: int | Sequence[int]) -> list[int]:
    return list(range(kept) if isinstance(kept, int) else kept)


def same_channels(one: Selection, other: Selection) -> bool:
    return one.keys() == other.keys() and all(
        indices_of(one[g]) == indices_of(other[g]) for g in one
    )


def narrowed(selection: Selection, widths: Widths) -> dict[str, list[int]]:
    """The leading channels of a selection, at most `widths` of each group."""
    return {group: indices_of(kept)[: widths[group]] for group, kept in selection.items()}


def compose(outer: Selection, inner: Selection) -> dict[str, list[int]]:
    """A selection within a slice, in the full model's numbering."""
    return {
        group: np.array(indices_of(outer[group]))[indices_of(kept)].tolist()
        for group, kept in inner.items()
    }


def top_channels(scores: Mapping[str, NDArray[Any]], widths: Widths) -> dict[str, list[int]]:
    """The best channels of each group, the best first. Ties go to the lower index."""
    return {
        group: np.argsort(-scores[group], kind="stable")[:width].tolist()
        for group, width in widths.items()
    }
