"""Read labelled images, and measure a model on them."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.given import DataLike, as_path
from edge_sdk.data.sources import (
    left_out_notice,
    list_sources,
    read_source,
    refuse_if_mostly_broken,
    warn_of_skipped,
)
from fedfit_core.formats.validation_set import ValidationSet, most_images
from fedfit_core.support.classes import REMOVED, ClassIndex
from fedfit_core.support.errors import DataError
from fedfit_export import Predictor
from fedfit_export.pixels import ImageShape, Pixels


def read_labelled(
    data: Path, classes: ClassIndex, shape: ImageShape, skipped: list[str]
) -> Iterator[tuple[Pixels, int]]:
    """Adds to `skipped` the files that it leaves out, each with the cause."""
    count, left_out, broken = 0, 0, list[str]()
    for source in list_sources(data, classes):
        if source.label == UNLABELLED:
            skipped.append(f"{source.path} is in no class's folder")
            continue
        try:
            for pixels, label in read_source(source, shape, classes):
                left_out += label == REMOVED
                if label not in (UNLABELLED, REMOVED):
                    count += 1
                    yield pixels, label
        except DataError as error:
            if source.label is None:
                raise
            broken.append(str(error))
    refuse_if_mostly_broken(count, broken)
    if not count:
        raise DataError(f"there are no labelled images in {data}")
    skipped.extend(broken + left_out_notice(left_out, classes))


def load_validation_set(data: DataLike, classes: ClassIndex, shape: ImageShape) -> ValidationSet:
    found, skipped, most = list[tuple[Pixels, int]](), list[str](), most_images(shape)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / "given.npz"
        path = as_path(data, scratch, shape, classes.number, lambda *_: None)
        for example in read_labelled(path, classes, shape, skipped):
            if len(found) == most:
                raise DataError(f"a validation set has at most {most:,} images of this size")
            found.append(example)
    warn_of_skipped(skipped)
    images, labels = zip(*found, strict=True)
    return ValidationSet(np.stack(images), np.array(labels, np.int64))


@dataclass(frozen=True)
class Evaluation:
    images: list[int]
    correct: list[int]
    """Both for each class, in the model's order."""
    skipped: list[str]

    @property
    def accuracy(self) -> float:
        return sum(self.correct) / sum(self.images)


def evaluate(predictor: Predictor, data: Path) -> Evaluation:
    info, classes = predictor.info, predictor.info.classes
    result = Evaluation([0] * len(classes), [0] * len(classes), [])
    for pixels, label in read_labelled(data, info.class_index, info.image_shape, result.skipped):
        result.images[label] += 1
        result.correct[label] += predictor.predict(pixels).label == classes[label]
    return result
