"""Predict with an exported model, on one sample or on a stream from a microphone or a sensor.

This needs ONNX Runtime, and neither torch nor a coordinator.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfit_core.support.errors import DataError, FormatError, InputError, blaming
from fedfit_core.support.files import expanded
from fedfit_export.inputs.samples import SampleLike, Samples, checked_order
from fedfit_export.inputs.signals.recordings import Windows, checked_rate, with_rate
from fedfit_export.metadata import FAMILIARITY, OUTPUT, ModelInfo, TeacherFeatures, inputs_for
from fedfit_export.runtime import open_session, useful_threads

_MOST_GAPS_IN_A_ROW = 50


@dataclass(frozen=True, slots=True)
class Prediction:
    label: str
    confidence: float
    probabilities: list[float]
    """In the order of the model's classes."""
    familiar: bool | None = None
    """False for an input that is unlike every class. None if the model cannot tell."""
    is_second_opinion: bool = False
    """The model in use was in doubt, so this is the teacher's answer."""


class Predictor:
    """Runs one ONNX file, given as a path or as bytes. Safe to share between threads.

    `threads` is an upper limit: a small model is fastest on one. `channel_order` is that of
    the arrays that `predict` gets: "bgr" for OpenCV's.
    """

    teacher: TeacherFeatures | None = None
    """For a device's own file, which is stored without its teacher."""

    def __init__(
        self, model: str | os.PathLike[str] | bytes, *, threads: int = 1, channel_order: str = "rgb"
    ) -> None:
        name = "the model" if isinstance(model, bytes) else os.fspath(model)
        with blaming(f"cannot load {name}", OSError, FormatError, raises=FormatError):
            data = model if isinstance(model, bytes) else expanded(model).read_bytes()
            self._session = _open(data)
            self.info = ModelInfo.from_properties(self._session.get_modelmeta().custom_metadata_map)
        self.modality = self.info.modality(checked_order(channel_order))
        if (useful := useful_threads(self.info.macs, threads)) > 1:
            del self._session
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
            outputs = self._session.run(self._outputs, inputs_for(views, self.teacher))
        else:
            each = [
                self._session.run(self._outputs, inputs_for(view[None], self.teacher))
                for view in views
            ]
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
        result: NDArray[np.float32] = self._session.run([OUTPUT], inputs_for(batch, self.teacher))[
            0
        ]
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


@dataclass(frozen=True, slots=True)
class StreamPrediction:
    seconds: float
    """Of signal so far, at the end of this window. Gaps do not count."""
    label: str | None
    """None while the sound is too quiet."""
    confidence: float
    probabilities: list[float]


class Stream:
    """Runs a model on a sliding window, and averages its last `smoothing` answers.

    `model` is a `Predictor`, or a function that gives the one in use. `rate` is that of the
    samples, and by default the model's. `every` is the seconds between answers. Sound gets no
    label while the middle of the window is under `quietest`, as a share of full scale.
    """

    def __init__(
        self,
        model: Predictor | Callable[[], Predictor],
        *,
        rate: float | None = None,
        every: float | None = None,
        smoothing: int = 3,
        quietest: float = 0.01,
    ) -> None:
        if not (isinstance(model, Predictor) or callable(model)):
            raise InputError(f"model is a Predictor, such as Predictor({model!r:.60})")
        self._model: Callable[[], Predictor] = (
            (lambda: model) if isinstance(model, Predictor) else model
        )
        info = self._model().info
        feed = self._feed = info.modality().open_feed(None if rate is None else checked_rate(rate))
        length = info.image_shape[1]
        hop = length / feed.answers_a_window if every is None else every * feed.model_rate
        if not (0 < hop <= length and isinstance(smoothing, int) and smoothing >= 1):
            raise InputError(
                f"every is above 0 and at most {length / feed.model_rate:g} s, "
                "and smoothing is a whole number from 1 up"
            )
        self._quietest = quietest if feed.can_be_quiet else 0
        self._windows, self._classes = Windows(length, round(hop)), info.classes
        self._gaps_in_a_row, self._follows_gap = 0, False
        self._recent = deque[Any](maxlen=smoothing)

    def push(self, samples: Any, times: Any = None) -> list[StreamPrediction]:
        """Takes any number of samples, and gives the answers that they complete.

        For motion, `times` gives each row's time in seconds. No window then bridges a gap.
        """
        own_rate = self._feed.rate
        answers, (values, rate) = [], with_rate(samples, own_rate)
        if rate != own_rate:
            raise DataError(f"this stream is at {own_rate:g} Hz; open one with rate={rate:g}")
        for piece in self._feed.resample(values, times):
            if piece is None:
                self._note_gap()
                self._windows.start_again()
                self._recent.clear()
            else:
                if len(piece) > 1 or not self._follows_gap:
                    self._gaps_in_a_row = 0
                self._follows_gap = False
                answers += [self._answer(window) for window in self._windows.push(piece)]
        return answers

    def _note_gap(self) -> None:
        self._gaps_in_a_row, self._follows_gap = self._gaps_in_a_row + 1, True
        if self._gaps_in_a_row == _MOST_GAPS_IN_A_ROW:
            self._gaps_in_a_row = 0
            raise DataError(
                "every row follows a gap: times must be in seconds, and at about "
                f"{self._feed.rate:g} Hz unless the stream is opened with another rate"
            )

    def _answer(self, window: Any) -> StreamPrediction:
        predictor, seconds = self._model(), self._windows.end / self._feed.model_rate
        # A word at the window's edge is cut off, and would be taken for another.
        length = window.shape[1]
        is_quiet = np.ptp(window[:, length * 2 // 5 : length * 3 // 5 + 1]) < 2 * self._quietest
        if is_quiet or predictor.info.classes != self._classes:
            self._recent.clear()
            self._classes = predictor.info.classes
        if is_quiet:
            return StreamPrediction(seconds, None, 0, [0.0] * len(self._classes))
        self._recent.append(predictor.probabilities(window[None])[0])
        mean = np.mean(self._recent, axis=0)
        return StreamPrediction(
            seconds, self._classes[mean.argmax()], float(mean.max()), mean.tolist()
        )
