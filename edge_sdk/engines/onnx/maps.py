"""Feature maps as matrices: a row for each pixel, which holds every sample's channels.

A window is then a gather of long rows, and a convolution a matrix product. The rows may lie in any
order, so each operation leaves them as suits it, and notes where they are.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.engines.onnx.tape import NO_ROW, Table, Tape, Value
from fedfit_core.model import operations as ops
from fedfit_core.model.layers import Conv
from fedfit_core.model.tensors import Shape


@dataclass(frozen=True)
class Map:
    matrix: Value
    places: Table
    """Height x width: the row of each pixel."""
    samples: int
    planes: Value | None = None
    """The same values as channels x pixels x samples, where they were made so."""

    @classmethod
    def of_planes(cls, tape: Tape, planes: Value, places: Table) -> "Map":
        """Its matrix costs nothing unless something reads it."""
        channels, pixels, samples = planes.shape
        matrix = tape.transpose(tape.reshape(planes, channels, -1), 1, 0)
        return cls(tape.reshape(matrix, pixels, -1), places, samples, planes)

    @classmethod
    def in_order(cls, matrix: Value, order: Table, sides: Shape, samples: int) -> "Map":
        """`order` names the pixel in each row, counted line by line."""
        return cls(matrix, np.argsort(order).reshape(sides), samples)

    @classmethod
    def flat(cls, tape: Tape, values: Value, samples: int) -> "Map":
        return cls(tape.reshape(values, 1, -1), line_by_line((1, 1)), samples)

    @property
    def channels(self) -> int:
        return self.matrix.shape[1] // self.samples

    def holding(self, matrix: Value) -> "Map":
        return Map(matrix, self.places, self.samples)

    def arranged(self, tape: Tape, places: Table | None = None) -> Value:
        """Its matrix with the pixels in those places, or else line by line."""
        order = slice(None) if places is None else np.argsort(places, axis=None)
        return tape.rows(self.matrix, self.places.ravel()[order])

    def for_each_sample(self, tape: Tape, by_channel: Value) -> Value:
        """A row that broadcasts over the matrix in long runs, which a short one would not."""
        row = tape.reshape(by_channel, 1, -1)
        return tape.reshape(tape.expand(row, self.samples, row.size), 1, -1)

    def channel_means(self, tape: Tape, matrix: Value) -> Value:
        total = tape.sum(tape.reshape(tape.sum(matrix), self.samples, -1))
        return tape.scale(total, total.size / matrix.size)

    def taps(self, node: Conv | ops.MaxPool, sides: Shape) -> Table:
        """For each tap of the kernel and each window, the row under it.

        In the padding that is `NO_ROW` for a convolution, and the nearest pixel for a maximum.
        """
        dilation = node.dilation if isinstance(node, Conv) else (1, 1)
        down, across = (
            np.add.outer(np.arange(taps) * gap, np.arange(side) * stride) - padding
            for taps, gap, side, stride, padding in zip(
                node.kernel, dilation, sides, node.stride, node.padding, strict=True
            )
        )
        (height, width), down, across = self.places.shape, down[:, None, :, None], across[:, None]
        rows = self.places[down.clip(0, height - 1), across.clip(0, width - 1)]
        if isinstance(node, Conv):
            is_inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
            rows = np.where(is_inside, rows, NO_ROW)
        return np.reshape(rows, (-1, sides[0] * sides[1]))

    def resampled(self, tape: Tape, down: NDArray[Any], across: NDArray[Any]) -> "Map":
        """Each matrix makes the new pixels along one axis from the old ones."""
        height, width = self.places.shape
        lines = tape.mix(down, tape.reshape(self.arranged(tape), height, -1))
        pixels = tape.mix(across, tape.reshape(lines, len(down), width, -1))
        places = line_by_line((len(down), len(across)))
        return Map(tape.reshape(pixels, places.size, -1), places, self.samples)


def line_by_line(sides: Shape) -> Table:
    return np.arange(sides[0] * sides[1]).reshape(sides)


def pooling_order(sides: Shape) -> Table:
    """The pixels in an order that saves a 2 x 2 pool its gather: all top left ones first."""
    height, width = sides
    if height % 2 or width % 2:
        return np.arange(height * width)
    return line_by_line(sides).reshape(-1, 2, width // 2, 2).transpose(1, 3, 0, 2).ravel()
