"""Smaller sizes of a model: cut one out as a selection of channels, and choose its widths."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfit_core.model.blueprint import Blueprint, Layout, Model, layout_of
from fedfit_core.model.signals import Side
from fedfit_core.model.tensors import Arrays, Axis, TensorSpec, Widths, axis_length
from fedfit_core.support.errors import InputError
from fedfit_core.support.records import StrictRecord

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


class Rung(StrictRecord):
    widths: dict[str, int]
    side: Side
    """The rows of pixels that it works on."""


def allowed_widths(full: int) -> list[int]:
    """Blocks of 8, and of 4 below 16: vector kernels are slower on anything else."""
    return [width for width in (4, 8, 12, *range(16, full, 8)) if width < full] + [full]


def nested_sizes(layout: Layout, outer: Widths, inner: Widths | None = None) -> list[Widths]:
    """Sizes from `inner`, or the smallest, up to `outer`, each one block above the last.

    The group that stays narrowest for its full width grows first, so all shrink about evenly.
    """
    inner = inner or {group: min(allowed_widths(width)) for group, width in outer.items()}
    steps = [
        (width / full, group, width)
        for group, full in layout.widths.items()
        for width in {*allowed_widths(full), outer[group]}
        if inner[group] < width <= outer[group]
    ]
    sizes = [inner]
    for _, group, width in sorted(steps, key=lambda step: step[0]):
        sizes.append({**sizes[-1], group: width})
    return sizes


def largest_fitting(sizes: Sequence[Widths], fits: Callable[[Widths], bool]) -> Widths | None:
    """Bisect sizes that run from small to large, as `fits` may take a measurement."""
    count = bisect_left(sizes, True, key=lambda widths: not fits(widths))
    return sizes[count - 1] if count else None


def widths_for_macs(layout: Layout, macs: float, within: Widths | None = None) -> Widths | None:
    """The largest aligned widths within a MAC limit, or None if even the smallest cost more."""
    within = within or layout.widths
    widths = largest_fitting(nested_sizes(layout, within), lambda size: layout.macs(size) <= macs)
    if widths is None:
        return None
    # The next step was too dear, but another group's may still fit.
    shares = {group: width / layout.widths[group] for group, width in widths.items()}
    for group in sorted(shares, key=shares.__getitem__):
        options = allowed_widths(layout.widths[group])
        wider = [width for width in options if widths[group] < width <= within[group]]
        if wider and layout.macs(grown := {**widths, group: wider[0]}) <= macs:
            widths = grown
    return widths


def build_ladder(layout: Layout, shares: Sequence[float]) -> list[dict[str, int]]:
    """Rung 0 is the full model. Each further rung lies inside the one before it."""
    ladder = [dict(layout.widths)]
    for share in sorted(shares, reverse=True):
        widths = widths_for_macs(layout, share * layout.macs(), within=ladder[-1])
        # A narrow model runs out of channels first, and ends on its smallest size.
        widths = widths or nested_sizes(layout, layout.widths)[0]
        if widths != ladder[-1]:
            ladder.append(dict(widths))
    return ladder


def is_inside(inner: Widths, outer: Widths) -> bool:
    return all(width <= outer.get(group, 0) for group, width in inner.items())


def overlap(one: Widths, other: Widths) -> dict[str, int]:
    return {group: min(width, other[group]) for group, width in one.items()}


def widened(layout: Layout, widths: Widths, factor: float) -> dict[str, int]:
    """The next aligned widths from `factor` times these, up to the full model's."""
    return {
        group: next((w for w in allowed_widths(full) if w >= factor * widths[group]), full)
        for group, full in layout.widths.items()
    }
