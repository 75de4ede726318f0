"""Read an `.npz` with images in `x` and, optionally, labels in `y`."""

import zipfile
import zlib
from collections.abc import Iterator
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
    try:
        images, labels = _load(path)
        indices = [UNLABELLED] * len(images) if labels is None else _indices(labels, class_index)
        if len(indices) != len(images):
            raise DataError(f"x has {len(images)} images, and y has {len(indices)} labels")
        # Decided once for all: alone, a dark image in 0..255 looks like one in 0..1.
        is_float_bytes = images.dtype.kind == "f" and images.max(initial=0) > 1
        for image, label in zip(images, indices, strict=True):
            if is_float_bytes and 0 <= image.min() <= image.max() <= 1:
                yield decode_image(np.rint(image).astype(np.uint8), shape), label
            else:
                yield decode_image(image, shape), label
    except DataError as error:
        raise DataError(f"cannot read {path}: {error}") from error


def _load(path: str) -> tuple[NDArray[Any], NDArray[Any] | None]:
    if not zipfile.is_zipfile(path):
        raise DataError("it is not an .npz archive")
    try:
        with np.load(path, allow_pickle=False) as archive:
            names = sorted(archive)
            images, labels = archive.get("x"), archive.get("y")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(str(error)) from error
    if images is None:
        raise DataError(f"it needs images in 'x' and labels in 'y', and holds {names}")
    if images.ndim not in (3, 4):
        raise DataError(f"x must be N x H x W or N x H x W x C, not {images.shape}")
    return images, labels


def _indices(labels: NDArray[Any], class_index: ClassIndex) -> list[int]:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dtype.kind == "S":
        labels = np.strings.decode(labels, "utf-8", "replace")
    elif labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        labels = labels.astype(np.int64)
    if labels.ndim != 1 or labels.dtype.kind not in "iubU":
        raise DataError("y must hold one class index or class name for each image")
    return [class_index(label) for label in labels.tolist()]
