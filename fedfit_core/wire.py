"""The payload format: safetensors bytes with a versioned JSON manifest in their metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import JsonValue, StrictInt

from fedfit_core.errors import FormatError
from fedfit_core.layout import Layout
from fedfit_core.model import Arrays
from fedfit_core.records import OpenRecord, validating
from fedfit_core.shapes import Shape
from fedfit_core.slicing import Selection, widths_of

FORMAT = 1
MEDIA_TYPE = "application/octet-stream"
MAX_HEADER_BYTES = 2 * 2**20
FLOAT32 = "float32"

_MANIFEST_KEY = "fedfit"


@dataclass(frozen=True)
class Payload:
    """Named tensors for a selection of channels: a model's weights, or an update's changes.

    Each tensor has a kind, which tells a stage such as momentum whether it applies.
    """

    selection: Selection = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, layout: Layout, selection: Selection, arrays: Arrays) -> "Payload":
        return cls(selection, arrays, {name: layout.tensors[name].kind for name in arrays})


class TensorForm(NamedTuple):
    kind: str
    shape: Shape


class _Entry(OpenRecord):
    kind: str
    encoding: str


class _Manifest(OpenRecord):
    format: int = FORMAT
    selection: dict[str, StrictInt | list[StrictInt]]
    tensors: dict[str, _Entry]
    facts: dict[str, JsonValue]


def encode(payload: Payload, facts: OpenRecord | None = None) -> bytes:
    """`facts` travel with the tensors: a model's version, or an update's report."""
    manifest = _Manifest(
        selection={group: _compact(kept) for group, kept in payload.selection.items()},
        tensors={
            name: _Entry(kind=payload.kinds[name], encoding=FLOAT32) for name in payload.arrays
        },
        facts=facts.model_dump(mode="json") if facts else {},
    )
    # safetensors writes an array's memory as it lies, which scrambles a transposed one.
    arrays = {name: np.ascontiguousarray(array, "<f4") for name, array in payload.arrays.items()}
    return safetensors.numpy.save(arrays, metadata={_MANIFEST_KEY: manifest.model_dump_json()})


def decode(data: bytes) -> tuple[Payload, dict[str, JsonValue]]:
    """Return the payload and its facts. Raises `FormatError` for anything malformed."""
    manifest = _read_manifest(data)
    try:
        stored = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise FormatError(f"the payload is not valid safetensors: {error}") from error
    if odd := stored.keys() ^ manifest.tensors.keys():
        raise FormatError(f"the manifest and the data disagree on tensor {min(odd)[:100]!r}")
    arrays: Arrays = {}
    for name, entry in manifest.tensors.items():
        if entry.encoding != FLOAT32 or stored[name]["dtype"] != "F32":
            raise FormatError(f"tensor {name[:100]!r} is not encoded as {FLOAT32}")
        try:
            arrays[name] = np.frombuffer(stored[name]["data"], "<f4").reshape(stored[name]["shape"])
        except ValueError as error:
            raise FormatError(f"tensor {name[:100]!r} has an impossible shape") from error
        if not np.isfinite(arrays[name]).all():
            raise FormatError(f"tensor {name[:100]!r} holds non-finite values (NaN or infinity)")
    kinds = {name: entry.kind for name, entry in manifest.tensors.items()}
    return Payload(manifest.selection, arrays, kinds), manifest.facts


def weight_forms(layout: Layout, selection: Selection) -> dict[str, TensorForm]:
    widths = widths_of(selection)
    return {
        name: TensorForm(spec.kind, spec.shape(widths)) for name, spec in layout.tensors.items()
    }


def check_tensors(payload: Payload, expected: Mapping[str, TensorForm]) -> None:
    """Raise `FormatError` unless the payload holds exactly the expected tensors."""
    if unknown := payload.arrays.keys() - expected.keys():
        raise FormatError(f"unexpected tensor {min(unknown)[:100]!r}")
    for name, form in expected.items():
        if name not in payload.arrays:
            raise FormatError(f"tensor {name!r} is missing")
        if (shape := payload.arrays[name].shape) != form.shape:
            raise FormatError(
                f"tensor {name!r} has shape {shape}; the selection gives {form.shape}"
            )
        if payload.kinds[name] != form.kind:
            raise FormatError(f"tensor {name!r} must be of kind {form.kind!r}")


def _compact(kept: Any) -> int | list[int]:
    if isinstance(kept, int):
        return kept
    indices = [int(index) for index in kept]
    return len(indices) if indices == list(range(len(indices))) else indices


def _read_manifest(data: bytes) -> _Manifest:
    length = int.from_bytes(data[:8], "little")
    if len(data) < 8 or length > min(MAX_HEADER_BYTES, len(data) - 8):
        raise FormatError("the payload is not safetensors, or its header is cut short or too large")
    try:
        header = json.loads(data[8 : 8 + length], object_pairs_hook=_without_repeats)
        manifest = json.loads(header["__metadata__"][_MANIFEST_KEY])
        version = manifest["format"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(f"the payload has no readable fedfit manifest ({error})") from error
    if version != FORMAT:
        raise FormatError(f"the payload has format {version!r:.20}; this release reads {FORMAT}")
    with validating("the payload's manifest", FormatError):
        return _Manifest.model_validate(manifest)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # safetensors lets the last of two equal names win.
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a name appears twice")
    return mapping
