"""Load a data set in whichever format it has, at the model's input size."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.data.archives import StoredSamples, labels_in, opened_archive
from edge_sdk.data.examples import UNLABELLED, Examples, Indices
from edge_sdk.data.location import FOR_TESTING, split_in, subfolders, warn_of_skipped
from edge_sdk.data.sources import list_sources, read_source, refuse_if_mostly_broken
from edge_sdk.resources import read_profile
from fedfit.simulation import binary_formats
from fedfit.simulation.scenario import Data
from fedfit_core.options import InputChoice
from fedfit_core.support.classes import ClassIndex, comparable
from fedfit_core.support.errors import DataError
from fedfit_core.support.files import expanded
from fedfit_core.support.records import validating
from fedfit_export.inputs import ImageModality, Modality, modality_of
from fedfit_export.inputs.samples import Samples

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    pixels: Samples
    labels: Indices
    training: Indices
    test: Indices
    """Rows of `pixels`. Empty if the data has no test set of its own."""
    folders: dict[str, Indices] = field(default_factory=dict)
    files: Indices | None = None
    """For each row, if a recording may have given several: equal for those of one file."""

    def examples(self, rows: Indices) -> Examples:
        """A copy of only these rows, small enough to send to another machine."""
        return Examples.of(self.pixels[rows], self.labels[rows])


def load_dataset(data: Data, root: Path, *, by_folder: bool) -> Dataset:
    path = expanded(root) / expanded(data.path)
    try:
        if not path.exists():
            raise DataError("there is no such file or folder; --data says where to look")
        if by_folder or data.merge_folders:
            dataset = _from_folders({one.name: _splits_in(one) for one in subfolders(path)}, data)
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
    splits = _splits_in(path)
    below = [{comparable(each.name) for each in subfolders(folder)} for folder in subfolders(path)]
    if len(splits) == 1 and len(below) > 1 and len(set.intersection(*below)) > 1:
        logger.warning(
            'taking the top folders as classes; if they are devices, set split.kind = "folder", '
            "and if they are sources, set data.merge_folders = true"
        )
    return _from_folders({path.name: splits}, data)


def _splits_in(path: Path) -> list[Path]:
    """Its training and test folders, or else itself."""
    inner = {split_in(folder.name): folder for folder in reversed(subfolders(path))}
    tests = [inner[name] for name in FOR_TESTING if name in inner]
    return [inner["train"], tests[0]] if tests and "train" in inner else [path]


def _from_archive(path: Path, data: Data) -> Dataset:
    with opened_archive(str(path)) as archive:
        suffixes = ["_train" if "x_train" in archive else ""]
        if "x_test" in archive:
            suffixes.append("_test")
        parts = []
        for suffix in suffixes:
            images = StoredSamples(archive, f"x{suffix}")
            if not (labels := labels_in(archive, f"y{suffix}", len(images))):
                raise DataError(f"it has no labels in 'y{suffix}'")
            if UNLABELLED in labels:
                raise DataError(
                    f"'y{suffix}' has images without a label (-1), which cannot be dealt out"
                )
            parts.append((images, np.array(labels)))
        return _from_arrays(parts, data)


def _from_arrays(
    parts: Sequence[tuple[NDArray[Any] | StoredSamples, NDArray[Any]]],
    data: Data,
    names: Sequence[str] = (),
) -> Dataset:
    if data.input != "image":
        raise DataError(f"{data.input} is read from files in class folders")
    values, labels = np.unique(np.concatenate([part[1] for part in parts]), return_inverse=True)
    own = parts[0][0].shape[1:]
    own_channels = 1 if len(own) == 2 or 1 in (own[0], own[2]) else 3
    side = data.image_size or sorted(own)[-2]
    shape = (side, side, data.channels or own_channels)
    pixels, start = np.empty(_room_for(len(labels), ImageModality(shape)), np.uint8), 0
    for images, _ in parts:
        decoded = ImageModality(shape).examples_of_each(images, images.dtype)
        for row, (image,) in enumerate(decoded, start):
            pixels[row] = image
        start += len(images)
    classes = tuple(names if len(names) == len(values) else map(str, values.tolist()))
    training, test = np.split(np.arange(len(labels)), [len(parts[0][1])])
    return Dataset(classes, pixels, labels, training, test)


def _from_folders(owners: Mapping[str, Sequence[Path]], data: Data) -> Dataset:
    """Each owner has a folder of class folders, and perhaps a second one to test on."""
    folders = [(n, at, one) for n, own in enumerate(owners.values()) for at, one in enumerate(own)]
    names = {comparable(each.name): each.name for *_, one in folders for each in subfolders(one)}
    classes = tuple(names[key] for key in sorted(names))
    with validating("data"):
        modality = modality_of(InputChoice(**data.input_keys).input_format())
    sources = [
        (owner, is_test, source)
        for owner, is_test, folder in folders
        for source in list_sources(folder, ClassIndex(classes), is_sample=modality.may_be_sample)
        if source.label != UNLABELLED
    ]
    if not sources:
        raise DataError("it holds no IDX files, CIFAR batches or class folders with images")
    _room_for(len(sources), modality)
    content, kept, skipped = bytearray(), list[object](), []
    for number, (owner, is_test, source) in enumerate(sources):
        try:
            for pixels, label in list(read_source(source, modality, int)):
                content += pixels.tobytes()
                kept.append((owner, is_test, number, label))
        except DataError as error:
            skipped.append(str(error))
    refuse_if_mostly_broken(len(kept), skipped)
    warn_of_skipped(skipped)
    numbers, are_tests, files, labels = np.array(kept, np.int64).T
    rows = {name: np.flatnonzero(numbers == number) for number, name in enumerate(owners)}
    pixels = np.frombuffer(content, modality.dtype).reshape(-1, *modality.shape)
    training, test = (np.flatnonzero(are_tests == side) for side in (0, 1))
    has_windows = len(np.unique(files)) < len(files)
    return Dataset(classes, pixels, labels, training, test, rows, files if has_windows else None)


def _room_for(count: int, modality: Modality) -> tuple[int, ...]:
    size = count * math.prod(modality.shape) * np.dtype(modality.dtype).itemsize
    if size > read_profile().memory_bytes:
        raise DataError(f"its images need {size / 2**30:.0f} GiB; lower data.image_size")
    return count, *modality.shape
