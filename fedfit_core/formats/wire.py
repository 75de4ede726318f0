"""The payload format: safetensors bytes with a versioned JSON manifest in their metadata."""

import hashlib
import json
import math
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import IO, Annotated, Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import BaseModel, Field, JsonValue, StrictInt

from fedfit_core.formats.encodings import (
    EXACT,
    FLOAT32,
    MASKED,
    QUANTISED,
    Packed,
    is_rounded,
    pack_masked,
    quantise,
    unpack,
)
from fedfit_core.model.blueprint import Layout
from fedfit_core.model.slicing import Selection, widths_of
from fedfit_core.model.tensors import MAX_MAGNITUDE, WEIGHT, Arrays, Masks, Shape, Widths
from fedfit_core.support.errors import FormatError
from fedfit_core.support.records import OpenRecord, validating

FORMAT = 1
MEDIA_TYPE = "application/octet-stream"
MAX_HEADER_BYTES = 2 * 2**20
MAX_BYTES = 2**30
"""Above any model that a federation may have."""

DIGEST_PATTERN = r"^[0-9]{1,10}-[0-9a-f]{8}$"

_PIECE_BYTES = 256 * 2**10
_MANIFEST_KEY = "fedfit"
_STORED_AS = {FLOAT32: "F32", MASKED: "U8", QUANTISED: "U8"}


@dataclass(frozen=True)
class Payload:
    """Named tensors for a selection of channels: a model's weights, or an update's changes.

    Each tensor has a kind, which tells a stage such as momentum whether it applies.
    """

    selection: Selection = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
    masks: Masks = field(default_factory=dict)
    """For a tensor that is held only in part, where. It is zero elsewhere."""

    @classmethod
    def of(cls, layout: Layout, selection: Selection, arrays: Arrays) -> "Payload":
        return cls(selection, arrays, {name: layout.tensors[name].kind for name in arrays})

    def with_extras(self, arrays: Arrays, kind: str) -> "Payload":
        kinds = {**self.kinds, **dict.fromkeys(arrays, kind)}
        return replace(self, arrays=self.arrays | arrays, kinds=kinds)

    def split_off(self, kind: str) -> tuple["Payload", Arrays]:
        """Without the tensors of one kind, and those tensors."""
        extras = {name: array for name, array in self.arrays.items() if self.kinds[name] == kind}
        return self.only(self.arrays.keys() - extras.keys()), extras

    def only(self, names: Collection[str]) -> "Payload":
        arrays = {name: array for name, array in self.arrays.items() if name in names}
        return replace(self, arrays=arrays, kinds={name: self.kinds[name] for name in arrays})


@dataclass(frozen=True)
class PackedPayload:
    """A payload as it travels and is stored, with its tensors still packed."""

    selection: Selection
    tensors: Mapping[str, Packed]
    kinds: Mapping[str, str]

    def opened(self) -> Payload:
        payload = Payload(self.selection, {}, self.kinds)
        for name, packed in self.tensors.items():
            try:
                payload.arrays[name], mask = unpack(packed)
            except (ValueError, OverflowError) as error:
                raise FormatError(f"tensor {name[:100]!r} does not fill its shape") from error
            if mask is not None:
                payload.masks[name] = mask
        return payload


class TensorForm(NamedTuple):
    kind: str
    shape: Shape
    may_mask: bool = False


class _Entry(OpenRecord):
    kind: str
    encoding: str
    shape: tuple[Annotated[int, Field(ge=1)], ...] | None = Field(default=None, max_length=4)


class _Manifest(OpenRecord):
    format: int = FORMAT
    selection: dict[str, StrictInt | list[StrictInt]]
    tensors: dict[str, _Entry]
    facts: dict[str, JsonValue]


def encode(payload: Payload, facts: BaseModel | None = None, bits: float = EXACT) -> bytes:
    """`facts` travel with the tensors: a model's version, or an update's report.

    Weights are rounded to about `bits` each. Other kinds of tensor stay exact.
    """
    entries: dict[str, _Entry] = {}
    stored: dict[str, Any] = {}
    for name, array in payload.arrays.items():
        kind, mask = payload.kinds[name], payload.masks.get(name)
        if mask is None and not (kind == WEIGHT and is_rounded(array, bits)):
            entries[name] = _Entry(kind=kind, encoding=FLOAT32)
            # safetensors writes an array's memory as it lies, which scrambles a transposed one.
            stored[name] = np.ascontiguousarray(array, "<f4")
        else:
            packed = pack_masked(array, mask) if mask is not None else quantise(array, bits)
            entries[name] = _Entry(kind=kind, encoding=packed.encoding, shape=packed.shape)
            stored[name] = np.frombuffer(packed.data, np.uint8)
    manifest = _Manifest(
        selection={group: _compact(kept) for group, kept in payload.selection.items()},
        tensors=entries,
        facts=facts.model_dump(mode="json") if facts else {},
    )
    metadata = {_MANIFEST_KEY: manifest.model_dump_json(exclude_none=True)}
    return safetensors.numpy.save(stored, metadata=metadata)


def decode(data: bytes, limit: int = MAX_BYTES) -> tuple[Payload, dict[str, JsonValue]]:
    """Return the payload and its facts. Raises `FormatError` for anything malformed."""
    packed_payload, facts = read(data, limit)
    check_values(payload := packed_payload.opened())
    return payload, facts


def read(data: bytes, limit: int = MAX_BYTES) -> tuple[PackedPayload, dict[str, JsonValue]]:
    """`limit` is on the bytes that it will take when it is opened."""
    manifest = _read_manifest(data)
    try:
        stored = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise FormatError(f"the payload is not valid safetensors: {error}") from error
    if odd := stored.keys() ^ manifest.tensors.keys():
        raise FormatError(f"the manifest and the data disagree on tensor {min(odd)[:100]!r}")
    tensors = {}
    for name, entry in manifest.tensors.items():
        if stored[name]["dtype"] != _STORED_AS.get(entry.encoding):
            raise FormatError(f"tensor {name[:100]!r} is not encoded as {' or '.join(_STORED_AS)}")
        shape = entry.shape or tuple(stored[name]["shape"])
        tensors[name] = Packed(entry.encoding, shape, stored[name]["data"])
    if 4 * sum(math.prod(packed.shape) for packed in tensors.values()) > limit:
        raise FormatError(f"the payload would unpack to more than {limit:,} bytes")
    kinds = {name: entry.kind for name, entry in manifest.tensors.items()}
    return PackedPayload(manifest.selection, tensors, kinds), manifest.facts


def check_whole(data: bytes) -> None:
    """That it is a payload, and as long as it says. It copies no tensor."""
    _read_manifest(data)
    start = 8 + int.from_bytes(data[:8], "little")
    with suppress(KeyError, TypeError, IndexError):
        entries = json.loads(data[8:start])
        ends = [one["data_offsets"][1] for name, one in entries.items() if name != "__metadata__"]
        if start + max(ends, default=0) == len(data):
            return
    raise FormatError("the payload is not as long as its header says")


def facts_in(data: bytes) -> dict[str, JsonValue]:
    return _read_manifest(data).facts


def in_pieces(data: bytes | memoryview) -> Iterator[bytes]:
    """For sending. The HTTP libraries copy all that a socket does not take at once."""
    return (bytes(data[at : at + _PIECE_BYTES]) for at in range(0, len(data), _PIECE_BYTES))


def check_values(payload: Payload) -> None:
    for name, array in payload.arrays.items():
        # Either is NaN if any value is.
        lowest, highest = array.min(initial=0), array.max(initial=0)
        if not (np.isfinite(lowest) and np.isfinite(highest)):
            raise FormatError(f"tensor {name[:100]!r} holds non-finite values (NaN or infinity)")
        if max(-lowest, highest) > MAX_MAGNITUDE:
            raise FormatError(f"tensor {name[:100]!r} holds a value beyond {MAX_MAGNITUDE:g}")


def size_limit(layout: Layout, widths: Widths) -> int:
    """Room for every value of a model, and as many again for a method's own tensors."""
    values = sum(math.prod(spec.shape(widths)) for spec in layout.tensors.values())
    return 2 * 4 * values + MAX_HEADER_BYTES


def size_of(forms: Mapping[str, TensorForm]) -> int:
    """At most, in bytes, of a payload of these exact tensors."""
    return 4096 + sum(4 * math.prod(form.shape) + 256 for form in forms.values())


def check_variances(layout: Layout, weights: Arrays) -> None:
    for name, array in weights.items():
        if layout.tensors[name].role == "variance" and array.min() < 0:
            raise FormatError(f"tensor {name!r} holds a negative variance")


def weight_forms(layout: Layout, selection: Selection) -> dict[str, TensorForm]:
    widths = widths_of(selection)
    return {
        name: TensorForm(spec.kind, spec.shape(widths)) for name, spec in layout.tensors.items()
    }


def change_forms(layout: Layout, selection: Selection) -> dict[str, TensorForm]:
    """Of the tensors that training can change."""
    forms = weight_forms(layout, selection)
    return {name: form for name, form in forms.items() if not layout.tensors[name].frozen}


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
        if name in payload.masks and not form.may_mask:
            raise FormatError(f"tensor {name!r} must be whole, not masked")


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


def tensor_hash(arrays: Arrays) -> str:
    """Of their values, as the same payload can be written in many ways."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = np.ascontiguousarray(arrays[name], "<f4")
        digest.update(json.dumps([name, array.shape]).encode())
        digest.update(array.data)
    return digest.hexdigest()


def digest_of(body: bytes | memoryview) -> str:
    """It only tells one of a device's updates from another, so a CRC will do.

    Without SHA instructions, SHA-256 took a quarter of the server's time.
    """
    return f"{len(body)}-{zlib.crc32(body):08x}"


def digest_of_file(file: IO[bytes]) -> str:
    """It reads the file from its start, and leaves it there."""
    file.seek(checksum := 0)
    while piece := file.read(_PIECE_BYTES):
        checksum = zlib.crc32(piece, checksum)
    length, _ = file.tell(), file.seek(0)
    return f"{length}-{checksum:08x}"


def length_in(digest: str) -> int:
    return int(digest.partition("-")[0])
