"""Translate torch's operations, one at a time, into a blueprint's."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor
from torch.nn import functional

from fedfit_core.model.blueprint import Blueprint, ImageFormat, Node, TaggedNode
from fedfit_core.model.layout import Model
from fedfit_core.model.operations import IMAGE
from fedfit_core.model.tensors import Arrays, Shape
from fedfit_core.support.errors import InputError
from fedfit_core.support.records import validating

_NODE = TypeAdapter[Node](TaggedNode)

_SAME_NAME = ("relu", "relu6", "silu", "mish", "sigmoid", "tanh", "hardswish", "hardsigmoid")
_COPIES = ("contiguous", "clone", "alias", "detach", "to", "_to_copy", "type_as")
_RESHAPES = ("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_EPSILON = 1e-5


@dataclass(frozen=True)
class Flow:
    """A value that depends on the image: the output of a node."""

    node: str
    shape: Shape
    owed_pooling: tuple[Tensor, Tensor] | None = None
    """An average over uneven windows, by rows and columns, which the next dense layer absorbs."""


class Draft:
    def __init__(self, image: ImageFormat) -> None:
        self._image, self._weights = image, Arrays()
        self.nodes: dict[str, Node] = {}
        self.input = Flow(IMAGE, (image.channels, image.height, image.width))

    def add(
        self,
        op: str,
        name: str,
        *inputs: Flow,
        tensors: dict[str, Tensor | None] | None = None,
        **fields: Any,
    ) -> Flow:
        if inputs[0].owed_pooling and op not in ("flatten", "dropout"):
            raise InputError("it follows an adaptive pooling whose windows are uneven")
        name, sources = self._unused(name), tuple(flow.node for flow in inputs)
        with validating("it is past a blueprint's limits"):
            node = _NODE.validate_python({"op": op, "name": name, "inputs": sources, **fields})
        try:
            shape = node.output_shape([flow.shape for flow in inputs])
        except InputError as error:
            raise InputError(f"it {error}") from None
        self.nodes[name] = node
        for role, tensor in (tensors or {}).items():
            if tensor is not None:
                self._weights[f"{name}.{role}"] = np.array(tensor.detach().numpy(), np.float32)
        return replace(inputs[0], node=name, shape=shape)

    def model(self) -> Model:
        with validating("the model"):
            blueprint = Blueprint(image=self._image, nodes=tuple(self.nodes.values()))
        return Model(blueprint, self._weights)

    def _unused(self, wanted: str) -> str:
        stem = name = re.sub(r"[^A-Za-z0-9_.]", "_", wanted)[-140:].strip(".")
        for number in range(2, len(self.nodes) + 4):
            if name != IMAGE and name not in self.nodes:
                break
            name = f"{stem}_{number}"
        return name


@dataclass(frozen=True)
class Call:
    """One traced operation. Its first argument is under `input`, and has `rank` axes."""

    draft: Draft
    operation: str
    name: str
    arguments: dict[str, Any]
    result: Shape
    """Torch's shape, with the batch."""

    def __getitem__(self, key: str) -> Any:
        return self.arguments[key]

    @property
    def source(self) -> Flow:
        _require(isinstance(self["input"], Flow), "only its first argument may depend on the image")
        source: Flow = self["input"]
        return source

    def add(self, op: str, **fields: Any) -> Flow:
        return self.draft.add(op, self.name, self.source, **fields)


def translate(call: Call) -> Flow:
    _require(call.operation in _TRANSLATORS, "a blueprint has no such operation")
    return _TRANSLATORS[call.operation](call)


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise InputError(reason)


def _pair(value: int | Sequence[int]) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * (2 // len(values))


def _layer_tensors(call: Call) -> dict[str, Any]:
    tensors = {role: call[role] for role in ("weight", "bias")}
    _require(not any(isinstance(t, Flow) for t in tensors.values()), "its weights are computed")
    return {"tensors": tensors, "channels": len(call["weight"]), "bias": call["bias"] is not None}


def _conv(call: Call) -> Flow:
    fields, padding, dilation = _layer_tensors(call), call["padding"], _pair(call["dilation"])
    kernel = tuple(call["weight"].shape[2:])
    if isinstance(padding, str):
        spans = [
            step * (side - 1) * (padding == "same")
            for side, step in zip(kernel, dilation, strict=True)
        ]
        _require(not any(span % 2 for span in spans), "its padding differs between the sides")
        padding = [span // 2 for span in spans]
    window = {"kernel": kernel, "stride": _pair(call["stride"]), "padding": _pair(padding)}
    return call.add("conv", dilation=dilation, groups=call["groups"], **window, **fields)


def _linear(call: Call) -> Flow:
    fields, source = _layer_tensors(call), call.source
    _require(len(call.result) == 2, "a dense layer needs a flattened input")
    if source.owed_pooling:
        rows, columns = source.owed_pooling
        weight = call["weight"].reshape(fields["channels"], -1, len(rows), len(columns))
        fields["tensors"]["weight"] = (rows.T @ weight @ columns).flatten(1)
    return call.draft.add("linear", call.name, replace(source, owed_pooling=None), **fields)


def _batch_norm(call: Call) -> Flow:
    mean = call["running_mean"]
    _require(mean is not None and not call["training"], "it keeps no running statistics")
    tensors = {
        "gain": torch.ones_like(mean) if call["weight"] is None else call["weight"],
        "bias": torch.zeros_like(mean) if call["bias"] is None else call["bias"],
        "mean": mean,
        "variance": call["running_var"],
    }
    return call.add(
        "batch_norm", epsilon=call["eps"], momentum=call["momentum"] or 0.1, tensors=tensors
    )


def _activation(call: Call) -> Flow:
    options = {key: value for key, value in call.arguments.items() if key not in ("input", "rank")}
    match call.operation, tuple(options.values()):
        case "leaky_relu", (slope,):
            return call.add("activation", function="leaky_relu", slope=slope)
        case "hardtanh" | "clamp", (0, 6):
            return call.add("activation", function="relu6")
        case ("clamp", (0, None)) | ("clamp_min", (0,)):
            return call.add("activation", function="relu")
        case (_, ()) | ("gelu", ("none",)) | ("elu", (1, 1, 1)):
            return call.add("activation", function=call.operation)
    raise InputError(f"a blueprint has no such activation with {options}")


def _pool(call: Call) -> Flow:
    kernel, padding = _pair(call["kernel_size"]), _pair(call["padding"])
    window = {"kernel": kernel, "stride": _pair(call["stride"] or kernel), "padding": padding}
    if call.operation == "max_pool2d":
        _require(_pair(call["dilation"]) == (1, 1), "it is dilated")
        return call.add("max_pool", ceil_mode=call["ceil_mode"], **window)
    _require(call["count_include_pad"] or not any(padding), "it needs count_include_pad=True")
    _require(call["divisor_override"] is None, "it has a divisor_override")
    if kernel == call.source.shape[1:] and not any(padding):
        return call.add("global_pool")
    pooled = call.add("average_pool", **window)
    _require(pooled.shape == call.result[1:], "it needs ceil_mode=False")
    return pooled


def _adaptive_pool(call: Call, counts: Shape | None = None) -> Flow:
    sides, counts = call.source.shape[1:], counts or call.result[2:]
    is_average = call.operation in ("adaptive_avg_pool2d", "mean")
    if is_average and counts == (1, 1):
        return call.add("global_pool")
    if counts == sides:
        return call.source
    if not any(side % count for side, count in zip(sides, counts, strict=True)):
        kernel = tuple(side // count for side, count in zip(sides, counts, strict=True))
        return call.add("average_pool" if is_average else "max_pool", kernel=kernel, stride=kernel)
    _require(is_average and not call.source.owed_pooling, "its windows are uneven")
    rows, columns = (
        functional.adaptive_avg_pool1d(torch.eye(side), count).T
        for side, count in zip(sides, counts, strict=True)
    )
    return replace(call.source, owed_pooling=(rows, columns))


def _reduction(call: Call) -> Flow:
    axes = {axis % call["rank"] for axis in call.arguments.get("dim") or ()}
    sides = call.source.shape[1:]
    _require(sides and min(axes, default=0) >= 2, "it must keep images and channels apart")
    if len(axes) < call["rank"] - 2:
        return _adaptive_pool(call, (1, sides[1]) if axes == {2} else (sides[0], 1))
    pooled = _adaptive_pool(call, (1, 1))
    return pooled if call["keepdim"] else call.draft.add("flatten", call.name, pooled)


def _reshape(call: Call) -> Flow:
    source, wanted = call.source, call.result[1:] or (1,)
    pooled = (source.shape[0], *map(len, source.owed_pooling)) if source.owed_pooling else None
    _require(
        math.prod(wanted) == math.prod(pooled or source.shape), "it takes a part, or mixes images"
    )
    if wanted == source.shape:
        return source
    if len(wanted) == 1:
        return call.add("flatten")
    # Rows may be joined before a mean over them. Any other use fails the comparison of outputs.
    keeps_channels = wanted[0] == source.shape[0] and (len(wanted) == 2 or max(wanted[1:]) == 1)
    _require(keeps_channels, "only flattening, and adding axes of length 1, keep channels apart")
    return call.add("unflatten") if len(source.shape) == 1 else source


def _broadcast(call: Call) -> Flow:
    """The multiplication that follows does this by itself."""
    _require(call.source.shape in (call.result[1:], (call.result[1], 1, 1)), "it repeats channels")
    return call.source


def _arithmetic(call: Call) -> Flow:
    left, right, operation = call["input"], call["other"], call.operation
    _require(call.arguments.get("alpha", 1) == 1, "it has an alpha")
    if isinstance(left, Flow) and isinstance(right, Flow):
        _require(operation in ("add", "mul"), "two branches can only be added or multiplied")
        _require(not right.owed_pooling, "it follows an adaptive pooling whose windows are uneven")
        return call.draft.add("add" if operation == "add" else "multiply", call.name, left, right)
    _require(isinstance(left, Flow) or operation in ("add", "mul"), "the image must come first")
    flow, constant = (left, right) if isinstance(left, Flow) else (right, left)
    values = torch.as_tensor(constant, dtype=torch.float32)
    values = values.reshape((1,) * (len(call.result) - values.ndim) + values.shape)
    _require(values.numel() == values.shape[1], "its constant differs between pixels")
    values, ones = values.flatten().expand(flow.shape[0]), torch.ones(flow.shape[0])
    gain = {"mul": values, "div": 1 / values}.get(operation, ones)
    bias = {"add": values, "sub": -values}.get(operation, 0 * ones)
    # A frozen norm is a scale and a shift for each channel, and export folds it away.
    tensors: dict[str, Tensor | None] = {"gain": gain, "bias": bias, "mean": 0 * ones}
    tensors["variance"] = ones - _EPSILON
    return call.draft.add(
        "batch_norm", call.name, flow, epsilon=_EPSILON, momentum=0, frozen=True, tensors=tensors
    )


def _concat(call: Call) -> Flow:
    parts = call["input"]
    _require(call["dim"] % len(call.result) == 1, "it must join along the channels")
    _require(all(isinstance(p, Flow) and not p.owed_pooling for p in parts), "it joins a constant")
    return parts[0] if len(parts) == 1 else call.draft.add("concat", call.name, *parts)


def _dropout(call: Call) -> Flow:
    return call.add("dropout", rate=call["p"]) if call["p"] else call.source


_TRANSLATORS: dict[str, Callable[[Call], Flow]] = {
    "conv2d": _conv,
    "linear": _linear,
    "batch_norm": _batch_norm,
    **dict.fromkeys((*_SAME_NAME, "leaky_relu", "elu", "gelu"), _activation),
    **dict.fromkeys(("hardtanh", "clamp", "clamp_min"), _activation),
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), _pool),
    **dict.fromkeys(("adaptive_avg_pool2d", "adaptive_max_pool2d"), _adaptive_pool),
    **dict.fromkeys(("mean", "amax"), _reduction),
    **dict.fromkeys((*_RESHAPES, "slice", "select"), _reshape),
    **dict.fromkeys(("expand", "expand_as"), _broadcast),
    **dict.fromkeys(("add", "sub", "mul", "div"), _arithmetic),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concat),
    **dict.fromkeys(("dropout", "feature_dropout"), _dropout),
    **dict.fromkeys(_COPIES, lambda call: call.source),
}
