"""Each activation, with its derivative."""

import math
from collections.abc import Callable

from edge_sdk.engines.onnx.tape import Tape, Value
from fedfit_core.model.operations import Activation

# A ramp this steep is a step, in one pass where a comparison and a cast take two.
_STEEP = 1e30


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
        case "hardsigmoid" | "hardswish":
            y = raw("HardSigmoid", x, alpha=1 / 6, beta=0.5)
            ramp = y, lambda: raw("Mul", is_between(y, 1), 1 / 6)
            return ramp if node.function == "hardsigmoid" else gated(*ramp)
        case "silu":
            return gated(y := raw("Sigmoid", x), lambda: raw("Mul", y, raw("Sub", 1, y)))
        case "gelu":
            error = raw("Erf", raw("Mul", x, math.sqrt(0.5)))
            return gated(raw("Mul", raw("Add", error, 1), 0.5), bell)
        case "mish":
            y = raw("Tanh", raw("Softplus", x))
            return gated(y, lambda: raw("Mul", one_less_square(y), raw("Sigmoid", x)))
