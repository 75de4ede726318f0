"""Slices of a pre-trained model in which the kept channels stand in for the cut ones.

A size's repair is fixed at creation. For each reader it holds a kept x cut matrix, which says how
much of each cut channel a kept one predicts. A slice adds the cut channels' weights, through that
matrix, to its own. So all sizes follow one set of weights, and a change to a slice is the same
change to that part of them.
"""

import numpy as np

from fedfit_core.model.blueprint import Blueprint, layout_of
from fedfit_core.model.slicing import axis_index, slice_weights
from fedfit_core.model.tensors import Array, Arrays, Widths, rung_tensor
from fedfit_core.model.topology import Reader, readers_of

REPAIR = "repair"
"""The kind of tensor that holds one size's matrices, end to end in the order of the readers."""


def repair_name(rung: int) -> str:
    return rung_tensor(rung)


def repaired_slice(blueprint: Blueprint, weights: Arrays, widths: Widths, repair: Array) -> Arrays:
    layout = layout_of(blueprint)
    sliced = slice_weights(layout, weights, widths)
    for whole, kept, matrix in _matrices(blueprint, widths, repair):
        name = f"{whole.layer}.weight"
        rows = axis_index(layout.tensors[name].axes[0], widths, layout.widths)
        _carry(weights[name][rows], sliced[name], whole, kept, matrix)
    return sliced


def matrix_sizes(blueprint: Blueprint, widths: Widths) -> list[int]:
    readers = readers_of(blueprint)
    return [widths[one.group] * (one.width - widths[one.group]) for one in readers]


def _matrices(
    blueprint: Blueprint, widths: Widths, repair: Array
) -> list[tuple[Reader, Reader, Array]]:
    """For each reader that loses channels: itself at full width, at these, and its matrix."""
    matrices = np.split(repair, np.cumsum(matrix_sizes(blueprint, widths), dtype=int))[:-1]
    readers = zip(readers_of(blueprint), readers_of(blueprint, widths), matrices, strict=True)
    return [(whole, kept, one.reshape(kept.width, -1)) for whole, kept, one in readers if one.size]


def _carry(weight: Array, sliced: Array, whole: Reader, kept: Reader, matrix: Array) -> None:
    cut = whole.by_channel(weight)[:, kept.width :]
    carried = np.tensordot(cut, matrix, (1, 1)).swapaxes(1, 2)
    kept.write(sliced, kept.by_channel(sliced) + carried)
