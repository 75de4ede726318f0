"""The partial average: each coordinate is the weighted mean over the updates that hold it."""

import numpy as np
from numpy.typing import NDArray

from fedfit_core.layout import Layout
from fedfit_core.model import Array, Arrays, Masks
from fedfit_core.slicing import Selection, tensor_index


class PartialAverage:
    """A running sum, so memory does not grow with the number of updates."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._sums: Arrays = {}
        self._totals: dict[str, NDArray[np.float64]] = {}
        for name, spec in layout.tensors.items():
            shape = spec.shape(layout.widths)
            self._sums[name] = np.zeros(shape, np.float32)
            # A kernel without a mask is held whole or not at all, so it needs one total.
            self._totals[name] = np.zeros(shape[: len(spec.axes)] + (1,) * len(spec.kernel))

    def add(
        self, selection: Selection, arrays: Arrays, weight: float, masks: Masks | None = None
    ) -> None:
        """A tensor with a mask counts only where the mask is set, and is zero elsewhere."""
        for name, values in arrays.items():
            index = tensor_index(self._layout.tensors[name], selection, self._layout.widths)
            self._sums[name][index] += np.float32(weight) * values
            mask = masks.get(name) if masks else None
            if mask is not None and self._totals[name].shape != self._sums[name].shape:
                self._totals[name] = np.broadcast_to(
                    self._totals[name], self._sums[name].shape
                ).copy()
            self._totals[name][index] += weight if mask is None else weight * mask

    def held(self, name: str) -> NDArray[np.bool_]:
        """Where any update held this tensor; broadcasts to its shape."""
        return self._totals[name] > 0

    def mean(self, name: str) -> Array:
        """Zero where no update held the coordinate."""
        totals = np.where(self.held(name), self._totals[name], 1).astype(np.float32)
        return self._sums[name] / totals

    def applied_to(self, weights: Arrays) -> Arrays:
        """`weights` plus the mean, where the updates were changes to them."""
        return {name: array + self.mean(name) for name, array in weights.items()}
