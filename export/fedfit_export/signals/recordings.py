"""What the readers of sound and of motion share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedfit_core.model.signals import Signal
from fedfit_core.support.errors import DataError
from fedfit_export.images import Decoder
from fedfit_export.pixels import NPY_ERRORS, SOUND_MARKS, Encoded, Pixels, as_array, opened_input

MOST_BYTES = 4 * 2**30
LARGEST_VALUE = 1e15
"""Its square still fits a float32."""

_PAIRS = ([False, True], [True, False])
_NUMPY = b"\x93NUMPY"
_OTHER_KINDS = {
    "an image": (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*"),
    "sound": SOUND_MARKS,
    "a zip or a spreadsheet's own format": (b"PK\3\4",),
}


@dataclass(kw_only=True)
class RecordingDecoder(Decoder):
    """Gives float windows of 1 x time x channels, from a file or from an array with its rate."""

    signal: Signal

    def __call__(self, image: Any) -> Pixels:
        return np.asarray(self.views(image)[0])

    def examples(self, image: Any) -> Iterator[Pixels]:
        return self._read(image, is_for_a_prediction=False)

    def views(self, image: Any) -> Pixels:
        is_ready = isinstance(image, np.ndarray) and image.dtype == np.float32
        # One product tells of NaN, of infinity and of silence.
        if is_ready and self._has_own_layout(image) and 0 < np.vdot(image, image) < LARGEST_VALUE:
            return np.reshape(image, (1, *self.shape))
        return np.stack(list(self._read(image, is_for_a_prediction=True)))

    def _has_own_layout(self, array: NDArray[Any]) -> bool:
        _, length, channels = self.shape
        return array.shape in (self.shape, self.shape[1:], (length,) if channels == 1 else None)

    def _read(self, given: Any, *, is_for_a_prediction: bool) -> Iterator[Pixels]:
        if not (isinstance(given, str | os.PathLike | Encoded) or hasattr(given, "read")):
            yield from self._from_values(given, is_for_a_prediction)
            return
        with _opened(given) as file:
            start = file.read(8)
            file.seek(0)
            if start.startswith(_NUMPY):
                yield from self._from_values(np.load(file, allow_pickle=False), is_for_a_prediction)
                return
            for kind, marks in _OTHER_KINDS.items():
                if start.startswith(marks) and kind != self.signal.kind:
                    raise DataError(f"it is {kind}, and this model takes {self.signal.kind}")
            yield from self._from_file(file, is_for_a_prediction)

    def _from_values(self, given: Any, is_for_a_prediction: bool) -> Iterator[Pixels]:
        values, rate = with_rate(given, self.signal.rate)
        if values.shape in (self.shape, (len(values), *self.shape)) and rate == self.signal.rate:
            if not values.any():
                raise DataError("it is empty or silent")
            yield from checked_finite(values).reshape(-1, *self.shape)
        else:
            yield from self._from_array(values, rate, is_for_a_prediction)

    def _from_file(self, file: IO[bytes], is_for_a_prediction: bool) -> Iterator[Pixels]:
        raise NotImplementedError

    def _from_array(
        self, values: NDArray[Any], rate: float, is_for_a_prediction: bool
    ) -> Iterator[Pixels]:
        raise NotImplementedError


def with_rate(given: Any, usual_rate: float) -> tuple[NDArray[Any], float]:
    """An array alone, or with its rate in either order, as soundfile and SciPy return them."""
    rate = usual_rate
    if isinstance(given, tuple | list) and [isinstance(one, Real) for one in given[:3]] in _PAIRS:
        given, rate = given[::-1] if isinstance(given[0], Real) else given
    rate = checked_rate(rate)
    try:
        values = as_array(given)
    except ValueError as error:
        raise DataError(
            "the samples are no array of numbers, and no pair of one and a rate"
        ) from error
    if values.dtype.kind not in "fiu" or not values.ndim or hasattr(given, "getbands"):
        raise DataError(f"a recording is a file or an array of numbers, not {type(given).__name__}")
    return values, rate


def checked_rate(rate: object) -> float:
    if isinstance(rate, Real) and 0 < float(rate) <= 1e6:
        return float(rate)
    raise DataError(f"a rate is a number of samples a second, not {rate!r:.40}")


def checked_finite(values: NDArray[Any]) -> NDArray[np.float32]:
    if (
        values.size
        and not -LARGEST_VALUE < float(values.min()) <= float(values.max()) < LARGEST_VALUE
    ):
        raise DataError(f"it holds NaN, infinity or a value past {LARGEST_VALUE:g}")
    return np.asarray(values, np.float32)


@contextmanager
def _opened(given: Any) -> Iterator[IO[bytes]]:
    """Any failure inside the block is reported with the file's name."""
    is_path = isinstance(given, str | os.PathLike)
    try:
        with opened_input(given) as file:
            if not (size := file.seek(0, os.SEEK_END)):
                raise DataError("it is empty")
            if size > MOST_BYTES:
                raise DataError(f"it is over the limit of {MOST_BYTES // 2**30} GiB")
            file.seek(0)
            yield file
    except (OSError, TypeError, DataError, *NPY_ERRORS) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read {given if is_path else 'the recording'}: {cause}") from error
