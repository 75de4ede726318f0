"""Predict with an exported model. Needs ONNX Runtime, and neither torch nor a coordinator."""

import os
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfit_core.support.errors import DataError, FormatError
from fedfit_core.support.files import expanded
from fedfit_export.inputs.samples import SampleLike, Samples, checked_order
from fedfit_export.metadata import FAMILIARITY, INPUT, OUTPUT, ModelInfo
from fedfit_export.runtime import open_session, useful_threads


@dataclass(frozen=True, slots=True)
class Prediction:
    label: str
    confidence: float
    probabilities: list[float]
    """In the order of the model's classes."""
    familiar: bool | None = None
    """False for an input that is unlike every class. None if the model cannot tell."""


class Predictor:
    """Runs one ONNX file, given as a path or as bytes. Safe to share between threads.

    `threads` is an upper limit: a small model is fastest on one. `channel_order` is that of
    the arrays that `predict` gets: "bgr" for OpenCV's.
    """

    def __init__(
        self, model: str | os.PathLike[str] | bytes, *, threads: int = 1, channel_order: str = "rgb"
    ) -> None:
        name = "the model" if isinstance(model, bytes) else os.fspath(model)
        try:
            data = model if isinstance(model, bytes) else expanded(model).read_bytes()
            self._session = _open(data)
            self.info = ModelInfo.from_properties(self._session.get_modelmeta().custom_metadata_map)
        except OSError as error:
            raise FormatError(f"cannot load {name}: {error.strerror}") from error
        except FormatError as error:
            raise FormatError(f"cannot load {name}: {error}") from error
        self.modality = self.info.modality(checked_order(channel_order))
        if (useful := useful_threads(self.info.macs, threads)) > 1:
            self._session = open_session(data, useful)
        has_familiarity = any(one.name == FAMILIARITY for one in self._session.get_outputs())
        self._outputs = [OUTPUT, FAMILIARITY] if has_familiarity else [OUTPUT]

    def predict(self, image: SampleLike) -> Prediction:
        """Classify a path, an open file, encoded bytes, a PIL image or an array, of any size.

        A signal's array may come with its rate, as `(samples, rate)`. Sound is judged by its
        loudest stretch, and motion by the mean over its windows.
        """
        views = self.modality.views(image)
        if len(views) == 1:
            outputs = self._session.run(self._outputs, {INPUT: views})
        else:
            each = [self._session.run(self._outputs, {INPUT: view[None]}) for view in views]
            outputs = [np.mean(values, axis=0) for values in zip(*each, strict=True)]
        probabilities = outputs[0][0].tolist()
        familiar = outputs[1].item() >= 1 if len(outputs) > 1 else None
        confidence = max(probabilities)
        label = self.info.classes[probabilities.index(confidence)]
        return Prediction(label, confidence, probabilities, familiar)

    def probabilities(self, batch: Samples) -> NDArray[np.float32]:
        """N x classes, for a batch that already has the model's shape and type."""
        if batch.dtype != self.modality.dtype or batch.shape[1:] != self.info.image_shape:
            wanted = " x ".join(map(str, self.info.image_shape))
            raise DataError(
                f"a batch is {self.modality.dtype}, N x {wanted}; got {batch.dtype} {batch.shape}"
            )
        result: NDArray[np.float32] = self._session.run([OUTPUT], {INPUT: batch})[0]
        return result


def _open(data: bytes) -> Any:
    try:
        return open_session(data, threads=1)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        if type(error).__module__.startswith("onnxruntime"):
            raise FormatError("it is not a readable ONNX file") from error
        raise


def time_predictions(predictor: Predictor, seconds: float) -> NDArray[np.float64]:
    """The milliseconds of each of many single predictions from an array, after a warm-up."""
    pixels = np.random.default_rng(0).integers(0, 256, predictor.info.image_shape)
    pixels = pixels.astype(predictor.modality.dtype)
    for _ in range(3):
        predictor.predict(pixels)
    marks = [time.perf_counter()]
    while len(marks) <= 10 or marks[-1] - marks[0] < seconds:
        predictor.predict(pixels)
        marks.append(time.perf_counter())
    return np.diff(marks) * 1000
