"""Tell near-copies, so that they count as one scene: a burst's frames, a recording's windows."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from fedfit_export.pixels import Pixels

_THUMBNAIL_SIDE = 6
# Of the usual distance between two of the device's images.
_NEAR = 0.25
# A burst's frames have names in a row, so an image is compared only with so many before it.
_WINDOW, _BLOCK = 1024, 256


def with_thumbnails(
    examples: Iterable[tuple[Pixels, int]], *, from_one_file: bool
) -> Iterator[tuple[Pixels, int, bytes]]:
    """All windows of a recording get the same one. Among others, they are told by their overlap."""
    last, mark = None, b""
    for pixels, label in examples:
        if pixels.dtype == np.uint8:
            mark = thumbnail(pixels)
        elif last is None or not (from_one_file or _overlap(last, pixels)):
            mark = hashlib.sha512(pixels.tobytes()).digest()
        last = pixels
        yield pixels, label, mark


def _overlap(earlier: Pixels, later: Pixels) -> bool:
    hop = later.shape[1] // 2
    return np.array_equal(earlier[:, hop:], later[:, :-hop]) and bool(later[:, :-hop].any())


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
    # Equal ones are joined first, as a recording may have more windows than are compared.
    places: dict[tuple[bytes, int], int] = {}
    keys = zip(thumbnails, labels.tolist(), strict=True)
    equals = np.array([places.setdefault(key, at) for at, key in enumerate(keys)], np.int64)
    distinct, positions = np.unique(equals, return_inverse=True)
    return distinct[_first_near([thumbnails[at] for at in distinct], labels[distinct])][positions]


def _first_near(thumbnails: list[bytes], labels: NDArray[np.int64]) -> NDArray[np.int64]:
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
