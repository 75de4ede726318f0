"""Load a data set in whichever format it has, at the model's input size."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.data.archives import StoredImages, decode_arrays, labels_in, opened_archive
from edge_sdk.data.examples import UNLABELLED, Examples, Indices
from edge_sdk.data.folders import subfolders
from edge_sdk.data.location import warn_of_skipped
from edge_sdk.data.sources import list_sources, read_source, refuse_if_mostly_broken
from edge_sdk.resources.profile import read_profile
from fedfit.simulation import binary_formats
from fedfit.simulation.scenario import Data
from fedfit_core.support.classes import ClassIndex, comparable
from fedfit_core.support.errors import DataError
from fedfit_core.support.files import expanded
from fedfit_export.images import Decoder
from fedfit_export.pixels import ImageShape, Pixels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    pixels: Pixels
    labels: Indices
    training: Indices
    test: Indices
    """Rows of `pixels`. Empty if the data has no test set of its own."""
    folders: dict[str, Indices] = field(default_factory=dict)

    def examples(self, rows: Indices) -> Examples:
        """A copy of only these rows, small enough to send to another machine."""
        return Examples.of(self.pixels[rows], self.labels[rows])


def load_dataset(data: Data, root: Path, *, by_folder: bool) -> Dataset:
    path = expanded(root) / expanded(data.path)
    try:
        if not path.exists():
            raise DataError("there is no such file or folder; --data says where to look")
        if by_folder or data.merge_folders:
            dataset = _from_folders(subfolders(path), data, last_is_test=False)
        else:
            dataset = _from_archive(path, data) if path.is_file() else _from_folder(path, data)
        if len(dataset.classes) < 2:
            raise DataError("it needs images of at least two classes")
    except DataError as error:
        raise DataError(f"data.path: {path}: {error}") from error
    return dataset


def _from_folder(path: Path, data: Data) -> Dataset:
    # Archives unpack into a folder of their own, and torchvision adds another.
    files = sorted(file for depth in ("*", "*/*", "*/*/*") for file in path.glob(depth))
    if idx := [file for file in files if binary_formats.is_idx(file) and file.is_file()]:
        if len({file.parent for file in idx if file.parent.name not in file.name}) > 1:
            raise DataError("it has IDX files in several folders; name one of them")
        return _from_arrays(binary_formats.read_idx_set(idx, data.subset), data)
    if cifar := next(filter(binary_formats.is_cifar, files), None):
        parts, names = binary_formats.read_cifar_set(cifar.parent)
        return _from_arrays(parts, data, names)
    if any(file.name in ("data_batch_1", "cifar-100-python") for file in files):
        raise DataError("this is CIFAR's Python version; download its binary version")
    inner = {comparable(folder.name): folder for folder in subfolders(path)}
    test = next(
        (inner[name] for name in ("test", "val", "valid", "validation") if name in inner), None
    )
    if test and "train" in inner:
        return _from_folders([inner["train"], test], data, last_is_test=True)
    below = [{comparable(each.name) for each in subfolders(folder)} for folder in inner.values()]
    if len(below) > 1 and len(set.intersection(*below)) > 1:
        logger.warning(
            'taking the top folders as classes; if they are devices, set split.kind = "folder", '
            "and if they are sources, set data.merge_folders = true"
        )
    return _from_folders([path], data, last_is_test=False)


def _from_archive(path: Path, data: Data) -> Dataset:
    with opened_archive(str(path)) as archive:
        suffixes = ["_train" if "x_train" in archive else ""]
        if "x_test" in archive:
            suffixes.append("_test")
        parts = []
        for suffix in suffixes:
            images = StoredImages(archive, f"x{suffix}")
            if not (labels := labels_in(archive, f"y{suffix}", len(images))):
                raise DataError(f"it has no labels in 'y{suffix}'")
            if UNLABELLED in labels:
                raise DataError(
                    f"'y{suffix}' has images without a label (-1), which cannot be dealt out"
                )
            parts.append((images, np.array(labels)))
        return _from_arrays(parts, data)


def _from_arrays(
    parts: Sequence[tuple[NDArray[Any] | StoredImages, NDArray[Any]]],
    data: Data,
    names: Sequence[str] = (),
) -> Dataset:
    values, labels = np.unique(np.concatenate([part[1] for part in parts]), return_inverse=True)
    own = parts[0][0].shape[1:]
    own_channels = 1 if len(own) == 2 or 1 in (own[0], own[2]) else 3
    side = data.image_size or sorted(own)[-2]
    shape = (side, side, data.channels or own_channels)
    pixels, start = _room_for(len(labels), shape), 0
    for images, _ in parts:
        for row, image in enumerate(decode_arrays(images, images.dtype, Decoder(shape)), start):
            pixels[row] = image
        start += len(images)
    classes = tuple(names if len(names) == len(values) else map(str, values.tolist()))
    training, test = np.split(np.arange(len(labels)), [len(parts[0][1])])
    return Dataset(classes, pixels, labels, training, test)


def _from_folders(folders: Sequence[Path], data: Data, *, last_is_test: bool) -> Dataset:
    """Each of `folders` holds class folders."""
    names = {comparable(each.name): each.name for folder in folders for each in subfolders(folder)}
    classes = tuple(names[key] for key in sorted(names))
    sources = [
        (number, source)
        for number, folder in enumerate(folders)
        for source in list_sources(folder, ClassIndex(classes))
        if source.label != UNLABELLED
    ]
    if not sources:
        raise DataError("it holds no IDX files, CIFAR batches or class folders with images")
    shape = (data.image_size or 32, data.image_size or 32, data.channels or 3)
    pixels, kept, skipped = _room_for(len(sources), shape), list[object](), []
    for number, source in sources:
        try:
            ((pixels[len(kept)], label),) = read_source(source, Decoder(shape), int)
            kept.append((number, label))
        except DataError as error:
            skipped.append(str(error))
    refuse_if_mostly_broken(len(kept), skipped)
    warn_of_skipped(skipped)
    owners, labels = np.array(kept, np.int64).T
    is_test = (owners == len(folders) - 1) & last_is_test
    rows = {folder.name: np.flatnonzero(owners == number) for number, folder in enumerate(folders)}
    training, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    return Dataset(classes, pixels[: len(kept)], labels, training, test, rows)


def _room_for(count: int, shape: ImageShape) -> Pixels:
    if (size := count * math.prod(shape)) > read_profile().memory_bytes:
        raise DataError(f"its images need {size / 2**30:.0f} GiB; lower data.image_size")
    return np.empty((count, *shape), np.uint8)
