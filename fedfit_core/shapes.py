"""The shape of every node's output for one image: (C, H, W), or (features,) once flattened."""

import math

from fedfit_core import blueprint as ops
from fedfit_core.blueprint import IMAGE, Blueprint, Node
from fedfit_core.errors import InputError

Shape = tuple[int, ...]


def infer_shapes(blueprint: Blueprint) -> dict[str, Shape]:
    image = blueprint.image
    shapes: dict[str, Shape] = {IMAGE: (image.channels, image.height, image.width)}
    for node in blueprint.nodes:
        try:
            shapes[node.name] = output_shape(node, [shapes[name] for name in node.inputs])
        except InputError as error:
            raise InputError(f"node {node.name!r} ({node.op}) {error}") from None
    return shapes


def output_shape(node: Node, inputs: list[Shape]) -> Shape:
    first = inputs[0]
    match node:
        case ops.Conv():
            if first[0] % node.groups or node.channels % node.groups:
                raise InputError(f"has channels that do not divide into {node.groups} groups")
            return (node.channels, *_window_counts(node, first))
        case ops.MaxPool() | ops.AveragePool():
            return (first[0], *_window_counts(node, first))
        case ops.GlobalPool():
            _require_image(first)
            return (first[0], 1, 1)
        case ops.Linear() | ops.Unflatten():
            if len(first) != 1:
                raise InputError("needs a flattened input")
            return (node.channels,) if isinstance(node, ops.Linear) else (*first, 1, 1)
        case ops.Flatten():
            return (math.prod(first),)
        case ops.Concat():
            if any(shape[1:] != first[1:] for shape in inputs):
                raise InputError(f"joins shapes that differ beyond the channels: {inputs}")
            return (sum(shape[0] for shape in inputs), *first[1:])
        case ops.Add() | ops.Multiply():
            small, large = sorted(inputs, key=math.prod)
            is_gate = isinstance(node, ops.Multiply) and len(large) == 3
            if small != large and not (is_gate and small == (large[0], 1, 1)):
                raise InputError(f"combines unequal shapes: {inputs}")
            return large
        case ops.BatchNorm() | ops.Activation() | ops.Dropout():
            return first


def _require_image(shape: Shape) -> None:
    if len(shape) != 3:
        raise InputError("cannot follow a flatten")


def _window_counts(node: ops.Conv | ops.MaxPool | ops.AveragePool, shape: Shape) -> list[int]:
    _require_image(shape)
    dilation = node.dilation if isinstance(node, ops.Conv) else (1, 1)
    counts = []
    for axis, side in enumerate(shape[1:]):
        stride, padding = node.stride[axis], node.padding[axis]
        room = side + 2 * padding - dilation[axis] * (node.kernel[axis] - 1) - 1
        if room < 0:
            raise InputError(f"gets only {shape[1]} x {shape[2]} pixels: use a larger image size")
        count = room // stride + 1
        # A partial last window counts only if it starts inside the image.
        if isinstance(node, ops.MaxPool) and node.ceil_mode and room % stride:
            count += count * stride < side + padding
        counts.append(count)
    return counts
