"""Decoded images with their labels."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedfit_core.support.errors import StateError
from fedfit_export.pixels import ImageShape, Pixels

UNLABELLED = -1
_HOLD_OUT_ONE_IN = 8

Indices = NDArray[np.int64]
OnProgress = Callable[[str, float | None], None]
"""Takes a sentence, and the share that is done if that is known."""


def report_decoding(progress: OnProgress, done: int, total: int | None) -> None:
    if total:
        progress(f"decoding {total:,} images: {100 * done // total}%", done / total)
    else:
        progress(f"decoding images: {done - done % 100:,}", None)


@dataclass(frozen=True)
class PixelFile:
    """An N x H x W x C array on disk.

    Rows are read, not mapped: mapped pages would count against the memory budget.
    """

    path: Path
    image_shape: ImageShape

    def __getitem__(self, rows: Indices) -> Pixels:
        batch = np.empty((len(rows), math.prod(self.image_shape)), np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for row, target in zip(rows.tolist(), batch, strict=True):
                file.seek(row * target.size)
                if file.readinto(target.data) != target.size:
                    raise StateError(f"the image cache {self.path} was cut short")
        return batch.reshape(-1, *self.image_shape)


@dataclass(frozen=True)
class Examples:
    """Some rows of one array of images. Over a file, it is cheap to send to the worker."""

    store: PixelFile | Pixels
    rows: Indices
    labels: Indices

    @classmethod
    def of(cls, pixels: Pixels, labels: Indices) -> "Examples":
        return cls(pixels, np.arange(len(pixels)), labels)

    @classmethod
    def noise(cls, count: int, image_shape: ImageShape, classes: int) -> "Examples":
        """Stand-ins for measuring, which cost what real images do."""
        pixels = np.random.default_rng(0).integers(0, 256, (count, *image_shape), np.uint8)
        return cls.of(pixels, np.arange(count) % classes)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Indices | NDArray[np.bool_] | slice) -> "Examples":
        return replace(self, rows=self.rows[which], labels=self.labels[which])

    def pixels(self) -> Pixels:
        return self.store[self.rows]

    def batches(self, size: int) -> Iterator[Pixels]:
        for start in range(0, len(self), size):
            yield self.store[self.rows[start : start + size]]

    def labelled(self) -> "Examples":
        return self[self.labels != UNLABELLED]

    def sample(self, most: int) -> "Examples":
        """Evenly spread, so that folders read in order all take part."""
        return self[np.linspace(0, len(self) - 1, min(most, len(self)), dtype=np.int64)]


@dataclass(frozen=True)
class LocalImages:
    """Nothing is ever fitted to the hold-out: it only judges."""

    training: Examples
    hold_out: Examples
    skipped: tuple[str, ...] = ()

    @classmethod
    def split(
        cls, examples: Examples, checksums: Sequence[int], skipped: tuple[str, ...] = ()
    ) -> "LocalImages":
        """By content, so that an image keeps its side as the folder grows, and copies share one."""
        held_out = np.array(checksums, np.int64) % _HOLD_OUT_ONE_IN == 0
        labelled = examples.labels != UNLABELLED
        if held_out.all() or (labelled.any() and held_out[labelled].all()):
            held_out[:] = False
        return cls(examples[~held_out], examples[held_out], skipped)

    def __len__(self) -> int:
        return len(self.training) + len(self.hold_out)
