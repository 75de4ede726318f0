"""Read an `.npz` with images in `x` and, optionally, labels in `y`."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.data.examples import UNLABELLED
from fedfit_core.classes import ClassIndex
from fedfit_core.errors import DataError
from fedfit_export.images import ImageShape, Pixels, decode_image


def read_archive(
    path: str, shape: ImageShape, class_index: ClassIndex
) -> Iterator[tuple[Pixels, int]]:
    with opened_archive(path) as archive:
        images, labels = labelled_arrays(archive, "x", "y")
        indices = [UNLABELLED] * len(images) if labels is None else list(map(class_index, labels))
        yield from zip(decode_arrays(images, shape), indices, strict=True)


@contextmanager
def opened_archive(path: str) -> Iterator[np.lib.npyio.NpzFile]:
    """Any failure inside the block is reported with the file's name."""
    try:
        if not zipfile.is_zipfile(path):
            raise DataError("it is not an .npz archive")
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from error


def labelled_arrays(
    archive: np.lib.npyio.NpzFile, x: str, y: str
) -> tuple[NDArray[Any], list[int | str] | None]:
    """The images under one name, and the class indices or names under another."""
    if x not in archive:
        raise DataError(
            f"it needs images in {x!r} and labels in {y!r}, and holds {sorted(archive)}"
        )
    images = archive[x]
    if images.ndim not in (3, 4):
        raise DataError(f"{x} must be N x H x W or N x H x W x C, not {images.shape}")
    if y not in archive:
        return images, None
    labels = archive[y]
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dtype.kind == "S":
        labels = np.strings.decode(labels, "utf-8", "replace")
    elif labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        labels = labels.astype(np.int64)
    if labels.ndim != 1 or labels.dtype.kind not in "iubU":
        raise DataError(f"{y} must hold one class index or class name for each image")
    if len(labels) != len(images):
        raise DataError(f"{x} has {len(images)} images, and {y} has {len(labels)} labels")
    return images, labels.tolist()


def decode_arrays(images: NDArray[Any], shape: ImageShape) -> Iterator[Pixels]:
    # Decided once for all: alone, a dark image in 0..255 looks like one in 0..1.
    is_float_bytes = images.dtype.kind == "f" and images.max(initial=0) > 1
    for image in images:
        if is_float_bytes and 0 <= image.min() <= image.max() <= 1:
            yield decode_image(np.rint(image).astype(np.uint8), shape)
        else:
            yield decode_image(image, shape)
