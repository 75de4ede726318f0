"""Slices of a pre-trained model in which the kept channels stand in for the cut ones.

A size's repair is fixed at creation. For each reader it holds a kept x cut matrix, which says how
much of each cut channel a kept one predicts. A slice adds the cut channels' weights, through that
matrix, to its own. So all sizes follow one set of weights, and a change to a slice is the same
change to that part of them.
"""

import numpy as np

from fedfit_core.model.blueprint import Blueprint
from fedfit_core.model.layout import layout_of
from fedfit_core.model.slicing import axis_index, slice_weights
from fedfit_core.model.tensors import Array, Arrays, Widths
from fedfit_core.model.topology import readers_of

REPAIR = "repair"
"""The kind of tensor that holds one size's matrices, end to end in the order of the readers."""


def repair_name(rung: int) -> str:
    return f"rung{rung}"


def repaired_slice(blueprint: Blueprint, weights: Arrays, widths: Widths, repair: Array) -> Arrays:
    layout = layout_of(blueprint)
    sliced = slice_weights(layout, weights, widths)
    matrices = np.split(repair, np.cumsum(_matrix_sizes(blueprint, widths))[:-1])
    readers = zip(readers_of(blueprint), readers_of(blueprint, widths), matrices, strict=True)
    for whole, kept, matrix in readers:
        if matrix.size:
            name = f"{whole.layer}.weight"
            rows = axis_index(layout.tensors[name].axes[0], widths, layout.widths)
            cut = whole.by_channel(weights[name])[rows, kept.width :]
            carried = np.tensordot(cut, matrix.reshape(kept.width, -1), (1, 1)).swapaxes(1, 2)
            kept.write(sliced[name], kept.by_channel(sliced[name]) + carried)
    return sliced


def _matrix_sizes(blueprint: Blueprint, widths: Widths) -> list[int]:
    readers = readers_of(blueprint)
    return [widths[one.group] * (one.width - widths[one.group]) for one in readers]
