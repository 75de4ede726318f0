"""Translate the operations that only move values: padding, reshapes, splits and shuffles."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from fedfit.models.drafting import Call, Flow, require

_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def pad(call: Call) -> Flow:
    value, before = call.arguments.get("value"), call.draft.nodes.get(call.source.node)
    # So timm pads for a maximum. After a ReLU, zeros do the same.
    is_below_all = value == -math.inf and getattr(before, "function", "") in ("relu", "relu6")
    is_zero = call.arguments.get("mode", "constant") == "constant" and (not value or is_below_all)
    require(is_zero, "it pads with something other than zeros")
    margins: list[int] = [*call["pad"], 0, 0]
    left, right, top, bottom, *others = margins
    require(not any(others) and min(call["pad"]) >= 0, "it pads the channels, or crops")
    return padded(call, (top, left), (bottom, right))


def padded(call: Call, before: tuple[int, ...], after: tuple[int, ...]) -> Flow:
    if not any(before + after):
        return call.source
    return call.draft.add("pad", f"{call.name}_pad", call.source, before=before, after=after)


def reshape(call: Call) -> Flow:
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


def permute(call: Call) -> Flow:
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


def shuffle(call: Call) -> Flow:
    grid = torch.arange(call.source.shape[0]).reshape(call["groups"], -1)
    return _selected(call, grid.T.flatten().tolist())


def take(call: Call) -> Flow:
    """A slice of the channels. Along another axis it may only take everything."""
    channels = range(call.source.shape[0])
    if call.operation == "index":
        by_axis = call["indices"]
        require(len(by_axis) == 2 and by_axis[0] is None, "it must take channels only")
        return _selected(call, [channels[index] for index in by_axis[1].tolist()])
    if call["dim"] % call["rank"] != 1:
        return reshape(call)
    if call.operation == "narrow":
        return _selected(call, channels[call["start"] :][: call["length"]])
    return _selected(call, channels[call["start"] : call["end"] : call["step"]])


def split(call: Call) -> list[Flow]:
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
