"""The rules that every operation owns, and the operations without weights."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from fedfit_core.model.signals import Side
from fedfit_core.model.tensors import Arrays, Axis, Coupling, Shape, Spans, TensorSpec, stretched
from fedfit_core.support.errors import InputError
from fedfit_core.support.records import StrictRecord

IMAGE = "image"
"""The name by which nodes refer to the input."""
TAPS = "taps"
"""The node that joins a network's last features with the means of earlier layers."""

NodeName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.]{0,149}$")]
MAX_EXTENT = 64
Extent = Annotated[int, Field(ge=1, le=MAX_EXTENT)]
Margin = Annotated[int, Field(ge=0, le=64)]
ActivationName = Literal[
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "silu",
    "gelu",
    "mish",
    "sigmoid",
    "tanh",
    "hardswish",
    "hardsigmoid",
]


class Operation(StrictRecord):
    """The defaults suit one that has no weights, and works on each value alone.

    A shape is that of one sample: (C, H, W), or (features,) once flattened.
    """

    name: NodeName
    inputs: tuple[NodeName, ...]

    keeps_positions: ClassVar[bool] = True
    """False if it averages or flattens a channel's pixels."""

    @property
    def couples_channels(self) -> bool:
        """Whether it makes one layer's channels shrink together with another's."""
        return len(self.inputs) > 1

    def output_shape(self, inputs: list[Shape]) -> Shape:
        """Raises `InputError`, with a phrase that follows the node's name."""
        return inputs[0]

    def couple(self, coupling: Coupling, inputs: list[Spans], source: Shape) -> Spans:
        """Where its output's channels come from. `source` is the first input's shape."""
        return inputs[0]

    def tensors(self, outputs: Axis, inputs: Axis, source: Shape) -> Iterator[TensorSpec]:
        """Its weights, from which its parameters and multiply-accumulates follow."""
        return iter(())

    def resized(self, channels: int) -> Self:
        return self

    def fold(self, weights: Arrays, sole_source: "Operation | None") -> Self | None:
        """What prediction needs of it, with `weights` changed to match. None if nothing.

        `sole_source` is the node before it, if no other node reads that one.
        """
        return self


class Unary(Operation):
    inputs: tuple[NodeName]


class Activation(Unary):
    op: Literal["activation"] = "activation"
    function: ActivationName = "relu"
    slope: float = 0
    """Of `leaky_relu`, below zero."""


class _Pool(Unary):
    kernel: tuple[Extent, Extent]
    stride: tuple[Extent, Extent]
    padding: tuple[Margin, Margin] = (0, 0)

    @model_validator(mode="after")
    def _windows_touch_the_image(self) -> Self:
        if any(2 * pad > side for pad, side in zip(self.padding, self.kernel, strict=True)):
            raise ValueError("padding may be at most half of the kernel")
        return self


class MaxPool(_Pool):
    op: Literal["max_pool"] = "max_pool"
    ceil_mode: bool = False

    def output_shape(self, inputs: list[Shape]) -> Shape:
        window = (self.kernel, self.stride, self.padding)
        return (inputs[0][0], *window_counts(inputs[0], *window, ceil_mode=self.ceil_mode))


class AveragePool(_Pool):
    """Padding counts as zeros in the average."""

    op: Literal["average_pool"] = "average_pool"

    def output_shape(self, inputs: list[Shape]) -> Shape:
        return (inputs[0][0], *window_counts(inputs[0], self.kernel, self.stride, self.padding))


class GlobalPool(Unary):
    """The mean of each channel, as C x 1 x 1."""

    op: Literal["global_pool"] = "global_pool"
    keeps_positions = False

    def output_shape(self, inputs: list[Shape]) -> Shape:
        _require_image(inputs[0])
        return (inputs[0][0], 1, 1)


class Resize(Unary):
    """Bilinear, between the centres of pixels."""

    op: Literal["resize"] = "resize"
    size: tuple[Side, Side]

    def output_shape(self, inputs: list[Shape]) -> Shape:
        _require_image(inputs[0])
        return (inputs[0][0], *self.size)


class Pad(Unary):
    """Zeros around the image. Each pair is of rows and of columns."""

    op: Literal["pad"] = "pad"
    before: tuple[Margin, Margin]
    after: tuple[Margin, Margin]

    def output_shape(self, inputs: list[Shape]) -> Shape:
        _require_image(inputs[0])
        return (inputs[0][0], *map(sum, zip(inputs[0][1:], self.before, self.after, strict=True)))

    @property
    def last_axis_first(self) -> tuple[int, int, int, int]:
        """Left, right, top and bottom, as torch takes them."""
        return self.before[1], self.after[1], self.before[0], self.after[0]


class Select(Unary):
    """Some channels in any order: a split, or a shuffle.

    It names them by position, so neither they nor the others of its input are ever pruned.
    """

    op: Literal["select"] = "select"
    indices: tuple[Annotated[int, Field(ge=0)], ...] = Field(min_length=1, max_length=65_536)

    @property
    def couples_channels(self) -> bool:
        return True

    def output_shape(self, inputs: list[Shape]) -> Shape:
        if max(self.indices) >= inputs[0][0]:
            raise InputError(f"takes channel {max(self.indices)} of only {inputs[0][0]}")
        return (len(self.indices), *inputs[0][1:])

    def couple(self, coupling: Coupling, inputs: list[Spans], source: Shape) -> Spans:
        spans = coupling.start(self.name, len(self.indices))
        coupling.fix(inputs[0] + spans)
        return spans


class Flatten(Unary):
    op: Literal["flatten"] = "flatten"
    keeps_positions = False

    def output_shape(self, inputs: list[Shape]) -> Shape:
        return (math.prod(inputs[0]),)

    def couple(self, coupling: Coupling, inputs: list[Spans], source: Shape) -> Spans:
        return stretched(inputs[0], math.prod(source[1:]))


class Unflatten(Unary):
    """From C features to C x 1 x 1, as where dense layers make a squeeze-and-excite gate."""

    op: Literal["unflatten"] = "unflatten"

    def output_shape(self, inputs: list[Shape]) -> Shape:
        require_flat(inputs[0])
        return (*inputs[0], 1, 1)


class Dropout(Unary):
    op: Literal["dropout"] = "dropout"
    rate: float = Field(ge=0, lt=1)

    def fold(self, weights: Arrays, sole_source: Operation | None) -> None:
        return None


class _Binary(Operation):
    inputs: tuple[NodeName, NodeName]

    def output_shape(self, inputs: list[Shape]) -> Shape:
        if inputs[0] != inputs[1]:
            raise InputError(f"combines unequal shapes: {inputs}")
        return inputs[0]

    def couple(self, coupling: Coupling, inputs: list[Spans], source: Shape) -> Spans:
        coupling.tie(*inputs)
        return inputs[0]


class Add(_Binary):
    op: Literal["add"] = "add"


class Multiply(_Binary):
    """Either input may be C x 1 x 1, as in squeeze-and-excite."""

    op: Literal["multiply"] = "multiply"

    def output_shape(self, inputs: list[Shape]) -> Shape:
        small, large = sorted(inputs, key=math.prod)
        is_gate = len(large) == 3 and small == (large[0], 1, 1)
        return large if is_gate else super().output_shape(inputs)


class Concat(Operation):
    """Joins its inputs along the channels."""

    op: Literal["concat"] = "concat"
    inputs: tuple[NodeName, ...] = Field(min_length=1, max_length=128)

    def output_shape(self, inputs: list[Shape]) -> Shape:
        if any(shape[1:] != inputs[0][1:] for shape in inputs):
            raise InputError(f"joins shapes that differ beyond the channels: {inputs}")
        return (sum(shape[0] for shape in inputs), *inputs[0][1:])

    def couple(self, coupling: Coupling, inputs: list[Spans], source: Shape) -> Spans:
        return [span for spans in inputs for span in spans]


def require_flat(shape: Shape) -> None:
    if len(shape) != 1:
        raise InputError("needs a flattened input")


def _require_image(shape: Shape) -> None:
    if len(shape) != 3:
        raise InputError("cannot follow a flatten")


def window_counts(
    shape: Shape, spans: Shape, strides: Shape, paddings: Shape, *, ceil_mode: bool = False
) -> list[int]:
    _require_image(shape)
    counts = []
    for side, span, stride, padding in zip(shape[1:], spans, strides, paddings, strict=True):
        if (room := side + 2 * padding - span) < 0:
            raise InputError(f"gets only {shape[1]} x {shape[2]} pixels: use a larger image size")
        count = room // stride + 1
        # A partial last window counts only if it starts inside the image.
        if ceil_mode and room % stride:
            count += count * stride < side + padding
        counts.append(count)
    return counts
