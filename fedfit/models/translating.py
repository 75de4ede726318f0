"""Translate torch's operations, one at a time, into a blueprint's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedfit.models.drafting import Call, Flow, require
from fedfit_core.model.operations import MAX_EXTENT
from fedfit_core.model.tensors import Shape
from fedfit_core.support.errors import InputError

_SAME_NAME = ("relu", "relu6", "silu", "mish", "sigmoid", "tanh", "hardswish", "hardsigmoid")
_COPIES = ("contiguous", "clone", "alias", "detach", "to", "_to_copy", "type_as")
_RESHAPES = ("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_ACTIVATIONS = (*_SAME_NAME, "leaky_relu", "elu", "gelu", "hardtanh", "clamp", "clamp_min")
_ARITHMETIC = ("add", "sub", "mul", "div")
_PERMUTATIONS = ("permute", "transpose", "swapaxes", "movedim")
_IN_A_SHUFFLE = (*_COPIES, *_RESHAPES, *_PERMUTATIONS)
_WITH_CHANNELS_LAST = (
    *(*_COPIES, *_PERMUTATIONS, *_ACTIVATIONS, *_ARITHMETIC),
    *("linear", "layer_norm", "dropout", "mean"),
)
_EPSILON = 1e-5
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def translate(call: Call) -> Flow | list[Flow]:
    require(call.operation in _TRANSLATORS, "a blueprint has no such operation")
    given = [
        one
        for value in call.arguments.values()
        for one in (value if isinstance(value, list) else [value])
    ]
    for flow in (one for one in given if isinstance(one, Flow)):
        is_understood = call.operation in _IN_A_SHUFFLE or flow.channel_grid is None
        require(is_understood, "it works on channels that lie on several axes")
        is_understood = call.operation in _WITH_CHANNELS_LAST or not flow.channels_last
        require(is_understood, "it needs the channels before the rows and columns")
    return _TRANSLATORS[call.operation](call)


def _pair(call: Call, value: int | Sequence[int], for_one_row: int = 1) -> tuple[int, ...]:
    """An operation along time is one on a picture of one row."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return (for_one_row, *values) if call.operation.endswith("1d") else values * (2 // len(values))


def _layer_tensors(call: Call) -> dict[str, Any]:
    tensors = {role: call[role] for role in ("weight", "bias")}
    require(not any(isinstance(t, Flow) for t in tensors.values()), "its weights are computed")
    return {"tensors": tensors, "channels": len(call["weight"]), "bias": call["bias"] is not None}


def _conv(call: Call) -> Flow:
    fields, padding, dilation = _layer_tensors(call), call["padding"], _pair(call, call["dilation"])
    kernel = _pair(call, call["weight"].shape[2:])
    fields["tensors"]["weight"] = call["weight"].reshape(fields["channels"], -1, *kernel)
    source = call.source
    if isinstance(padding, str):
        spans = [
            step * (side - 1) * (padding == "same")
            for side, step in zip(kernel, dilation, strict=True)
        ]
        source = _padded(call, (0, 0), tuple(span % 2 for span in spans))
        padding = tuple(span // 2 for span in spans)
    else:
        padding = _pair(call, padding, 0)
    fields |= {"kernel": kernel, "stride": _pair(call, call["stride"]), "padding": padding}
    fields |= {"dilation": dilation, "groups": call["groups"]}
    return call.draft.add("conv", call.name, source, **fields)


def _linear(call: Call) -> Flow:
    fields, source = _layer_tensors(call), call.source
    if source.channels_last:
        fields["tensors"]["weight"] = call["weight"][:, :, None, None]
        return call.add("conv", kernel=(1, 1), **fields)
    require(len(call.result) == 2, "a dense layer needs a flattened input")
    if source.owed_pooling:
        rows, columns = source.owed_pooling
        weight = call["weight"].reshape(fields["channels"], -1, len(rows), len(columns))
        fields["tensors"]["weight"] = (rows.T @ weight @ columns).flatten(1)
    return call.draft.add("linear", call.name, replace(source, owed_pooling=None), **fields)


def _batch_norm(call: Call) -> Flow:
    mean = call["running_mean"]
    require(mean is not None and not call["training"], "it keeps no running statistics")
    tensors = _gain_and_bias(call) | {"mean": mean, "variance": call["running_var"]}
    return call.add(
        "batch_norm", epsilon=call["eps"], momentum=call["momentum"] or 0.1, tensors=tensors
    )


def _gain_and_bias(call: Call) -> dict[str, Tensor]:
    require(
        not any(isinstance(call[role], Flow) for role in ("weight", "bias")),
        "its weights are computed",
    )
    ones = torch.ones(call.source.shape[0])
    return {
        "gain": ones if call["weight"] is None else call["weight"],
        "bias": 0 * ones if call["bias"] is None else call["bias"],
    }


def _group_norm(call: Call) -> Flow:
    channels = call.source.shape[0]
    require(call.arguments.get("use_input_stats", True), "it keeps running statistics")
    groups = call.arguments.get("num_groups", channels)
    size = channels // groups if groups > 1 else None
    return call.add(
        "group_norm", group_size=size, epsilon=call["eps"], tensors=_gain_and_bias(call)
    )


def _layer_norm(call: Call) -> Flow:
    source, axes = call.source, len(call["normalized_shape"])
    fields = {"epsilon": call["eps"], "tensors": _gain_and_bias(call)}
    if axes == 1 and (source.channels_last or call["rank"] == 2):
        return call.add("layer_norm", **fields)
    require(axes == call["rank"] - 1, "it must run over the channels, or over the whole image")
    require(call["weight"] is None, "it has a weight for each pixel; GroupNorm(1, C) has not")
    return call.add("group_norm", **fields)


def _prelu(call: Call) -> Flow:
    return call.add("prelu", tensors={"slope": call["weight"].expand(call.source.shape[0])})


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
    kernel, padding = _pair(call, call["kernel_size"]), _pair(call, call["padding"], 0)
    stride = _pair(call, call["stride"] or call["kernel_size"])
    window = {"kernel": kernel, "stride": stride, "padding": padding}
    if call.operation.startswith("max"):
        require(_pair(call, call["dilation"]) == (1, 1), "it is dilated")
        return call.add("max_pool", ceil_mode=call["ceil_mode"], **window)
    require(call["count_include_pad"] or not any(padding), "it needs count_include_pad=True")
    require(call.arguments.get("divisor_override") is None, "it has a divisor_override")
    if kernel == call.source.shape[1:] and not any(padding):
        return call.add("global_pool")
    pooled = call.add("average_pool", **window)
    require(pooled.shape[1:] == _pair(call, call.result[2:]), "it needs ceil_mode=False")
    return pooled


def _adaptive_pool(call: Call, counts: Shape | None = None) -> Flow:
    sides, counts = call.source.shape[1:], counts or _pair(call, call.result[2:])
    is_average = call.operation.startswith(("adaptive_avg", "mean"))
    if is_average and counts == (1, 1):
        return call.add("global_pool")
    if counts == sides:
        return call.source
    if not any(side % count for side, count in zip(sides, counts, strict=True)):
        kernel = tuple(side // count for side, count in zip(sides, counts, strict=True))
        flow, op = call.source, "average_pool" if is_average else "max_pool"
        # A window too long for a blueprint is taken in two steps.
        if (
            first := next(
                n
                for n in range(1, kernel[1] + 1)
                if kernel[1] % n == 0 and kernel[1] <= MAX_EXTENT * n
            )
        ) > 1:
            flow = call.add(op, kernel=(1, first), stride=(1, first))
        kernel = (kernel[0], kernel[1] // first)
        return call.draft.add(op, call.name, flow, kernel=kernel, stride=kernel)
    require(is_average and not call.source.owed_pooling, "its windows are uneven")
    rows, columns = (
        functional.adaptive_avg_pool1d(torch.eye(side), count).T
        for side, count in zip(sides, counts, strict=True)
    )
    return replace(call.source, owed_pooling=(rows, columns))


def _reduction(call: Call) -> Flow:
    axes = {axis % call["rank"] for axis in call.arguments.get("dim") or ()}
    if call.source.channels_last:
        require(axes == {1, 2}, "it must run over the rows and columns")
        pooled = call.add("global_pool")
        return (
            pooled
            if call["keepdim"]
            else call.draft.add("flatten", call.name, replace(pooled, channels_last=False))
        )
    sides = call.source.shape[1:]
    require(sides and min(axes, default=0) >= 2, "it must keep images and channels apart")
    if len(axes) < call["rank"] - 2:
        return _adaptive_pool(call, (1, sides[1]) if axes == {2} else (sides[0], 1))
    pooled = _adaptive_pool(call, (1, 1))
    return pooled if call["keepdim"] else call.draft.add("flatten", call.name, pooled)


def _broadcast(call: Call) -> Flow:
    """The multiplication that follows does this by itself."""
    require(call.source.shape in (call.result[1:], (call.result[1], 1, 1)), "it repeats channels")
    return call.source


def _arithmetic(call: Call) -> Flow:
    left, right, operation = call["input"], call["other"], call.operation
    require(call.arguments.get("alpha", 1) == 1, "it has an alpha")
    if isinstance(left, Flow) and isinstance(right, Flow):
        require(operation in ("add", "mul"), "two branches can only be added or multiplied")
        require(not right.owed_pooling, "it follows an adaptive pooling whose windows are uneven")
        require(
            left.channels_last == right.channels_last, "its branches order their axes differently"
        )
        return call.draft.add("add" if operation == "add" else "multiply", call.name, left, right)
    require(isinstance(left, Flow) or operation in ("add", "mul"), "the image must come first")
    flow, constant = (left, right) if isinstance(left, Flow) else (right, left)
    values = torch.as_tensor(constant, dtype=torch.float32)
    values = values.reshape((1,) * (len(call.result) - values.ndim) + values.shape)
    require(
        values.numel() == values.shape[-1 if flow.channels_last else 1],
        "its constant differs between pixels",
    )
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
    require(call["dim"] % len(call.result) == 1, "it must join along the channels")
    require(all(isinstance(p, Flow) and not p.owed_pooling for p in parts), "it joins a constant")
    return parts[0] if len(parts) == 1 else call.draft.add("concat", call.name, *parts)


def _dropout(call: Call) -> Flow:
    return call.add("dropout", rate=call["p"]) if call["p"] else call.source


def _pad(call: Call) -> Flow:
    value, before = call.arguments.get("value"), call.draft.nodes.get(call.source.node)
    # So timm pads for a maximum. After a ReLU, zeros do the same.
    is_below_all = value == -math.inf and getattr(before, "function", "") in ("relu", "relu6")
    is_zero = call.arguments.get("mode", "constant") == "constant" and (not value or is_below_all)
    require(is_zero, "it pads with something other than zeros")
    margins: list[int] = [*call["pad"], 0, 0]
    left, right, top, bottom, *others = margins
    require(not any(others) and min(call["pad"]) >= 0, "it pads the channels, or crops")
    return _padded(call, (top, left), (bottom, right))


def _padded(call: Call, before: tuple[int, ...], after: tuple[int, ...]) -> Flow:
    if not any(before + after):
        return call.source
    return call.draft.add("pad", f"{call.name}_pad", call.source, before=before, after=after)


def _reshape(call: Call) -> Flow:
    source, wanted = call.source, call.result[1:] or (1,)
    pooled = (source.shape[0], *map(len, source.owed_pooling)) if source.owed_pooling else None
    require(
        math.prod(wanted) == math.prod(pooled or source.shape), "it takes a part, or mixes images"
    )
    if (grid := source.channel_grid) is not None or len(wanted) > 3:
        grid = torch.arange(source.shape[0]) if grid is None else grid
        require(wanted[-2:] == source.shape[1:], "it mixes channels with pixels")
        if len(wanted) > 3:
            return replace(source, channel_grid=grid.reshape(wanted[:-2]))
        return _selected(call, grid.flatten().tolist())
    if wanted == source.shape:
        return source
    if len(wanted) == 1:
        return call.add("flatten")
    # Rows may be joined before a mean over them. Any other use fails the comparison of outputs.
    keeps_channels = wanted[0] == source.shape[0] and (len(wanted) == 2 or max(wanted[1:]) == 1)
    require(keeps_channels, "only flattening, and adding axes of length 1, keep channels apart")
    return call.add("unflatten") if len(source.shape) == 1 else source


def _permute(call: Call) -> Flow:
    source, rank = call.source, call["rank"]
    # The same operation on a tensor whose axes are told apart by their lengths shows the order.
    arguments = [value for key, value in call.arguments.items() if key not in ("input", "rank")]
    probe = torch.empty(tuple(range(rank)), device="meta")
    order = list(getattr(torch, call.operation)(probe, *arguments).shape)
    if order == sorted(order):
        return source
    if source.channel_grid is not None:
        require([order[0], *order[-2:]] == [0, rank - 2, rank - 1], "it moves more than channels")
        grid = source.channel_grid.permute([axis - 1 for axis in order[1:-2]])
        return replace(source, channel_grid=grid)
    wanted = _TO_CHANNELS_FIRST if source.channels_last else _TO_CHANNELS_LAST
    require(order == wanted, "it may only move the channels to the end, and back")
    return replace(source, channels_last=not source.channels_last)


def _shuffle(call: Call) -> Flow:
    grid = torch.arange(call.source.shape[0]).reshape(call["groups"], -1)
    return _selected(call, grid.T.flatten().tolist())


def _take(call: Call) -> Flow:
    """A slice of the channels. Along another axis it may only take everything."""
    channels = range(call.source.shape[0])
    if call.operation == "index":
        by_axis = call["indices"]
        require(len(by_axis) == 2 and by_axis[0] is None, "it must take channels only")
        return _selected(call, [channels[index] for index in by_axis[1].tolist()])
    if call["dim"] % call["rank"] != 1:
        return _reshape(call)
    if call.operation == "narrow":
        return _selected(call, channels[call["start"] :][: call["length"]])
    return _selected(call, channels[call["start"] : call["end"] : call["step"]])


def _split(call: Call) -> list[Flow]:
    require(call["dim"] % call["rank"] == 1, "it must split along the channels")
    (sizes,) = (
        value for key, value in call.arguments.items() if key not in ("input", "rank", "dim")
    )
    parts = getattr(torch.arange(call.source.shape[0]), call.operation)(sizes)
    return [_selected(call, part.tolist()) for part in parts]


def _selected(call: Call, channels: Iterable[int]) -> Flow:
    source, indices = replace(call.source, channel_grid=None), tuple(channels)
    if indices == tuple(range(source.shape[0])):
        return source
    return call.draft.add("select", call.name, source, indices=indices)


_TRANSLATORS: dict[str, Callable[[Call], Flow | list[Flow]]] = {
    **dict.fromkeys(("conv1d", "conv2d"), _conv),
    "linear": _linear,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "prelu": _prelu,
    **dict.fromkeys(("group_norm", "instance_norm"), _group_norm),
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d"), _pool),
    **dict.fromkeys(("adaptive_avg_pool2d", "adaptive_max_pool2d"), _adaptive_pool),
    **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_max_pool1d"), _adaptive_pool),
    **dict.fromkeys(("mean", "amax"), _reduction),
    **dict.fromkeys((*_RESHAPES, "select"), _reshape),
    **dict.fromkeys(_PERMUTATIONS, _permute),
    **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
    **dict.fromkeys(("slice", "narrow", "index"), _take),
    **dict.fromkeys(("chunk", "split", "split_with_sizes"), _split),
    "channel_shuffle": _shuffle,
    **dict.fromkeys(("expand", "expand_as"), _broadcast),
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concat),
    **dict.fromkeys(("dropout", "feature_dropout"), _dropout),
    **dict.fromkeys(_COPIES, lambda call: call.source),
}
