import json
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from fedfit_core.formats import wire
from fedfit_core.messages.protocol import ModelFacts
from fedfit_core.model.slicing import slice_weights
from fedfit_core.support.errors import FormatError
from tests.support.models import PLAIN, random_model, selections

MODEL = random_model(PLAIN["batch_norm"])
SMALL = wire.encode(wire.Payload({"g": [1, 0]}, {"w": np.float32([1, 2])}, {"w": "weight"}))


def payload_with(arrays=None, **manifest):
    entries = {"w": {"kind": "weight", "encoding": "float32"}}
    manifest = {"format": 1, "selection": {}, "tensors": entries, "facts": {}} | manifest
    arrays = arrays or {"w": np.float32([1])}
    return safetensors.numpy.save(arrays, metadata={"fedfit": json.dumps(manifest)})


def with_repeated_name():
    header = SMALL[8 : 8 + int.from_bytes(SMALL[:8], "little")].rstrip()
    header = header[:-1] + b',"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}'
    return len(header).to_bytes(8, "little") + header + SMALL[-8:]


@given(selections(MODEL.layout))
def test_a_payload_comes_back_as_it_went(selection):
    arrays = slice_weights(MODEL.layout, MODEL.weights, selection)
    sent = wire.Payload.of(MODEL.layout, selection, arrays)
    received, facts = wire.decode(wire.encode(sent, ModelFacts(version=7, trained=True)))
    assert facts.items() >= {"version": 7, "trained": True, "rung": 0, "backbones": []}.items()
    assert received.kinds["absorbed.mean"] == "statistic"
    np.testing.assert_equal(received.arrays, arrays)
    np.testing.assert_equal(slice_weights(MODEL.layout, MODEL.weights, received.selection), arrays)


def test_a_transposed_array_is_not_scrambled():
    array = np.arange(6, dtype=np.float32).reshape(2, 3).T
    received, _ = wire.decode(wire.encode(wire.Payload({}, {"w": array}, {"w": "weight"})))
    np.testing.assert_array_equal(received.arrays["w"], array)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not safetensors"),
        (b"<html>a proxy's error page</html>", "not safetensors"),
        (SMALL[:-1], "not valid safetensors"),
        (SMALL + b"\0", "not valid safetensors"),
        (safetensors.numpy.save({"w": np.float32([1])}), "no readable fedfit manifest"),
        (with_repeated_name(), "appears twice"),
        (payload_with(format=2), "format 2; this release reads 1"),
        (payload_with(selection={"g": [0.5]}), "selection.g"),
        (payload_with(selection={"g": True}), "selection.g"),
        (payload_with({"other": np.float32([1])}), "disagree on tensor 'other'"),
        (payload_with({"w": np.float64([1])}), "not encoded as float32"),
        (payload_with({"w": np.float32([np.nan])}), "non-finite"),
        (payload_with({"w": np.float32([-np.inf])}), "non-finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_payload_is_refused_with_the_cause(data, message):
    with pytest.raises(FormatError, match=message):
        wire.decode(data)


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, len(SMALL) - 1), st.integers(0, 255)), max_size=3))
def test_damaged_bytes_give_a_format_error_or_a_sound_payload(damage):
    data = bytearray(SMALL)
    for position, value in damage:
        data[position] = value
    with suppress(FormatError):
        payload, _ = wire.decode(bytes(data))
        assert payload.arrays.keys() == payload.kinds.keys()
        assert all(np.isfinite(array).all() for array in payload.arrays.values())
