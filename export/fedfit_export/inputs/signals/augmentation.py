"""Random changes to a training batch that keep its labels true, for sound and motion."""

import numpy as np

from fedfit_core.methods import TrainingSettings
from fedfit_core.model.signals import axes_of
from fedfit_export.inputs.samples import Samples

_SOUND_SPEED, _SOUND_TEMPO = 0.2, 0.25
_PIECES, _TEMPOS = 50, 10
_NOISE_DECIBELS = (-70, -20)
_MOTION_SPEED = _MOTION_VIGOUR = 0.1
_TURN_DEGREES = 12


def augmented_sound(
    batch: Samples, settings: TrainingSettings, rng: np.random.Generator
) -> Samples:
    """Another pitch and tempo, another place in the clip, another microphone, and hiss."""
    import soxr

    length, distortion = batch.shape[2], settings.distortion
    result = np.empty((len(batch), length), np.float32)
    for clip, changed in zip(batch.reshape(len(batch), -1), result, strict=True):
        speed = np.exp(rng.uniform(-1, 1) * _SOUND_SPEED * distortion)
        if distortion:
            clip = soxr.resample(_at_uneven_tempo(clip, distortion, rng), speed, 1, "LQ")
        start = _middle_of(clip) - length * (0.5 + rng.uniform(-1, 1) * settings.shift)
        changed[:] = np.resize(np.roll(clip, -round(start)), length)
        if distortion:
            changed[1:] -= rng.uniform(-1, 1) * min(0.95, 0.9 * distortion) * changed[:-1]
            level = np.ptp(changed) * distortion * 10 ** (rng.uniform(*_NOISE_DECIBELS) / 20)
            changed += np.float32(level) * (rng.random(length, np.float32) - np.float32(0.5))
    return result.reshape(batch.shape)


def _at_uneven_tempo(clip: Samples, distortion: float, rng: np.random.Generator) -> Samples:
    """Short pieces are skipped or repeated, which leaves the pitch as it is."""
    size = len(clip) // _PIECES
    pieces = clip[: size * _PIECES].reshape(_PIECES, size)
    tempos = rng.normal(0, _SOUND_TEMPO * distortion, _TEMPOS + 1)
    places = np.cumsum(np.exp(tempos[0] + tempos[1:]).repeat(_PIECES // _TEMPOS))
    places += _middle_of(clip) // size - places[_PIECES // 2]
    return np.ravel(pieces[np.rint(places).astype(np.int64) % _PIECES])


def _middle_of(clip: Samples) -> float:
    """Where its power is centred."""
    power = np.square(clip - clip.mean())
    return float(power @ np.arange(len(clip), dtype=np.float32) / max(power.sum(), 1e-30))


def augmented_motion(
    batch: Samples, settings: TrainingSettings, rng: np.random.Generator
) -> Samples:
    """Another pace, another vigour, and the sensor worn at another angle."""
    count, _, length, channels = batch.shape
    speed, vigour, turn = settings.distortion * rng.standard_normal((3, count, 3))
    last, middle = length - 1, (length - 1) / 2
    places = middle + (np.arange(length) - middle) * np.exp(_MOTION_SPEED * speed[:, :1])
    places += rng.uniform(-1, 1, (count, 1)) * settings.shift * length
    places = (last - np.abs(last - np.abs(places))).clip(0, last)  # Mirrored at both ends.
    before = places.astype(np.int64).clip(max=last - 1)
    rows, share = np.arange(count)[:, None], (places - before)[..., None]
    values = batch[rows, 0, before] * (1 - share) + batch[rows, 0, before + 1] * share
    level = values.mean(axis=1, keepdims=True)
    values = level + (values - level) * np.exp(_MOTION_VIGOUR * vigour[:, :1, None])
    if axes_of(channels) == 3:
        # Cayley's transform makes a rotation of any skew matrix.
        skew = np.cross(np.radians(_TURN_DEGREES) / 2 * turn[:, None], np.eye(3))
        values = values.reshape(count, -1, 3) @ np.linalg.solve(np.eye(3) - skew, np.eye(3) + skew)
    return np.asarray(values, np.float32).reshape(batch.shape)
