"""The partial average: each coordinate is the weighted mean over the updates that hold it."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from fedfit_core.model.blueprint import Layout
from fedfit_core.model.slicing import Selection, tensor_index
from fedfit_core.model.tensors import Array, Arrays, Masks, Shape, Widths

_VALUES_IN_CACHE = 2**16


class PartialAverage:
    """A running sum, so memory does not grow with the number of updates."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.weight: float = 0
        """Of all updates together."""
        self._sums: Arrays = {}
        self._totals: Arrays = {}
        # Most updates are prefixes of a few sizes, so each size joins the totals only once.
        self._prefix_weights: dict[str, dict[Shape, float]] = defaultdict(dict)
        for name, spec in layout.tensors.items():
            shape = spec.shape(layout.widths)
            self._sums[name] = np.zeros(shape, np.float32)
            # A kernel without a mask is held whole or not at all, so it needs one total.
            self._totals[name] = np.zeros(
                shape[: len(spec.axes)] + (1,) * len(spec.kernel), np.float32
            )

    def add(
        self, selection: Selection, arrays: Arrays, weight: float, masks: Masks | None = None
    ) -> None:
        """A tensor with a mask counts only where the mask is set, and is zero elsewhere."""
        self.weight += weight
        for name, values in arrays.items():
            index = tensor_index(self._layout.tensors[name], selection, self._layout.widths)
            mask = masks.get(name) if masks else None
            if mask is None and all(isinstance(part, slice) for part in index):
                _add_scaled(self._sums[name][index], values, np.float32(weight))
                by_shape = self._prefix_weights[name]
                by_shape[values.shape] = by_shape.get(values.shape, 0) + weight
                continue
            self._sums[name][index] += np.float32(weight) * values
            if mask is not None and self._totals[name].shape != self._sums[name].shape:
                self._totals[name] = np.broadcast_to(
                    self._totals[name], self._sums[name].shape
                ).copy()
            self._totals[name][index] += weight if mask is None else weight * mask

    def held(self, name: str) -> NDArray[np.bool_]:
        """Where any update held this tensor; broadcasts to its shape."""
        return self.weight_of(name) > 0

    def weight_of(self, name: str) -> Array:
        """The summed weight of the updates that held each coordinate; broadcasts as `held` does."""
        for shape, weight in self._prefix_weights.pop(name, {}).items():
            self._totals[name][tuple(map(slice, shape))] += weight
        return self._totals[name]

    def weight_holding(self, widths: Widths) -> float:
        """Of the updates that held all of this size."""
        full, specs = self._layout.widths, self._layout.tensors.items()
        held = (self.weight_of(n)[tensor_index(s, widths, full)] for n, s in specs if not s.frozen)
        return float(min(weights.min() for weights in held))

    def take_mean(self, name: str) -> Array:
        """Zero where no update held the coordinate. It uses up the sum, so call it once."""
        sums = self._sums.pop(name)
        sums /= np.where(self.held(name), self.weight_of(name), 1)
        return sums

    def applied_to(self, weights: Arrays) -> Arrays:
        """`weights` plus the mean, where the updates were changes to them."""
        return {name: array + self.take_mean(name) for name, array in weights.items()}


def _add_scaled(sums: Array, values: Array, scale: np.float32) -> None:
    # A few rows at a time, so that the scaled copy never leaves the processor's cache.
    rows = max(1, _VALUES_IN_CACHE * len(values) // values.size)
    for start in range(0, len(values), rows):
        sums[start : start + rows] += scale * values[start : start + rows]
