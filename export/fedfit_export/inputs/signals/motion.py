"""Motion as a model's input: from a log or an array to windows, which overlap by half."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedfit_core.methods import TrainingSettings
from fedfit_core.model.signals import axes_of
from fedfit_core.support.errors import DataError
from fedfit_export.inputs.modality import Feed, Modality
from fedfit_export.inputs.samples import Samples
from fedfit_export.inputs.signals.logs import Columns, Log, as_text
from fedfit_export.inputs.signals.recordings import (
    RecordingModality,
    Series,
    Windows,
    checked_finite,
)

GAP = 5
"""A step in time of over so many usual ones is a gap."""

_LOGS = (".csv", ".tsv", ".txt")
_NOTE = re.compile(r"readme|licen[cs]e|notes?\.|metadata\.", re.IGNORECASE)
_BLOCK = 4096
_TIME_UNITS = (1, 1e-3, 1e-6, 1e-9, 86_400)  # A spreadsheet counts in days.
_MOST_UPSAMPLING, _MOST_DOWNSAMPLING = 10, 1000
_SPEED = _VIGOUR = 0.1
_TURN_DEGREES = 12

Piece = Series | None
"""None stands for a gap."""


class MotionModality(RecordingModality):
    @staticmethod
    def may_be_sample(file_name: str) -> bool:
        """Here a CSV file is a recording, unless it is named like a note."""
        if file_name.lower().endswith(_LOGS):
            return not _NOTE.match(file_name)
        return Modality.may_be_sample(file_name)

    def open_feed(self, rate: float | None) -> Feed:
        rate = rate or self.signal.rate
        resampler = MotionResampler(rate, self.signal.rate)

        def resample(values: NDArray[Any], times: Any) -> Iterator[Piece]:
            values = channels_last(values, self.shape[2])
            if times is not None:
                times = np.atleast_1d(times)
                is_numeric = times.dtype.kind in "fiu" and np.isfinite(times).all()
                if times.shape != (len(values),) or not is_numeric:
                    raise DataError(f"give one time in seconds for each of the {len(values)} rows")
            return resampler.push(values, times)

        return Feed(rate, self.signal.rate, resample, answers_a_window=4, can_be_quiet=False)

    @staticmethod
    def augmented(batch: Samples, settings: TrainingSettings, rng: np.random.Generator) -> Samples:
        """Another pace, another vigour, and the sensor worn at another angle."""
        count, _, length, channels = batch.shape
        speed, vigour, turn = settings.distortion * rng.standard_normal((3, count, 3))
        last, middle = length - 1, (length - 1) / 2
        places = middle + (np.arange(length) - middle) * np.exp(_SPEED * speed[:, :1])
        places += rng.uniform(-1, 1, (count, 1)) * settings.shift * length
        places = (last - np.abs(last - np.abs(places))).clip(0, last)  # Mirrored at both ends.
        before = places.astype(np.int64).clip(max=last - 1)
        rows, share = np.arange(count)[:, None], (places - before)[..., None]
        values = batch[rows, 0, before] * (1 - share) + batch[rows, 0, before + 1] * share
        level = values.mean(axis=1, keepdims=True)
        values = level + (values - level) * np.exp(_VIGOUR * vigour[:, :1, None])
        if axes_of(channels) == 3:
            # Cayley's transform makes a rotation of any skew matrix.
            skew = np.cross(np.radians(_TURN_DEGREES) / 2 * turn[:, None], np.eye(3))
            values = values.reshape(count, -1, 3) @ np.linalg.solve(
                np.eye(3) - skew, np.eye(3) + skew
            )
        return np.asarray(values, np.float32).reshape(batch.shape)

    def _from_file(self, file: IO[bytes], is_for_a_prediction: bool) -> Iterator[Samples]:
        with as_text(file) as text:
            log = Log(text, self.shape[2], self.signal.columns)
            # All or nothing: a fault may lie in the last row. An hour's windows take a few MB.
            windows = list(self._windows(self._resampled(log)))
        if (order := log.columns.new_order) and not self.signal.columns:
            remark = f"columns are taken in the order {', '.join(order)}; give arrays in it too"
            self.remarks[remark] = None
        self.remarks |= log.remarks
        return iter(windows)

    def _from_array(
        self, values: NDArray[Any], rate: float, is_for_a_prediction: bool
    ) -> Iterator[Samples]:
        values = channels_last(values, self.shape[2])
        resampler = MotionResampler(rate, self.signal.rate)
        blocks = (values[at : at + _BLOCK] for at in range(0, len(values), _BLOCK))
        return self._windows(piece for block in blocks for piece in resampler.push(block))

    def _resampled(self, log: Log) -> Iterator[Piece]:
        clock, resampler = None, None
        for block in log.blocks():
            if block is None or block.times is None:
                yield block and checked_finite(block.values)
                continue
            clock = clock or _Clock(block.times, log.columns, self.signal.rate)
            resampler = resampler or MotionResampler(clock.rate, self.signal.rate)
            yield from resampler.push(block.values, clock.seconds(block.times))

    def _windows(self, pieces: Iterable[Piece]) -> Iterator[Samples]:
        length = self.shape[1]
        windows, stretches, is_flat = Windows(length, length // 2), [0], True
        for piece in pieces:
            if piece is None:
                windows.start_again()
                stretches += [0] if stretches[-1] else []
                continue
            stretches[-1] += len(piece)
            for window in windows.push(piece):
                is_flat = is_flat and not window.any()
                if window.any():
                    yield window
        seconds = length / self.signal.rate
        if (longest := max(stretches)) < length:
            between = " between gaps" if sum(stretches) > longest else ""
            raise DataError(
                f"it is too short: it has {longest / self.signal.rate:.3g} s{between}, "
                f"and a window takes {seconds:g} s"
            )
        if is_flat:
            raise DataError("it is silent: all of its values are zero")
        if any(0 < one < length for one in stretches):
            self.remarks[f"stretches of under {seconds:g} s between gaps are left out"] = None


class _Clock:
    """Turns a time column into seconds. Rows that share a coarse time are spread evenly."""

    def __init__(self, times: NDArray[Any], columns: Columns, wanted_rate: float) -> None:
        steps, self._last, self._seconds = np.diff(times), times[0], 0.0
        self._tick, step = 0.0, float(np.median(steps)) if len(steps) else 1
        if step <= 0:
            if len(ticks := np.flatnonzero(steps > 0)) < 2:
                raise DataError(f"its time, in {columns.name(columns.time or 0)}, does not rise")
            self._tick = float(np.median(steps[ticks]))
            step = self._tick * (len(ticks) - 1) / float(ticks[-1] - ticks[0])
        nearest = min(_TIME_UNITS, key=lambda one: abs(math.log(step * one * wanted_rate)))
        counts_rows = step == 1 and (columns.may_count_rows or not len(steps))
        self._unit = 1 / wanted_rate if counts_rows else columns.time_unit or nearest
        self._step, self.rate = step, 1 / (step * self._unit)

    def seconds(self, times: NDArray[Any]) -> NDArray[Any]:
        steps, self._last = np.diff(times, prepend=self._last), times[-1]
        if self._tick:
            steps[(steps >= 0) & (steps < 1.5 * self._tick)] = self._step
        seconds = self._seconds + np.cumsum(steps * self._unit)
        self._seconds = seconds[-1]
        return seconds


class MotionResampler:
    """Interpolates to the wanted rate. A faster sensor is averaged, so that it does not alias."""

    def __init__(self, rate: float, wanted_rate: float) -> None:
        if not 1 / _MOST_UPSAMPLING <= rate / wanted_rate <= _MOST_DOWNSAMPLING:
            raise DataError(
                f"its rate is {rate:.3g} Hz, too far from the model's {wanted_rate:g} Hz"
            )
        self._rate, self._factor = rate, max(1, round(rate / wanted_rate))
        self._step = 1 / (wanted_rate * self._factor)
        self._longest_step = GAP / min(rate, wanted_rate)
        self._rows_seen = 0
        self._last: tuple[NDArray[Any], NDArray[Any]] | None = None
        self._start, self._made, self._spare = 0.0, 0, np.empty(0)

    def push(self, values: NDArray[Any], times: NDArray[Any] | None = None) -> Iterator[Piece]:
        """`times` are in seconds. Without them, the rows are at the given rate."""
        values = checked_finite(values)
        if times is None:
            times = (self._rows_seen + np.arange(len(values))) / self._rate
        self._rows_seen += len(values)
        if not len(values):
            return
        if is_continued := self._last is not None:
            times, values = (
                np.concatenate(pair) for pair in zip(self._last, (times, values), strict=True)
            )
        self._last = times[-1:], values[-1:]
        # A small step back is a logger's jitter, and a large one is a clock that was set.
        breaks = np.flatnonzero(np.abs(np.diff(times)) > self._longest_step) + 1
        for own_times, own in zip(np.split(times, breaks), np.split(values, breaks), strict=True):
            if not is_continued:
                self._start, self._made, self._spare = own_times[0], 0, own[:0]
                yield None
            yield self._interpolated(np.maximum.accumulate(own_times), own)
            is_continued = False

    def _interpolated(self, times: NDArray[Any], values: Series) -> Series:
        # Rounded times may fall a little short of the last sample's place.
        count = max(self._made, math.floor((times[-1] - self._start) / self._step + 0.05) + 1)
        grid, self._made = self._start + self._step * np.arange(self._made, count), count
        fine = np.stack([np.interp(grid, times, channel) for channel in values.T], axis=1)
        fine = np.concatenate([self._spare, fine])
        whole, self._spare = np.split(fine, [len(fine) - len(fine) % self._factor])
        return np.asarray(whole.reshape(-1, self._factor, fine.shape[1]).mean(axis=1), np.float32)


def channels_last(values: NDArray[Any], channels: int) -> NDArray[Any]:
    if values.ndim == 1 and (channels == 1 or len(values) == channels):
        return values.reshape(-1, channels)
    if values.ndim != 2 or channels not in values.shape:
        raise DataError(
            f"the model takes time x {channels} channels, and this array is {values.shape}"
        )
    return values if values.shape[1] == channels else values.T
