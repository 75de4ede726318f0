"""Judge an ONNX file, exactly as it would be served."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edge_sdk.data.examples import Examples, Indices
from fedfit_core.model.tensors import Array
from fedfit_export import Predictor

_PIXELS_PER_BATCH = 4 * 32 * 32


class Score(NamedTuple):
    accuracy: float
    loss: float


def _predict(predictor: Predictor, examples: Examples) -> Iterator[tuple[Array, Indices]]:
    height, width, _ = predictor.info.image_shape
    size = max(1, _PIXELS_PER_BATCH // (height * width))
    for start in range(0, len(examples), size):
        batch = examples[start : start + size]
        yield predictor.probabilities(batch.pixels()), batch.labels


def answers(predictor: Predictor, examples: Examples) -> Indices:
    batches = [probabilities.argmax(axis=1) for probabilities, _ in _predict(predictor, examples)]
    return np.concatenate([np.empty(0, np.int64), *batches])


def score(onnx_file: bytes, examples: Examples, threads: int) -> Score:
    """With no examples, every model scores the same."""
    if not len(examples):
        return Score(0.0, 0.0)
    correct, loss = 0, 0.0
    for probabilities, labels in _predict(Predictor(onnx_file, threads=threads), examples):
        correct += int(np.sum(probabilities.argmax(axis=1) == labels))
        # The floor keeps one wrong label from deciding a comparison.
        loss -= float(np.log(probabilities[np.arange(len(labels)), labels].clip(1e-3)).sum())
    return Score(correct / len(examples), loss / len(examples))
