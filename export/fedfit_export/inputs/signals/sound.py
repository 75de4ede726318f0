"""Sound as a model's input: from a file or an array to clips of the model's length and rate."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, repeat, takewhile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedfit_core.methods import TrainingSettings
from fedfit_core.model.blueprint import ImageFormat
from fedfit_core.support.errors import DataError, InputError, MissingExtraError
from fedfit_export.inputs.modality import LITTLE_KEPT, Feed, OwnModule
from fedfit_export.inputs.samples import Samples
from fedfit_export.inputs.signals.recordings import (
    RecordingModality,
    Series,
    Windows,
    changed_format,
    checked_finite,
)

MOST_HOURS = 6
LONGEST_CLIP_SECONDS = 30
"""To learn from, a longer file is cut into many clips."""

_BLOCK = 2**16
_LEAST_RATE, _LEAST_SECONDS = 1000, 0.01
_MOST_CHANNELS = 32
_SILENCE = 1e-7
_PLACES_A_CLIP = 16
_SPEED, _TEMPO = 0.2, 0.25
_PIECES, _TEMPOS = 50, 10
_NOISE_DECIBELS = (-70, -20)


class SoundModality(RecordingModality):
    def warnings_for(self, total: int) -> list[str]:
        if 2 * self.much_cropped <= total:
            return []
        return [
            f"most clips ({self.much_cropped:,} of {total:,}) have much sound outside their "
            f"loudest {self.shape[1] / self.signal.rate:g} s, which is all that is used. "
            "To keep it, create the federation with more --seconds"
        ]

    def open_feed(self, rate: float | None) -> Feed:
        rate = rate or self.signal.rate
        resampler = SoundResampler(rate, self.signal.rate)

        def resample(values: NDArray[Any], times: Any) -> list[Series]:
            if times is not None:
                raise DataError("sound comes at a steady rate, and takes no times")
            return [resampler.push(time_first(values))]

        return Feed(rate, self.signal.rate, resample, answers_a_window=10, can_be_quiet=True)

    def format_for_module(self, image: ImageFormat, module: OwnModule) -> ImageFormat:
        if (module.axes, module.channels) == (1, 1):
            return super().format_for_module(image, module)
        if module.scaling:
            raise InputError("mean and std have no meaning for a model that reads a spectrogram")
        as_channels = {"front_end": "bands", "bands": module.channels}
        return changed_format(image, as_channels) if module.axes == 1 else image

    @staticmethod
    def augmented(batch: Samples, settings: TrainingSettings, rng: np.random.Generator) -> Samples:
        """Another pitch and tempo, another place in the clip, another microphone, and hiss."""
        length, distortion = batch.shape[2], settings.distortion
        result = np.empty((len(batch), length), np.float32)
        for clip, changed in zip(batch.reshape(len(batch), -1), result, strict=True):
            speed = np.exp(rng.uniform(-1, 1) * _SPEED * distortion)
            if distortion:
                clip = _soxr().resample(_at_uneven_tempo(clip, distortion, rng), speed, 1, "LQ")
            start = _middle_of(clip) - length * (0.5 + rng.uniform(-1, 1) * settings.shift)
            changed[:] = np.resize(np.roll(clip, -round(start)), length)
            if distortion:
                changed[1:] -= rng.uniform(-1, 1) * min(0.95, 0.9 * distortion) * changed[:-1]
                level = np.ptp(changed) * distortion * 10 ** (rng.uniform(*_NOISE_DECIBELS) / 20)
                changed += np.float32(level) * (rng.random(length, np.float32) - np.float32(0.5))
        return result.reshape(batch.shape)

    def _from_file(self, file: IO[bytes], is_for_a_prediction: bool) -> Iterator[Samples]:
        import soundfile

        try:
            with soundfile.SoundFile(file) as sound:
                # An MP3's header only estimates its length, so it is read until nothing is left.
                blocks = takewhile(len, (sound.read(_BLOCK, "float32", True) for _ in repeat(0)))
                yield from self._clips(blocks, sound.frames, sound.samplerate, is_for_a_prediction)
        except soundfile.LibsndfileError as error:
            raise DataError(
                f"it is damaged, or not sound in WAV, FLAC, OGG or MP3: {error.error_string}"
            ) from error

    def _from_array(
        self, values: NDArray[Any], rate: float, is_for_a_prediction: bool
    ) -> Iterator[Samples]:
        values = time_first(values)
        blocks = (values[at : at + _BLOCK] for at in range(0, len(values), _BLOCK))
        return self._clips(blocks, len(values), rate, is_for_a_prediction)

    def _clips(
        self, blocks: Iterable[Any], count: int, rate: float, is_for_a_prediction: bool
    ) -> Iterator[Samples]:
        if count / rate > MOST_HOURS * 3600:
            raise DataError(f"it is longer than the limit of {MOST_HOURS} hours")
        length, resampler = self.shape[1], SoundResampler(rate, self.signal.rate)
        if count / rate < _LEAST_SECONDS:
            raise DataError(f"it is empty, or nearly: it has {count} samples")
        mono = chain(map(resampler.push, blocks), map(resampler.push, [None]))
        clip_seconds = length / self.signal.rate
        if count / rate > max(LONGEST_CLIP_SECONDS, 4 * clip_seconds) and not is_for_a_prediction:
            clips: Iterable[Samples] = chain.from_iterable(map(Windows(length, length).push, mono))
        elif round(count / rate * self.signal.rate) > length:
            clips = [self._loudest(mono)]
        else:
            clips = [_centred(np.concatenate(list(mono))[:length], length)]
        is_silent = True
        for clip in clips:
            if resampler.has_sound and np.ptp(clip) > _SILENCE:
                is_silent = False
                yield clip
        if is_silent:
            raise DataError("it is silent")

    def _loudest(self, blocks: Iterable[Series]) -> Samples:
        """The clip with the most sound near its middle."""
        length = self.shape[1]
        windows, weights = Windows(length, length // _PLACES_A_CLIP), _bell(length)
        best, most, total = np.zeros(self.shape, np.float32), 0.0, 0.0
        for block in _with_margins(blocks, length // 2):
            for window in windows.push(block):
                power = np.square(window.ravel() - window.mean())
                total += float(power.sum()) / _PLACES_A_CLIP
                if (score := float(power @ weights)) > most:
                    best, most = window, score
        self.much_cropped += length * float(best.var()) < LITTLE_KEPT * total
        return best


class SoundResampler:
    """Takes blocks of any depth and number of channels, and gives one channel of floats."""

    def __init__(self, rate: float, wanted_rate: float) -> None:
        if rate < _LEAST_RATE:
            raise DataError(f"its rate is {rate:g} Hz, and sound has at least {_LEAST_RATE}")
        self.has_sound = False
        self._stream = None if rate == wanted_rate else _soxr().ResampleStream(rate, wanted_rate, 1)

    def push(self, block: NDArray[Any] | None) -> Series:
        """None ends the sound."""
        mono = np.empty(0, np.float32) if block is None else _mixed(_as_floats(block))
        self.has_sound |= bool(len(mono) and np.ptp(mono) > _SILENCE)
        if self._stream:
            mono = self._stream.resample_chunk(mono, last=block is None)
        return np.asarray(mono[:, None])


def _soxr() -> Any:
    try:
        import soxr
    except ModuleNotFoundError as error:
        advice = "which needs a compiler on Windows on ARM: pip install soxr"
        raise MissingExtraError(f"changing a sound's rate takes soxr, {advice}") from error
    return soxr


def time_first(values: NDArray[Any]) -> NDArray[Any]:
    """soundfile puts the channels last, and librosa and torchaudio put them first."""
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim == 2 and len(values) <= 2 < values.shape[1]:
        return values.T
    if values.ndim != 2 or not 0 < values.shape[1] <= _MOST_CHANNELS:
        raise DataError(f"sound is samples, or samples x channels, not an array of {values.shape}")
    return values


def _mixed(channels: Series) -> Series:
    """A microphone that is wired the wrong way round would cancel the other."""
    if channels.shape[1] > 1 and len(channels):
        loudest = channels[:, channels.var(axis=0).argmax()]
        channels = np.where(loudest @ channels < 0, -channels, channels)
    return np.asarray(channels.mean(axis=1))


def _as_floats(block: NDArray[Any]) -> Series:
    if block.dtype.kind == "f":
        return checked_finite(block)
    # Python's own whole numbers arrive as int64, and are taken as 16-bit sound.
    half = 2.0 ** (8 * block.dtype.itemsize - 1 if block.dtype.itemsize < 8 else 15)
    return checked_finite(block / half - (block.dtype.kind == "u"))


def _centred(samples: Series, length: int) -> Samples:
    missing = length - len(samples)
    # With the mean, as a step from a microphone's offset to zero would be a click.
    return np.pad(samples, ((missing // 2, missing - missing // 2), (0, 0)), "mean")[None]


def _with_margins(blocks: Iterable[Series], margin: int) -> Iterator[Series]:
    level = None
    for block in filter(len, blocks):
        if level is None:
            yield (level := np.full((margin, 1), block.mean(), np.float32))
        yield block
    if level is not None:
        yield level


def _at_uneven_tempo(clip: Samples, distortion: float, rng: np.random.Generator) -> Samples:
    """Short pieces are skipped or repeated, which leaves the pitch as it is."""
    size = len(clip) // _PIECES
    pieces = clip[: size * _PIECES].reshape(_PIECES, size)
    tempos = rng.normal(0, _TEMPO * distortion, _TEMPOS + 1)
    places = np.cumsum(np.exp(tempos[0] + tempos[1:]).repeat(_PIECES // _TEMPOS))
    places += _middle_of(clip) // size - places[_PIECES // 2]
    return np.ravel(pieces[np.rint(places).astype(np.int64) % _PIECES])


def _middle_of(clip: Samples) -> float:
    """Where its power is centred."""
    power = np.square(clip - clip.mean())
    return float(power @ np.arange(len(clip), dtype=np.float32) / max(power.sum(), 1e-30))


@lru_cache(maxsize=1)
def _bell(length: int) -> NDArray[np.float32]:
    return np.hanning(length).astype(np.float32)
