"""The operations with weights: convolution, linear, the norms and PReLU."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from fedfit_core.model.operations import (
    Extent,
    Margin,
    Operation,
    Unary,
    require_flat,
    window_counts,
)
from fedfit_core.model.tensors import (
    STATISTIC,
    Array,
    Arrays,
    Axis,
    Coupling,
    Segment,
    Shape,
    Spans,
    TensorSpec,
    stretched,
)
from fedfit_core.support.errors import InputError

Channels = Annotated[int, Field(ge=1, le=65_536)]
STANDARDISE_EPSILON = 1e-4
# Roughly restores the variance that pooling and ReLU take away after a unit-norm filter.
_STANDARDISED_GAIN = 1.2


class Weighted(Unary):
    frozen: bool = False
    """Training leaves its weights as they are, and updates leave them out."""

    def _tensor(self, role: str, *axes: Axis, **facts: Any) -> TensorSpec:
        return TensorSpec(self.name, role, axes, **{"frozen": self.frozen, **facts})


class Layer(Weighted):
    """A convolution or a linear layer: each output channel has a row of weights."""

    channels: Channels
    bias: bool = True
    prunable: bool = True

    def couple(self, coupling: Coupling, inputs: list[Spans], source: Shape) -> Spans:
        spans = self._outputs(coupling, inputs[0], source[0])
        if not self.prunable:
            coupling.fix(spans)
        return spans

    def tensors(self, outputs: Axis, inputs: Axis, source: Shape) -> Iterator[TensorSpec]:
        yield from self._weights(outputs, inputs, source)
        if self.bias:
            yield self._tensor("bias", outputs)

    def resized(self, channels: int) -> Self:
        return self.model_copy(update={"channels": channels})

    def fold(self, weights: Arrays, sole_source: Operation | None) -> Self:
        weights.setdefault(f"{self.name}.bias", np.zeros(self.channels, np.float32))
        return self.model_copy(update={"bias": True})

    def _outputs(self, coupling: Coupling, spans: Spans, in_channels: int) -> Spans:
        return coupling.start(self.name, self.channels)

    def _weights(self, outputs: Axis, inputs: Axis, source: Shape) -> Iterator[TensorSpec]:
        yield self._tensor("weight", outputs, inputs, uses=1)


class Conv(Layer):
    """With `standardised`, each filter is centred, scaled to unit norm and multiplied by a gain.

    That uses only the weights that a slice holds, so every slice works without calibration.
    """

    op: Literal["conv"] = "conv"
    kernel: tuple[Extent, Extent]
    stride: tuple[Extent, Extent] = (1, 1)
    padding: tuple[Margin, Margin] = (0, 0)
    dilation: tuple[Extent, Extent] = (1, 1)
    groups: Channels = 1
    standardised: bool = False

    @property
    def couples_channels(self) -> bool:
        return self.groups > 1

    def output_shape(self, inputs: list[Shape]) -> Shape:
        if inputs[0][0] % self.groups or self.channels % self.groups:
            raise InputError(f"has channels that do not divide into {self.groups} groups")
        spans = tuple(d * (k - 1) + 1 for d, k in zip(self.dilation, self.kernel, strict=True))
        return (self.channels, *window_counts(inputs[0], spans, self.stride, self.padding))

    def resized(self, channels: int) -> Self:
        groups = self.groups * channels // self.channels if self.groups > 1 else 1
        return self.model_copy(update={"channels": channels, "groups": groups})

    def fold(self, weights: Arrays, sole_source: Operation | None) -> Self:
        if self.standardised:
            filters, gain = weights[f"{self.name}.weight"], weights.pop(f"{self.name}.gain")
            centred = filters - filters.mean(axis=(1, 2, 3), keepdims=True)
            squares = np.square(centred).sum(axis=(1, 2, 3)) + np.float32(STANDARDISE_EPSILON)
            weights[f"{self.name}.weight"] = _scale_rows(centred, gain / np.sqrt(squares))
        return super().fold(weights, sole_source).model_copy(update={"standardised": False})

    def _outputs(self, coupling: Coupling, spans: Spans, in_channels: int) -> Spans:
        if self.groups == 1:
            return super()._outputs(coupling, spans, in_channels)
        if self.groups == in_channels:
            return stretched(spans, self.channels // in_channels)
        return coupling.in_blocks(spans, self.groups, self.channels)

    def _weights(self, outputs: Axis, inputs: Axis, source: Shape) -> Iterator[TensorSpec]:
        if self.groups > 1:
            inputs = (Segment(None, source[0] // self.groups),)
        pixels = math.prod(self.output_shape([source])[1:])
        yield self._tensor(
            "weight", outputs, inputs, kernel=self.kernel, scale_free=self.standardised, uses=pixels
        )
        if self.standardised:
            yield self._tensor("gain", outputs, start=_STANDARDISED_GAIN)


class Linear(Layer):
    op: Literal["linear"] = "linear"

    def output_shape(self, inputs: list[Shape]) -> Shape:
        require_flat(inputs[0])
        return (self.channels,)


class BatchNorm(Weighted):
    op: Literal["batch_norm"] = "batch_norm"
    epsilon: float = Field(default=1e-5, gt=0)
    momentum: float = Field(default=0.1, ge=0, le=1)
    fixed_statistics: bool = False
    """Training uses the stored mean and variance too, and never changes them."""

    @property
    def collects_statistics(self) -> bool:
        return not (self.fixed_statistics or self.frozen)

    def tensors(self, outputs: Axis, inputs: Axis, source: Shape) -> Iterator[TensorSpec]:
        statistic = {"kind": STATISTIC, "frozen": not self.collects_statistics}
        yield self._tensor("gain", outputs, start=1)
        yield self._tensor("mean", outputs, **statistic)
        yield self._tensor("variance", outputs, start=1, **statistic)
        yield self._tensor("bias", outputs)

    def fold(self, weights: Arrays, sole_source: Operation | None) -> Self | None:
        if not isinstance(sole_source, Layer):
            return self
        gain, bias, mean, variance = (
            weights.pop(f"{self.name}.{role}") for role in ("gain", "bias", "mean", "variance")
        )
        scale, layer = gain / np.sqrt(variance + np.float32(self.epsilon)), sole_source.name
        weights[f"{layer}.weight"] = _scale_rows(weights[f"{layer}.weight"], scale)
        weights[f"{layer}.bias"] = (weights[f"{layer}.bias"] - mean) * scale + bias
        return None


class ImageNorm(Weighted):
    """It takes its statistics from each sample alone, over the channels that a slice holds."""

    epsilon: float = Field(default=1e-5, gt=0)

    @property
    def couples_channels(self) -> bool:
        return True

    def tensors(self, outputs: Axis, inputs: Axis, source: Shape) -> Iterator[TensorSpec]:
        yield self._tensor("gain", outputs, start=1)
        yield self._tensor("bias", outputs)


class LayerNorm(ImageNorm):
    """Over the channels of each pixel."""

    op: Literal["layer_norm"] = "layer_norm"


class GroupNorm(ImageNorm):
    """Over all pixels of so many neighbouring channels, or of all channels."""

    op: Literal["group_norm"] = "group_norm"
    group_size: Channels | None = None

    def groups_in(self, channels: int) -> int:
        return channels // (self.group_size or channels)

    def output_shape(self, inputs: list[Shape]) -> Shape:
        if inputs[0][0] % (self.group_size or 1):
            raise InputError(f"has channels that do not divide into groups of {self.group_size}")
        return inputs[0]

    def couple(self, coupling: Coupling, inputs: list[Spans], source: Shape) -> Spans:
        if self.group_size in (None, 1):
            return inputs[0]
        return coupling.in_blocks(inputs[0], self.groups_in(source[0]), source[0])


class PRelu(Weighted):
    """A leaky ReLU that learns a slope for each channel."""

    op: Literal["prelu"] = "prelu"

    def tensors(self, outputs: Axis, inputs: Axis, source: Shape) -> Iterator[TensorSpec]:
        yield self._tensor("slope", outputs, start=0.25)


def _scale_rows(weight: Array, scale: Array) -> Array:
    return weight * scale.reshape(-1, *(1,) * (weight.ndim - 1))
