"""A model as a safetensors file: torch's tensor names, with the blueprint in the metadata."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from fedfit_core.model.blueprint import Blueprint, Model, layout_of
from fedfit_core.model.folding import unstandardised
from fedfit_core.model.tensors import Array, Arrays, TensorSpec
from fedfit_core.support.errors import FormatError
from fedfit_core.support.records import OpenRecord, validating

_METADATA_KEY = "fedfit_model"
_TORCH_ROLES = {
    "gain": "weight",
    "slope": "weight",
    "mean": "running_mean",
    "variance": "running_var",
}
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


class Description(OpenRecord):
    format: Literal[1] = 1
    blueprint: Blueprint
    classes: tuple[str, ...]


class WeightsFile(NamedTuple):
    tensors: Arrays
    description: Description | None
    """None unless fedfit wrote the file."""


def torch_name(tensor: TensorSpec) -> str:
    return f"{tensor.node}.{_TORCH_ROLES.get(tensor.role, tensor.role)}"


def encode_model(model: Model, classes: Sequence[str]) -> bytes:
    plain = unstandardised(model)
    tensors = {
        torch_name(spec): np.ascontiguousarray(plain.weights[name], "<f4")
        for name, spec in plain.layout.tensors.items()
    }
    description = Description(blueprint=plain.blueprint, classes=tuple(classes))
    metadata = {"format": "pt", _METADATA_KEY: description.model_dump_json()}
    return safetensors.numpy.save(tensors, metadata=metadata)


def read_weights(path: Path) -> WeightsFile:
    """Any safetensors file. Its floats become float32, and its counters are left out."""
    try:
        data = path.read_bytes()
        stored = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error
    except safetensors.SafetensorError as error:
        raise FormatError(
            f"{path} is not a whole safetensors file ({error}). "
            "A file from torch.save must end in .pt, .pth or .ckpt"
        ) from error
    tensors = {name: _as_float32(raw) for name, raw in stored if raw["dtype"] in (*_FLOATS, "BF16")}
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__")
    if not (text := (metadata or {}).get(_METADATA_KEY)):
        return WeightsFile(tensors, None)
    with validating(f"{path} is damaged, or from a later release", FormatError):
        return WeightsFile(tensors, Description.model_validate_json(text))


def model_from(blueprint: Blueprint, tensors: Arrays, *, with_head: bool = True) -> Model:
    """`tensors` have torch's names. Without the file's head, the model's is zero."""
    layout, weights = layout_of(blueprint), Arrays()
    for name, spec in layout.tensors.items():
        shape, found = spec.shape(layout.widths), tensors.get(torch_name(spec))
        if spec.node == blueprint.head.name and not with_head:
            weights[name] = np.zeros(shape, np.float32)
        elif found is None:
            raise FormatError(f"the weights have no tensor {torch_name(spec)!r}")
        elif found.shape != shape:
            raise FormatError(
                f"{torch_name(spec)!r} is {found.shape} there, and {shape} in the model"
            )
        else:
            weights[name] = found
    return Model(blueprint, weights)


def _as_float32(raw: dict[str, Any]) -> Array:
    if raw["dtype"] == "BF16":
        # It is the upper half of a float32, and NumPy has no type for it.
        values = (np.frombuffer(raw["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(raw["data"], _FLOATS[raw["dtype"]]).astype(np.float32)
    return values.reshape(raw["shape"])
