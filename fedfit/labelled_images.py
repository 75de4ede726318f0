"""Read labelled images to measure a model on."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.given import DataLike, as_path
from edge_sdk.data.reading import read_source, refuse_if_mostly_broken, warn_of_skipped
from edge_sdk.data.sources import list_sources
from fedfit_core.classes import ClassIndex
from fedfit_core.errors import DataError
from fedfit_core.validation_set import ValidationSet, most_images
from fedfit_export.images import ImageShape, Pixels


def read_labelled(
    data: Path, classes: Sequence[str], shape: ImageShape, skipped: list[str]
) -> Iterator[tuple[Pixels, int]]:
    """Adds to `skipped` the files that it leaves out, each with the cause."""
    class_index, count, broken = ClassIndex(classes), 0, list[str]()
    for source in list_sources(data, class_index):
        if source.label == UNLABELLED:
            skipped.append(f"{source.path} is in no class's folder")
            continue
        try:
            for pixels, label in read_source(source, shape, class_index):
                if label != UNLABELLED:
                    count += 1
                    yield pixels, label
        except DataError as error:
            if source.label is None:
                raise
            broken.append(str(error))
    refuse_if_mostly_broken(count, broken)
    if not count:
        raise DataError(f"there are no labelled images in {data}")
    skipped.extend(broken)


def load_validation_set(data: DataLike, classes: Sequence[str], shape: ImageShape) -> ValidationSet:
    found, skipped, most = list[tuple[Pixels, int]](), list[str](), most_images(shape)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / "given.npz"
        path = as_path(data, scratch, shape, ClassIndex(classes), lambda *_: None)
        for example in read_labelled(path, classes, shape, skipped):
            if len(found) == most:
                raise DataError(f"a validation set has at most {most:,} images of this size")
            found.append(example)
    warn_of_skipped(skipped)
    images, labels = zip(*found, strict=True)
    return ValidationSet(np.stack(images), np.array(labels, np.int64))
