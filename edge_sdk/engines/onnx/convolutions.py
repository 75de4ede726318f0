"""Convolutions as matrix products. The runtime's own are slow when their filters are inputs.

A feature map is a matrix with a row for each pixel, which holds every sample's channels. A window
is then a gather of long rows. The rows may lie in any order, so each operation leaves them as suits
it, and notes where they are.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.engines.onnx import depthwise
from edge_sdk.engines.onnx.tape import NO_ROW, Table, Tape, Value
from fedfit_core.model import operations as ops
from fedfit_core.model.layers import STANDARDISE_EPSILON, Conv
from fedfit_core.model.tensors import Shape

# Of Winograd's interpolation. With -1/2 in place of the usual -2, rounding errors are smaller.
_POINTS = (0, 1, -1, 2, -0.5)
_TILES = (2, 3, 4)
_FEW_PIXELS = 16
_FEW_CHANNELS = 4
# A transform costs more for each pixel as the map grows, and saves more the more taps there are.
_SIDE_FOR_A_TAP = 2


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


def standardised(tape: Tape, filters: Value, gain: Value) -> Value:
    columns = tape.reshape(filters, -1, gain.size)
    centred = tape.add(columns, tape.scale(tape.sum(columns), -1 / columns.shape[0]))
    inverse_norms = tape.inverse_root(tape.sum_of_squares(centred), STANDARDISE_EPSILON)
    factor = tape.multiply(inverse_norms, tape.reshape(gain, 1, -1))
    return tape.reshape(tape.multiply(centred, factor), *filters.shape)


def convolve(tape: Tape, node: Conv, x: Map, filters: Value, sides: Shape) -> Map:
    """`filters` are height x width x inputs x outputs, and `sides` are those of the result."""
    is_narrow = node.groups == 1 and x.channels <= _FEW_CHANNELS and not tape.learns(x.matrix)
    form = (node.kernel, node.stride, node.dilation, node.groups)
    if form == ((3, 3), (1, 1), (1, 1), 1) and not is_narrow:
        return _by_winograd(tape, node, x, filters, sides)
    is_depthwise = node.groups == x.channels == node.channels and not is_narrow
    reach = max(x.places.shape) * math.prod(node.stride)
    if is_depthwise and reach <= _SIDE_FOR_A_TAP * math.prod(node.kernel):
        return _by_fourier(tape, node, x, filters, sides)
    taps = x.taps(node, sides)
    order = np.argsort(taps[0], kind="stable") if len(taps) == 1 else pooling_order(sides)
    if node.stride != (1, 1):
        # No pool is likely to follow, and this order reads the memory in one sweep.
        order = np.arange(len(order))
    if is_narrow:
        planes = _by_patches(tape, x, filters, taps[:, order])
        return Map.of_planes(tape, planes, np.argsort(order).reshape(sides))
    if is_depthwise:
        y = depthwise.by_tap(tape, x.matrix, filters, taps[:, order], x.samples)
    else:
        y = _by_tap(tape, x, filters, taps[:, order], node.groups)
    return Map.in_order(tape.reshape(y, len(order), -1), order, sides, x.samples)


def _by_patches(tape: Tape, x: Map, filters: Value, taps: Table) -> Value:
    """An image has too few channels for a product of their own, so all taps share one."""
    pixels, channels = x.places.size, x.channels
    planes = x.planes or tape.transpose(tape.reshape(x.matrix, -1, channels), 1, 0)
    taps = taps[:, None]
    table = np.where(taps == NO_ROW, NO_ROW, taps + pixels * np.arange(channels)[:, None])
    patches = tape.rows(tape.reshape(planes, -1, x.samples), table)
    columns = tape.reshape(filters, -1, outputs := filters.shape[-1])
    y = tape.product(columns, tape.reshape(patches, columns.shape[0], -1), flip_a=True)
    return tape.reshape(y, outputs, -1, x.samples)


def _by_tap(tape: Tape, x: Map, filters: Value, taps: Table, groups: int) -> Value:
    count, (inputs, outputs) = len(taps), filters.shape[2:]
    patches = tape.rows(x.matrix, taps)
    if groups > 1:
        patches = tape.transpose(tape.reshape(patches, count, -1, groups, inputs), 0, 2, 1, 3)
        filters = tape.transpose(tape.reshape(filters, count, inputs, groups, -1), 0, 2, 1, 3)
    stacks = count * groups
    parts = tape.product(
        tape.reshape(patches, stacks, -1, inputs), tape.reshape(filters, stacks, inputs, -1)
    )
    y = tape.sum(tape.reshape(parts, count, -1))
    if groups > 1:
        y = tape.transpose(tape.reshape(y, groups, -1, outputs // groups), 1, 0, 2)
    return y


def _by_fourier(tape: Tape, node: Conv, x: Map, filters: Value, sides: Shape) -> Map:
    """A depthwise convolution as one product a frequency. All channels share the transforms."""
    window = (node.kernel, node.stride, node.dilation, node.padding)
    down, across = map(depthwise.fourier, x.places.shape, sides, *window)
    spectrum = x.resampled(tape, down.of_pixels, across.of_pixels)
    gains = Map(tape.reshape(filters, -1, x.channels), line_by_line(node.kernel), 1)
    gains = gains.resampled(tape, down.of_taps, across.of_taps)
    y = tape.multiply(
        tape.reshape(spectrum.matrix, -1, x.samples, x.channels),
        tape.reshape(gains.matrix, -1, 1, x.channels),
    )
    product = spectrum.holding(tape.reshape(y, *spectrum.matrix.shape))
    return product.resampled(tape, down.back, across.back)


def _by_winograd(tape: Tape, node: Conv, x: Map, filters: Value, sides: Shape) -> Map:
    """Tiles of 4 x 4 pixels take 36 products where 3 x 3 taps take 144 (Lavin and Gray, 2016)."""
    tile = min(_TILES, key=lambda one: math.prod(-(-side // one) * (one + 2) for side in sides))
    to_tile, from_filter, _ = _transforms(tile)
    points, (inputs, outputs) = (tile + 2) ** 2, filters.shape[2:]
    down, across = (-(-side // tile) for side in sides)
    windows = _transformed_windows(tape, x, tile, (down, across), node.padding)
    kernels = tape.mix(np.kron(from_filter, from_filter), tape.reshape(filters, 9, -1))
    products = tape.product(
        tape.reshape(windows, points, -1, inputs), tape.reshape(kernels, points, inputs, outputs)
    )
    order = pooling_order((tile, tile))
    y = tape.mix(np.kron(to_tile, to_tile)[order], tape.reshape(products, points, -1))
    within = np.argsort(order).reshape(1, tile, 1, tile)
    places = within * down * across + line_by_line((down, across))[:, None, :, None]
    whole = Map(tape.reshape(y, places.size, -1), places.reshape(down * tile, -1), x.samples)
    if whole.places.shape == sides:
        return whole
    order = pooling_order(sides)
    kept = tape.rows(whole.matrix, whole.places[: sides[0], : sides[1]].ravel()[order])
    return Map.in_order(kept, order, sides, x.samples)


def _transformed_windows(tape: Tape, x: Map, tile: int, tiles: Shape, padding: Shape) -> Value:
    """Point by point, and within each point tile by tile."""
    size = tile + 2

    def along(side: int, count: int, margin: int) -> NDArray[Any]:
        """Points x tiles x pixels. Leaving the margins' columns out pads with zeros."""
        matrix = np.zeros((size, count, margin + side + count * tile + 2))
        for index in range(count):
            matrix[:, index, index * tile : index * tile + size] = _transforms(tile)[2]
        return matrix[..., margin : margin + side]

    down, across = map(along, x.places.shape, tiles, padding)
    if x.places.size <= _FEW_PIXELS:
        both = np.einsum("aty,bux->abtuyx", down, across).reshape(-1, x.places.size)
        return tape.mix(both[:, np.argsort(x.places, axis=None)], x.matrix)
    mixed = x.resampled(tape, *(one.reshape(-1, one.shape[-1]) for one in (down, across)))
    return tape.rows(mixed.matrix, mixed.places.reshape(size, tiles[0], size, -1).swapaxes(1, 2))


@cache
def _transforms(tile: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Along one axis: from the points to a tile, from a filter to them, and from a window."""

    def evaluation(terms: int) -> NDArray[Any]:
        """Of a polynomial at the points, and at infinity."""
        finite = np.power.outer(np.array(_POINTS[: tile + 1], float), np.arange(terms))
        return np.vstack([finite, np.arange(terms) == terms - 1])

    return evaluation(tile).T, evaluation(3), np.linalg.inv(evaluation(tile + 2)).T
