"""Sound as people really save it gives the same clip as a clean file."""

import io
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from fedfit_core.options import InputChoice
from fedfit_core.support.errors import DataError
from fedfit_export.inputs import ImageModality, modality_of
from fedfit_export.inputs.signals.front_ends import open_front_end
from tests.support.signals import word

SOUND = InputChoice(input="sound").input_format()
CLEAN = word("rising")


def decode(given):
    return modality_of(SOUND).decode(given)


def likeness(one, other):
    features = open_front_end(SOUND)(np.stack([decode(one), decode(other)]))
    return np.corrcoef(features.reshape(2, -1))[0, 1]


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.wav", 8000, "PCM_16", 1),
        ("a.WAV", 44_100, "PCM_24", 2),
        ("a.wav", 96_000, "FLOAT", 6),
        ("a.wav", 22_050, "PCM_U8", 1),
        ("a.flac", 48_000, "PCM_16", 2),
        ("a.ogg", 32_000, "VORBIS", 1),
        ("a.mp3", 44_100, "MPEG_LAYER_III", 2),
    ],
)
def test_any_format_rate_depth_and_width(name, rate, subtype, channels):
    samples = np.tile(2.5 * word("rising", rate=rate)[:, None], channels)
    soundfile.write(name, samples, rate, subtype)
    assert likeness(name, CLEAN) > 0.97 > 0.6 > likeness(name, word("falling"))
    assert np.array_equal(decode(Path(name).read_bytes()), decode(name))


def test_arrays_as_libraries_return_them():
    fast = word("rising", rate=48_000)
    whole = (fast * 2**15).astype(np.int16)
    for given in (
        (fast, 48_000),
        (48_000, whole),
        (np.stack([fast, fast]), 48_000),
        CLEAN.tolist(),
    ):
        assert likeness(given, CLEAN) > 0.999
        assert decode(given).max() == pytest.approx(CLEAN.max(), rel=0.01)


def test_bytes_and_open_files_are_files():
    (written := io.BytesIO()).write(content := _wav(CLEAN))
    for given in (bytearray(content), memoryview(content), written):
        assert np.array_equal(decode(given), decode(content))


def test_a_microphone_of_opposite_polarity_does_not_cancel_the_other():
    assert likeness(np.column_stack([CLEAN, -CLEAN]), CLEAN) > 0.9999


def test_sound_in_a_federation_of_pictures_is_named():
    with pytest.raises(DataError, match="--input sound"):
        ImageModality((8, 8, 3)).decode(_wav(CLEAN))


def test_loudness_and_a_microphones_offset_change_nothing():
    assert likeness(CLEAN / 1000, CLEAN) > 0.9999
    assert likeness(CLEAN + 0.3, CLEAN) > 0.99


@pytest.mark.parametrize("start", [0, 20_000, 152_000])
def test_a_word_is_found_in_a_longer_clip(start):
    samples = np.random.default_rng(0).normal(0, 1e-3, 160_000)
    samples[start : start + len(CLEAN)] += CLEAN
    power = np.square(decode(samples).ravel())
    assert power.sum() == pytest.approx(np.square(CLEAN).sum(), rel=0.01)
    assert abs(power @ np.arange(16_000) / power.sum() - 8000) < 1000


def test_clips_that_lose_much_are_warned_of():
    (modality := modality_of(SOUND)).decode(word("steady", seconds=5))
    assert "--seconds" in modality.warnings_for(1)[0]
    (modality := modality_of(SOUND)).decode(np.pad(CLEAN, 30_000))
    assert not modality.warnings_for(1)


def test_a_long_recording_gives_many_clips_and_is_never_held_whole():
    with soundfile.SoundFile("long.wav", "w", 16_000, 1) as file:
        for _ in range(600):
            file.write(word("steady", seconds=1))
    tracemalloc.start()
    count, clip = sum(1 for _ in modality_of(SOUND).examples("long.wav")), decode("long.wav")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (count, clip.shape) == (600, SOUND.shape) and peak < 600 * 64_000 / 10


def _wav(samples, rate=16_000):
    soundfile.write(file := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
    return file.getvalue()


def _png():
    Image.new("L", (4, 4)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (_wav(np.zeros(0)), "empty"),
        (_wav(np.zeros(8000)), "silent"),
        (_wav(np.full(48_000, 0.25)), "silent"),
        (_wav(np.append(CLEAN, np.nan)), "NaN"),
        (_wav(CLEAN, 50), "rate is 50 Hz"),
        (_wav(CLEAN, 1), "rate is 1 Hz"),
        (_wav(np.tile(CLEAN, 3), 1), "6 hours"),
        (_wav(np.full(4000, 0.25), 8000), "silent"),
        (_wav(CLEAN[4000:4003]), "3 samples"),
        (_png(), "an image"),
        (b"time,x\n0,1\n", "not sound"),
        (_wav(CLEAN)[:30], "not sound"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(content, cause):
    Path("bad.wav").write_bytes(content)
    with pytest.raises(DataError, match=f"bad.wav: .*{cause}"):
        decode("bad.wav")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (np.zeros(16_000, np.float32), "silent"),
        (np.full(16_000, np.nan, np.float32), "NaN"),
        (np.ones((64, 64, 3)), "samples x channels"),
        (Image.new("L", (4, 4)), "not Image"),
        ((CLEAN, 0), "a rate is"),
        (np.tile(CLEAN, (3, 1)), "samples x channels"),
        (np.zeros((1, 16_000, 1)), "silent"),
        (None, "not NoneType"),
    ],
)
def test_a_bad_array_is_refused(given, cause):
    with pytest.raises(DataError, match=cause):
        decode(given)
