"""Judge an ONNX file, exactly as it would be served."""

from typing import NamedTuple

import numpy as np

from edge_sdk.data.examples import Examples
from fedfit_core.model import Array
from fedfit_export import Predictor

_PIXELS_PER_BATCH = 4 * 32 * 32


class Score(NamedTuple):
    accuracy: float
    loss: float


def predict_all(predictor: Predictor, examples: Examples) -> Array:
    height, width, _ = predictor.info.image_shape
    batches = examples.batches(max(1, _PIXELS_PER_BATCH // (height * width)))
    return np.concatenate([predictor.probabilities(batch) for batch in batches])


def score(onnx_file: bytes, examples: Examples, threads: int) -> Score:
    """With no examples, every model scores the same."""
    if not len(examples):
        return Score(0.0, 0.0)
    probabilities = predict_all(Predictor(onnx_file, threads=threads), examples)
    of_truth = probabilities[np.arange(len(examples)), examples.labels]
    return Score(
        accuracy=float(np.mean(probabilities.argmax(axis=1) == examples.labels)),
        # The floor keeps one wrong label from deciding a comparison.
        loss=float(-np.log(np.maximum(of_truth, 1e-3)).mean()),
    )
