"""A blueprint's forward pass in training, written on a tape."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.engines.onnx.convolutions import Map, convolve, line_by_line, standardised
from edge_sdk.engines.onnx.tape import NO_ROW, Tape, Value
from fedfit_core.model import operations as ops
from fedfit_core.model.blueprint import Blueprint, Node, layout_of
from fedfit_core.model.layers import BatchNorm, Conv, GroupNorm, LayerNorm, Linear, PRelu
from fedfit_core.model.operations import IMAGE, Activation
from fedfit_core.model.tensors import WEIGHT, Shape
from fedfit_core.model.transformer import Transformer
from fedfit_core.support.errors import InputError
from fedfit_export.graph import value_name

FILTER_AXES = (2, 3, 1, 0)
"""The engine holds filters as height x width x inputs x outputs."""

# A ramp this steep is a step, in one pass where a comparison and a cast take two.
_STEEP = 1e30


class Forward:
    """Its inputs are named after the tensors, and after the nodes whose outputs are `given`."""

    def __init__(
        self,
        tape: Tape,
        blueprint: Blueprint,
        samples: int,
        given: frozenset[str],
        output_scales: Mapping[str, float],
    ) -> None:
        self._tape, self._blueprint, self._samples = tape, blueprint, samples
        self._layout, self._output_scales = layout_of(blueprint), output_scales
        self.dropouts: list[tuple[Value, float]] = []
        """Each mask, which is an input too, and the share that it drops."""
        self.statistics: dict[str, Value] = {}
        """Of this batch, by the name of the running tensor."""
        self._late_biases: dict[str, Value] = {}
        readers = Counter(name for node in blueprint.nodes for name in node.inputs)
        pools = (node.inputs[0] for node in blueprint.nodes if isinstance(node, ops.MaxPool))
        self._only_pooled = {name for name in pools if readers[name] == 1}
        convolutions = {node.name for node in blueprint.nodes if isinstance(node, Conv)} - given
        self._absorbed = {
            node.inputs[0]: node
            for node in blueprint.norms
            if not node.collects_statistics and readers[node.inputs[0]] == 1
            if node.inputs[0] in convolutions
        }
        """Fixed norms, by the layer whose filters they scale. That saves passes over the map."""
        maps: dict[str, Map] = {}
        for node in blueprint.nodes:
            if node.name not in given:
                maps |= {name: self._input(name) for name in set(node.inputs) - maps.keys()}
                maps[node.name] = self._run(node, [maps[name] for name in node.inputs])
        self.logits = tape.reshape(maps[blueprint.head.name].matrix, samples, -1)

    def _input(self, name: str) -> Map:
        tape, samples, (channels, *sides) = self._tape, self._samples, self._layout.shapes[name]
        places = line_by_line(tuple(sides or (1, 1)))
        if name != IMAGE or self._blueprint.image.has_front_end:
            given = tape.input(value_name(name), (samples, channels, *sides))
            return Map(tape.transpose(tape.reshape(given, -1, places.size), 1, 0), places, samples)
        image = self._blueprint.image
        pixels = tape.reshape(tape.input(IMAGE, (samples, *image.shape), "uint8"), samples, -1)
        by_channel = line_by_line((places.size, channels)).T
        planes = tape.reshape(tape.rows(tape.transpose(pixels, 1, 0), by_channel), channels, -1)
        mean, deviation = (255 * np.reshape(values, (-1, 1)) for values in (image.mean, image.std))
        centred = tape.raw("Sub", tape.raw("Cast", planes, to=1), tape.constant(mean))
        planes = tape.raw("Mul", centred, tape.constant(1 / deviation))
        return Map.of_planes(tape, tape.reshape(planes, channels, -1, samples), places)

    def _run(self, node: Node, inputs: list[Map]) -> Map:
        tape, x, sides = self._tape, inputs[0], self._layout.shapes[node.name][1:]
        match node:
            case Conv() | Linear():
                return self._layer(node, x, sides)
            case BatchNorm():
                return x if node.inputs[0] in self._absorbed else self._norm(node, x)
            case GroupNorm() | LayerNorm():
                gain = x.for_each_sample(tape, self._tensor(node, "gain"))
                scaled = tape.multiply(_normalised(tape, node, x), gain)
                return _plus(tape, x.holding(scaled), self._tensor(node, "bias"))
            case PRelu():
                above = activate(tape, ops.Activation(name=node.name, inputs=node.inputs), x.matrix)
                below = tape.add(x.matrix, tape.scale(above, -1))
                slope = x.for_each_sample(tape, self._tensor(node, "slope"))
                return x.holding(tape.add(above, tape.multiply(below, slope)))
            case ops.Pad():
                margins = tuple(zip(node.before, node.after, strict=True))
                table = np.pad(x.places, margins, constant_values=NO_ROW)
                return Map(tape.rows(x.matrix, table), line_by_line(sides), x.samples)
            case ops.Select():
                planes = tape.transpose(tape.reshape(x.matrix, -1, x.channels), 1, 0)
                chosen = tape.transpose(tape.rows(planes, np.array(node.indices)), 1, 0)
                return x.holding(tape.reshape(chosen, x.places.size, -1))
            case ops.Activation():
                return x.holding(activate(tape, node, x.matrix))
            case ops.MaxPool():
                pooled, bias = (
                    _max_pool(tape, node, x, sides),
                    self._late_biases.get(node.inputs[0]),
                )
                return _plus(tape, pooled, bias) if bias else pooled
            case ops.AveragePool():
                window = (x.places.shape, sides, node.kernel, node.stride, node.padding)
                return x.resampled(tape, *map(_averaging, *window))
            case ops.Resize():
                return x.resampled(tape, *map(_interpolating, x.places.shape, sides))
            case ops.GlobalPool():
                return Map.flat(tape, tape.scale(tape.sum(x.matrix), 1 / x.places.size), x.samples)
            case ops.Flatten() if x.places.size > 1:
                return Map.flat(tape, tape.transpose(x.arranged(tape), 1, 0), x.samples)
            case ops.Dropout() if node.rate:
                self.dropouts.append((tape.input(f"{node.name}/mask", x.matrix.shape), node.rate))
                return x.holding(tape.multiply(x.matrix, self.dropouts[-1][0]))
            case ops.Flatten() | ops.Unflatten() | ops.Dropout():
                return x
            case ops.Add() | ops.Multiply():
                x, other = sorted(inputs, key=lambda one: -one.places.size)
                matrix = other.arranged(tape, x.places) if other.places.size > 1 else other.matrix
                combine = tape.add if isinstance(node, ops.Add) else tape.multiply
                return x.holding(combine(x.matrix, matrix))
            case ops.Concat():
                parts = [
                    tape.reshape(one.arranged(tape, x.places), -1, one.channels) for one in inputs
                ]
                return x.holding(tape.reshape(tape.join(parts), x.places.size, -1))
            case Transformer():
                raise InputError("a teacher cannot be trained")

    def _layer(self, node: Conv | Linear, x: Map, sides: Shape) -> Map:
        tape, scale = self._tape, self._output_scales.get(node.name, 1)
        weight, bias = self._tensor(node, "weight"), None
        if isinstance(node, Conv) and node.standardised:
            weight = standardised(tape, weight, self._tensor(node, "gain"))
        weight = tape.scale(weight, scale)
        if node.bias:
            bias = tape.reshape(tape.scale(self._tensor(node, "bias"), scale), 1, -1)
        if norm := self._absorbed.get(node.name):
            factor, shift = self._fixed_scaling(norm)
            columns = tape.multiply(tape.reshape(weight, -1, node.channels), factor)
            weight = tape.reshape(columns, *weight.shape)
            bias = tape.add(tape.multiply(bias, factor), shift) if bias else shift
        if isinstance(node, Linear):
            rows = tape.reshape(x.matrix, x.samples, -1)
            y = Map.flat(tape, tape.product(rows, weight, flip_b=True), x.samples)
        else:
            y = convolve(tape, node, x, weight, sides)
        if bias is None:
            return y
        if node.name not in self._only_pooled:
            return _plus(tape, y, bias)
        # It changes no maximum, and after the pool there are fewer pixels to add it to.
        self._late_biases[node.name] = bias
        return y

    def _norm(self, node: BatchNorm, x: Map) -> Map:
        tape = self._tape
        if node.collects_statistics:
            mean, count = x.channel_means(tape, x.matrix), x.places.size * x.samples
            x = _plus(tape, x, tape.scale(mean, -1))
            squares = tape.sum_of_squares(x.matrix)
            variance = tape.scale(x.channel_means(tape, squares), 1 / x.places.size)
            self.statistics[f"{node.name}.mean"] = mean
            self.statistics[f"{node.name}.variance"] = tape.raw(
                "Mul", variance, count / (count - 1)
            )
            gain, bias = self._rows(node, "gain", "bias")
            factor = tape.multiply(gain, tape.inverse_root(variance, node.epsilon))
        else:
            factor, bias = self._fixed_scaling(node)
        return _plus(
            tape, x.holding(tape.multiply(x.matrix, x.for_each_sample(tape, factor))), bias
        )

    def _fixed_scaling(self, node: BatchNorm) -> tuple[Value, Value]:
        """The factor, and what is then added."""
        tape = self._tape
        gain, bias, mean, variance = self._rows(node, "gain", "bias", "mean", "variance")
        factor = tape.multiply(gain, tape.inverse_root(variance, node.epsilon))
        return factor, tape.add(bias, tape.multiply(tape.scale(mean, -1), factor))

    def _rows(self, node: Node, *roles: str) -> list[Value]:
        return [self._tape.reshape(self._tensor(node, role), 1, -1) for role in roles]

    def _tensor(self, node: Node, role: str) -> Value:
        spec = self._layout.tensors[name := f"{node.name}.{role}"]
        shape = spec.shape(self._layout.widths)
        shape = tuple(shape[axis] for axis in FILTER_AXES) if spec.kernel else shape
        learns = spec.kind == WEIGHT and not spec.frozen
        return self._tape.input(name, shape, learns=learns)


def _plus(tape: Tape, x: Map, by_channel: Value) -> Map:
    return x.holding(tape.add(x.matrix, x.for_each_sample(tape, by_channel)))


def _normalised(tape: Tape, node: GroupNorm | LayerNorm, x: Map) -> Value:
    """The values that share their statistics lie along the first and the last of three axes."""
    if isinstance(node, GroupNorm):
        values = tape.reshape(x.matrix, x.places.size, x.samples * node.groups_in(x.channels), -1)
    else:
        values = tape.reshape(x.matrix, 1, -1, x.channels)

    def mean(each: Value) -> Value:
        return tape.scale(tape.sum(tape.sum(each), axis=2), each.shape[1] / each.size)

    centred = tape.add(values, tape.scale(mean(values), -1))
    factor = tape.inverse_root(mean(tape.multiply(centred, centred)), node.epsilon)
    return tape.reshape(tape.multiply(centred, factor), *x.matrix.shape)


def _max_pool(tape: Tape, node: ops.MaxPool, x: Map, sides: Shape) -> Map:
    taps = x.taps(node, sides)
    order = np.argsort(taps[0], kind="stable")
    taps, places = taps[:, order], np.argsort(order).reshape(sides)
    if x.planes and np.array_equal(taps.ravel(), np.arange(x.places.size)):
        best = _largest(tape, tape.reshape(x.planes, x.channels, len(taps), -1))
        return Map.of_planes(tape, tape.reshape(best, x.channels, -1, x.samples), places)
    best = _largest(tape, tape.reshape(tape.rows(x.matrix, taps), 1, len(taps), -1))
    return Map(tape.reshape(best, places.size, -1), places, x.samples)


def _largest(tape: Tape, rivals: Value) -> Value:
    """Along the middle of three axes."""
    best = tape.raw("ReduceMax", rivals, shape=(rivals.shape[0], 1, rivals.shape[2]), axes=[1])
    has_won = tape.raw("Equal", rivals, best)

    def towards_rivals(dy: Value) -> Value:
        """Winners share it. A flat background has ties everywhere."""
        winners = tape.raw("Cast", has_won, to=1)
        return tape.multiply(winners, tape.raw("Div", dy, tape.sum(winners, axis=1)))

    return tape.record(best, (rivals, towards_rivals))


def _averaging(side: int, count: int, kernel: int, stride: int, padding: int) -> NDArray[Any]:
    offsets = np.arange(side) - (np.arange(count) * stride - padding)[:, None]
    return ((offsets >= 0) & (offsets < kernel)) / kernel


def _interpolating(side: int, count: int) -> NDArray[Any]:
    centres = ((np.arange(count) + 0.5) * side / count - 0.5).clip(0, side - 1)
    return np.asarray((1 - np.abs(np.arange(side) - centres[:, None])).clip(0))


def activate(tape: Tape, node: Activation, x: Value) -> Value:
    y, slope = _with_slope(tape, node, x)
    return tape.record(y, (x, lambda dy: tape.raw("Mul", dy, slope())))


def _with_slope(tape: Tape, node: Activation, x: Value) -> tuple[Value, Callable[[], Value]]:
    """The slope is written only if it is needed, and then as late as it can be."""
    raw = tape.raw

    def is_positive(value: Value) -> Value:
        return raw("HardSigmoid", value, alpha=_STEEP, beta=0.0)

    def is_between(value: Value, top: float) -> Value:
        return is_positive(raw("Min", value, raw("Sub", top, value)))

    def one_less_square(value: Value) -> Value:
        return raw("Sub", 1, raw("Mul", value, value))

    def gated(gate: Value, gates_slope: Callable[[], Value]) -> tuple[Value, Callable[[], Value]]:
        return raw("Mul", x, gate), lambda: raw("Add", gate, raw("Mul", x, gates_slope()))

    def swish_slope() -> Value:
        """The gate is made again, which saves keeping it."""
        inside = raw("HardSigmoid", raw("Abs", x), alpha=-_STEEP, beta=3 * _STEEP)
        within = raw("Mul", raw("Mul", x, inside), 1 / 6)
        return raw("Add", raw("HardSigmoid", x, alpha=1 / 6, beta=0.5), within)

    def bell() -> Value:
        exponential = raw("Exp", raw("Mul", raw("Mul", x, x), -0.5))
        return raw("Mul", exponential, 1 / math.sqrt(2 * math.pi))

    match node.function:
        case "relu":
            return (y := raw("Relu", x)), lambda: is_positive(y)
        case "relu6":
            return (y := raw("Clip", x, 0, 6)), lambda: is_between(y, 6)
        case "leaky_relu":
            y = raw("LeakyRelu", x, alpha=float(node.slope))
            return y, lambda: raw("Add", raw("Mul", is_positive(x), 1 - node.slope), node.slope)
        case "elu":
            return (y := raw("Elu", x)), lambda: raw("Min", raw("Add", y, 1), 1)
        case "sigmoid":
            return (y := raw("Sigmoid", x)), lambda: raw("Mul", y, raw("Sub", 1, y))
        case "tanh":
            return (y := raw("Tanh", x)), lambda: one_less_square(y)
        case "hardsigmoid":
            y = raw("HardSigmoid", x, alpha=1 / 6, beta=0.5)
            return y, lambda: raw("Mul", is_between(y, 1), 1 / 6)
        case "hardswish":
            return raw("Mul", x, raw("HardSigmoid", x, alpha=1 / 6, beta=0.5)), swish_slope
        case "silu":
            return gated(y := raw("Sigmoid", x), lambda: raw("Mul", y, raw("Sub", 1, y)))
        case "gelu":
            error = raw("Erf", raw("Mul", x, math.sqrt(0.5)))
            return gated(raw("Mul", raw("Add", error, 1), 0.5), bell)
        case "mish":
            y = raw("Tanh", raw("Softplus", x))
            return gated(y, lambda: raw("Mul", one_less_square(y), raw("Sigmoid", x)))
