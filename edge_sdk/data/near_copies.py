"""Tell near-copies, such as the frames of a burst, so that they count as one scene."""

import numpy as np
from numpy.typing import NDArray

from fedfit_export.pixels import Pixels

_THUMBNAIL_SIDE = 6
# Of the usual distance between two of the device's images.
_NEAR = 0.25
# A burst's frames have names in a row, so an image is compared only with so many before it.
_WINDOW, _BLOCK = 1024, 256


def thumbnail(pixels: Pixels) -> bytes:
    """The mean colour of each cell of a coarse grid."""
    cells = pixels.astype(np.float32)
    for axis in (0, 1):
        starts = np.linspace(0, cells.shape[axis], _THUMBNAIL_SIDE, endpoint=False).astype(int)
        lengths = np.diff(starts, append=cells.shape[axis]).clip(1)
        cells = np.add.reduceat(cells, starts, axis) / np.expand_dims(lengths, (1 - axis, 2))
    return cells.round().astype(np.uint8).tobytes()


def first_of_scene(thumbnails: list[bytes], labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each image, the position of the first that it is a near-copy of, or else its own."""
    firsts = np.arange(len(labels))
    if len(labels) < 2:
        return firsts
    cells = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(len(labels), -1)
    spread = cells[:: -(-len(cells) // _BLOCK)]
    usual = np.median(_squared_distances(spread, spread)[np.tri(len(spread), k=-1, dtype=bool)])
    for start in range(0, len(cells), _BLOCK):
        block, window = slice(start, start + _BLOCK), slice(max(0, start - _WINDOW), start + _BLOCK)
        near = _squared_distances(cells[block], cells[window]) <= _NEAR**2 * usual
        near &= labels[block, None] == labels[window]
        for row in np.flatnonzero(near.sum(axis=1) > 1):
            # Only a scene's first image counts, or a slow pan would chain all into one.
            others = window.start + np.flatnonzero(near[row])
            firsts[start + row] = others[firsts[others] == others][0]
    return firsts


def _squared_distances(rows: Pixels, columns: Pixels) -> NDArray[np.float64]:
    one, other = rows.astype(np.float64), columns.astype(np.float64)
    return np.asarray(np.square(one).sum(1)[:, None] + np.square(other).sum(1) - 2 * one @ other.T)
