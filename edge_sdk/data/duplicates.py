"""Group duplicates, so that each group counts once: a burst's frames, a recording's windows."""

import numpy as np
from numpy.typing import NDArray

from fedfit_export.inputs.samples import Samples

# Of the usual distance between two of the device's samples.
_NEAR = 0.25
# A burst's frames have names in a row, so a sample is compared only with so many before it.
_WINDOW, _BLOCK = 1024, 256


def duplicate_groups(thumbnails: list[bytes], labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each sample, the position of the first that it nearly repeats, or else its own."""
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
            # Only a group's first sample counts, or a slow pan would chain all into one.
            others = window.start + np.flatnonzero(near[row])
            firsts[start + row] = others[firsts[others] == others][0]
    return firsts


def _squared_distances(rows: Samples, columns: Samples) -> NDArray[np.float64]:
    one, other = rows.astype(np.float64), columns.astype(np.float64)
    return np.asarray(np.square(one).sum(1)[:, None] + np.square(other).sum(1) - 2 * one @ other.T)
