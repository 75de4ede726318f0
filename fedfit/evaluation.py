"""A model's accuracy on labelled images."""

from dataclasses import dataclass
from pathlib import Path

from edge_sdk.data.cache import read_source, refuse_if_mostly_broken
from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.sources import list_sources
from fedfit_core.classes import ClassIndex
from fedfit_core.errors import DataError
from fedfit_export import Predictor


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
    classes, class_index = predictor.info.classes, ClassIndex(predictor.info.classes)
    result = Evaluation([0] * len(classes), [0] * len(classes), [])
    broken: list[str] = []
    for source in list_sources(data, class_index):
        if source.label == UNLABELLED:
            result.skipped.append(f"{source.path} is in no class's folder")
            continue
        try:
            for pixels, label in read_source(source, predictor.info.image_shape, class_index):
                if label != UNLABELLED:
                    result.images[label] += 1
                    result.correct[label] += predictor.predict(pixels).label == classes[label]
        except DataError as error:
            if source.label is None:
                raise
            broken.append(str(error))
    refuse_if_mostly_broken(sum(result.images), broken)
    if not any(result.images):
        raise DataError(f"there are no labelled images in {data}")
    result.skipped.extend(broken)
    return result
