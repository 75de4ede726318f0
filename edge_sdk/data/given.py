"""Images that the app hands over in memory. They are decoded into an archive, for the worker."""

import itertools
import os
import shutil
import tempfile
import zipfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from edge_sdk.data.archives import decode_arrays, plain_labels
from edge_sdk.data.examples import UNLABELLED, OnProgress, report_decoding
from edge_sdk.data.sources import Source
from edge_sdk.data.tables import IMAGE_NAME
from edge_sdk.state.files import PARTIAL_SUFFIX, writing
from fedfit_core.support.classes import Labeller
from fedfit_core.support.errors import DataError
from fedfit_core.support.files import expanded
from fedfit_export.images import decode_image
from fedfit_export.pixels import ImageShape, Pixels, as_array

_LABEL_KEYS = ("label", "labels", "target")


class Indexable(Protocol):
    """As a torch `Dataset` is."""

    def __getitem__(self, index: int, /) -> Any: ...


DataLike = str | os.PathLike[str] | Iterable[Any] | Indexable
"""A path; a pair of images and labels; or items that are each an image, or an image and a label."""


def as_path(
    data: DataLike, archive: Path, shape: ImageShape, class_index: Labeller, progress: OnProgress
) -> Path:
    """A path stays as it is. Anything else is written to `archive`."""
    if isinstance(data, str | os.PathLike):
        return expanded(data).absolute()
    images, labels, total = _parts(data, shape)
    indices, partial = list[int](), archive.with_name(f".{archive.name}{PARTIAL_SUFFIX}")
    with writing(archive), tempfile.TemporaryFile(dir=archive.parent) as raw:
        try:
            for pixels, label in zip(images, labels, strict=False):
                report_decoding(progress, len(indices), total)
                indices.append(_index_of(label, class_index))
                raw.write(pixels.tobytes())
        except DataError as error:
            raise DataError(f"item {len(indices)} of the data: {error}") from error
        _write_archive(partial, raw, shape, indices)
        partial.replace(archive)
    return archive


def _parts(data: Any, shape: ImageShape) -> tuple[Iterator[Pixels], Iterable[Any], int | None]:
    if isinstance(data, tuple | list) and len(data) == 2 and _is_column(data[1]):
        images, labels = data
        if not isinstance(images, Sized) or len(images) != len(labels):
            raise DataError(f"there are {len(labels)} labels, and not as many images")
        if hasattr(labels, "dtype") and labels.dtype != np.dtype(object):
            labels = plain_labels(np.asarray(labels), "the labels")
        return _decoded(images, shape), labels, len(images)
    if hasattr(data, "ndim"):
        return _decoded(data, shape), itertools.repeat(None), len(data)
    if isinstance(data, Mapping | bytes) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise DataError(
            f"data is a path, (images, labels) or a Dataset, not a {type(data).__name__}"
        )
    if hasattr(data, "collate_fn"):
        raise DataError("a DataLoader gives batches; pass its `dataset` instead")
    total = len(data) if isinstance(data, Sized) else None
    is_indexed = total is not None and not isinstance(data, Iterable)
    items = map(data.__getitem__, range(total or 0)) if is_indexed else data
    one, other = itertools.tee(map(_image_and_label, items))
    labels = (_named(label, _own_classes(data, index)) for index, (_, label) in enumerate(other))
    return (decode_image(image, shape) for image, _ in one), labels, total


def _is_column(value: Any) -> bool:
    """Whether it holds labels, unlike the second of two images or of two labelled images."""
    if hasattr(value, "ndim"):
        is_one_hot = value.ndim == 2 and np.isin(value, (0, 1)).all()
        return bool(value.ndim == 1 or value.shape[1:] == (1,) or is_one_hot)
    if not (isinstance(value, list | tuple | range) and all(map(_is_label, value))):
        return False
    return not (len(value) == 2 and IMAGE_NAME.fullmatch(str(value[0])))


def _is_label(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float) or getattr(value, "ndim", 1) == 0


def _decoded(images: Any, shape: ImageShape) -> Iterator[Pixels]:
    if not hasattr(images, "ndim") or images.dtype == np.dtype(object):
        return (decode_image(image, shape) for image in images)
    array = as_array(images)
    if array.dtype.kind == "U":
        return (decode_image(str(path), shape) for path in array)
    if array.ndim not in (3, 4):
        raise DataError(f"images are N x H x W, with or without channels, not {array.shape}")
    return decode_arrays(array, array.dtype, shape)


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and "image" in item:
        return item["image"], next((item[key] for key in _LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list) and len(item) in (1, 2):
        return item[0], item[1] if len(item) == 2 else None
    return item, None


def _own_classes(dataset: Any, index: int) -> Sequence[object]:
    """A data set such as `ImageFolder` numbers its own classes, and so may each part of one."""
    while not hasattr(dataset, "classes"):
        if hasattr(dataset, "cumulative_sizes"):
            part = bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
        elif hasattr(dataset, "dataset"):
            index = int(dataset.indices[index]) if hasattr(dataset, "indices") else index
            dataset = dataset.dataset
        else:
            return ()
    return dataset.classes if isinstance(dataset.classes, Sequence) else ()


def _named(label: Any, names: Sequence[object]) -> Any:
    label = _scalar(label)
    if not (isinstance(label, int) and 0 <= label < len(names)):
        return label
    # Torchvision's MNIST has names like "3 - three".
    return str(label) if str(names[label]).startswith(f"{label} - ") else str(names[label])


def _scalar(label: Any) -> Any:
    if hasattr(label, "item") and np.size(np.asarray(label)) == 1:
        label = label.item()
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _index_of(label: Any, class_index: Labeller) -> int:
    label = _scalar(label)
    if not (label is None or isinstance(label, str | int)):
        raise DataError(f"a label is one class name or index, not a {type(label).__name__}")
    return UNLABELLED if label in (None, UNLABELLED) else class_index(label)


def _write_archive(path: Path, raw: IO[bytes], shape: ImageShape, labels: list[int]) -> None:
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(labels), *shape)}
    raw.seek(0)
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("x.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            shutil.copyfileobj(raw, member)
        with archive.open("y.npy", "w") as member:
            np.lib.format.write_array(member, np.array(labels, np.int64))


class GivenData:
    """Writes the archive again if it is lost or damaged, unless the data can be read only once."""

    def __init__(self, data: DataLike, archive: Path, progress: OnProgress) -> None:
        self._data, self._archive, self._progress = data, archive, progress
        self._written: Source | None = None
        self._failure: Exception | None = None

    def path(self, shape: ImageShape, class_index: Labeller) -> Path:
        is_whole = self._written == Source.of(str(self._archive), None)
        if is_whole or (self._written and isinstance(self._data, Iterator)):
            return self._archive
        if self._failure and isinstance(self._data, Iterator):
            raise DataError(f"{self._failure}, and an iterator cannot be read again")
        try:
            path = as_path(self._data, self._archive, shape, class_index, self._progress)
        except Exception as error:
            self._failure = error
            raise
        self._written = Source.of(str(path), None) if path == self._archive else None
        return path
