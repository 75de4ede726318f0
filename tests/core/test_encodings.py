import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fedfit_core.formats import wire
from fedfit_core.formats.encodings import QUANTISED, Packed, quantise, unpack
from fedfit_core.support.errors import FormatError

BELL = np.random.default_rng(0).standard_normal((64, 32, 3, 3), np.float32)
STEPS = np.float32([0.5, 2]).tobytes()


def opened(data, shape=(2, 3)):
    packed = {"w": Packed(QUANTISED, shape, data)}
    wire.check_values(payload := wire.PackedPayload({}, packed, {"w": "weight"}).opened())
    return payload.arrays["w"]


def test_the_stored_form_is_a_step_a_row_and_deflated_multiples():
    codes = zlib.compress(np.int8([1, -2, 0, 127, 0, -3]).tobytes())
    assert opened(STEPS + codes).tolist() == [[0.5, -1, 0], [254, 0, -6]]


@pytest.mark.parametrize("bits", [2, 3, 4, 6])
def test_a_bell_curve_takes_the_bits_asked_for_and_loses_what_theory_says(bits):
    packed = quantise(BELL, bits)
    assert 8 * len(packed.data) / BELL.size == pytest.approx(bits, abs=0.3)
    step = np.sqrt(2 * np.pi * np.e) / 2**bits
    assert (unpack(packed)[0] - BELL).std() == pytest.approx(step / np.sqrt(12), rel=0.03)


@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=4),
        elements=st.floats(-1e9, 1e9, width=32, allow_subnormal=False),
    ),
    st.floats(1, 8),
)
def test_no_value_moves_by_more_than_half_of_its_rows_step(array, bits):
    packed = quantise(array.T, bits)
    steps = np.frombuffer(packed.data, "<f4", count=len(array.T))
    errors = np.abs(unpack(packed)[0] - array.T).reshape(len(steps), -1)
    assert (errors <= 0.5001 * steps[:, None]).all()


def test_only_weights_with_rows_are_rounded():
    tensors = {"filters": BELL, "gains": BELL.ravel(), "repair": BELL, "tiny": BELL[:2, :2]}
    kinds = dict.fromkeys(tensors, "weight") | {"repair": "repair"}
    received = wire.decode(wire.encode(wire.Payload({}, tensors, kinds), bits=4))[0].arrays
    assert [name for name in tensors if (received[name] != tensors[name]).any()] == ["filters"]


@pytest.mark.parametrize(
    "data",
    [
        STEPS[:5],
        STEPS + b"not a stream",
        STEPS + zlib.compress(bytes(5)),
        STEPS + zlib.compress(bytes(7)),
        STEPS + zlib.compress(bytes(10**7)),
        STEPS + zlib.compress(bytes(6))[:-1],
        STEPS + zlib.compress(bytes(6)) + b"more",
    ],
    ids=["steps", "junk", "few", "many", "huge", "cut", "trailing"],
)
def test_a_stream_must_fill_its_shape_exactly(data):
    with pytest.raises(FormatError, match="does not fill its shape"):
        opened(data)


@pytest.mark.parametrize("step", [np.nan, np.inf, 3e38])
def test_a_damaged_step_is_refused(step):
    with pytest.raises(FormatError, match="non-finite"):
        opened(np.float32([1, step]).tobytes() + zlib.compress(bytes([0, 9] * 3)))


def test_a_small_payload_that_would_unpack_to_too_much_is_refused_unopened():
    zeros = wire.Payload({}, {"w": np.zeros((10, 100_000), np.float32)}, {"w": "weight"})
    data = wire.encode(zeros, bits=4)
    assert len(data) < 2000
    with pytest.raises(FormatError, match="would unpack to more than 3,000,000 bytes"):
        wire.read(data, limit=3_000_000)
