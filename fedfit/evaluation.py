"""A model's accuracy on labelled images."""

from dataclasses import dataclass
from pathlib import Path

from fedfit.labelled_images import read_labelled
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
    classes = predictor.info.classes
    result = Evaluation([0] * len(classes), [0] * len(classes), [])
    for pixels, label in read_labelled(data, classes, predictor.info.image_shape, result.skipped):
        result.images[label] += 1
        result.correct[label] += predictor.predict(pixels).label == classes[label]
    return result
