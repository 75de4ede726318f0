"""Build an ONNX graph straight from a blueprint, with no torch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from fedfit_core import blueprint as ops
from fedfit_core.blueprint import IMAGE, Node
from fedfit_core.folding import fold
from fedfit_core.model import Model
from fedfit_export.metadata import INPUT, OUTPUT, ModelInfo, Provenance

# The onnx package defaults to versions that ONNX Runtime refuses. These load from 1.14 on.
_OPSET = 17
_IR_VERSION = 8

_PLAIN_ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "hardswish": "HardSwish",
}


def export_onnx(model: Model, provenance: Provenance) -> bytes:
    """One self-contained file: uint8 `image` in, `probabilities` out."""
    folded = fold(model)
    return with_info(build_graph(folded), ModelInfo.of(folded, provenance))


def with_info(graph: ModelProto, info: ModelInfo) -> bytes:
    helper.set_model_props(graph, info.to_properties())
    return bytes(graph.SerializeToString())


def value_name(node: str) -> str:
    """The graph's name for a node's output. No node name has a slash, so none can collide."""
    return f"{node}/output"


def build_graph(folded: Model, taps: Sequence[str] = ()) -> ModelProto:
    """With `taps`, the graph ends at those nodes and returns their outputs, in that order."""
    builder = _Builder(folded)
    builder.add_input()
    wanted = set(taps) or {folded.blueprint.head.name}
    needed = []
    for node in reversed(folded.blueprint.nodes):
        if node.name in wanted:
            needed.append(node)
            wanted.update(node.inputs)
    for node in reversed(needed):
        builder.add_node(node)

    shapes = folded.layout.shapes
    outputs = {value_name(tap): shapes[tap] for tap in taps}
    if not taps:
        head = folded.blueprint.head.name
        builder.emit("Softmax", [value_name(head)], OUTPUT, axis=1)
        outputs = {OUTPUT: shapes[head]}
    image_shape: list[str | int] = ["N", *folded.blueprint.image.shape]
    graph = helper.make_graph(
        builder.nodes,
        "fedfit",
        [helper.make_tensor_value_info(INPUT, TensorProto.UINT8, image_shape)],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *shape])
            for name, shape in outputs.items()
        ],
        builder.constants,
    )
    return helper.make_model(
        graph,
        producer_name="fedfit",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )


class _Builder:
    def __init__(self, folded: Model) -> None:
        self._model = folded
        self._shapes = folded.layout.shapes
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def emit(self, op: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [output], name=output, **attributes))
        return output

    def add_input(self) -> None:
        image = self._model.blueprint.image
        offset = self._constant("image/mean", 255 * np.reshape(image.mean, (-1, 1, 1)))
        scale = self._constant("image/scale", 1 / (255 * np.reshape(image.std, (-1, 1, 1))))
        planes = self.emit("Transpose", [INPUT], "image/planes", perm=[0, 3, 1, 2])
        floats = self.emit("Cast", [planes], "image/floats", to=TensorProto.FLOAT)
        centred = self.emit("Sub", [floats, offset], "image/centred")
        self.emit("Mul", [centred, scale], value_name(IMAGE))

    def add_node(self, node: Node) -> None:
        inputs, output = [value_name(name) for name in node.inputs], value_name(node.name)
        match node:
            case ops.Conv():
                inputs += self._tensors(node, "weight", "bias")
                window = self._window(node)
                self.emit(
                    "Conv", inputs, output, dilations=node.dilation, group=node.groups, **window
                )
            case ops.Linear():
                self.emit("Gemm", inputs + self._tensors(node, "weight", "bias"), output, transB=1)
            case ops.BatchNorm():
                inputs += self._tensors(node, "gain", "bias", "mean", "variance")
                self.emit("BatchNormalization", inputs, output, epsilon=node.epsilon)
            case ops.Activation():
                self._add_activation(node, inputs[0], output)
            case ops.MaxPool():
                self.emit("MaxPool", inputs, output, **self._window(node))
            case ops.AveragePool():
                self.emit("AveragePool", inputs, output, count_include_pad=1, **self._window(node))
            case ops.GlobalPool():
                self.emit("GlobalAveragePool", inputs, output)
            case ops.Flatten():
                self.emit("Flatten", inputs, output)
            case ops.Dropout():
                self.emit("Identity", inputs, output)
            case ops.Add():
                self.emit("Add", inputs, output)
            case ops.Multiply():
                self.emit("Mul", inputs, output)
            case ops.Concat():
                self.emit("Concat", inputs, output, axis=1)

    def _add_activation(self, node: ops.Activation, source: str, output: str) -> None:
        def constant(role: str, value: float) -> str:
            return self._constant(f"{node.name}/{role}", value)

        match node.function:
            case "relu6":
                self.emit("Clip", [source, constant("low", 0), constant("high", 6)], output)
            case "hardsigmoid":
                self.emit("HardSigmoid", [source], output, alpha=1 / 6, beta=0.5)
            case "silu":
                gate = self.emit("Sigmoid", [source], f"{node.name}/gate")
                self.emit("Mul", [source, gate], output)
            case "gelu":
                value = self.emit("Div", [source, constant("root", math.sqrt(2))], f"{node.name}/z")
                value = self.emit("Erf", [value], f"{node.name}/erf")
                value = self.emit("Add", [value, constant("one", 1)], f"{node.name}/sum")
                value = self.emit("Mul", [source, value], f"{node.name}/double")
                self.emit("Mul", [value, constant("half", 0.5)], output)
            case _:
                self.emit(_PLAIN_ACTIVATIONS[node.function], [source], output)

    def _window(self, node: ops.Conv | ops.MaxPool | ops.AveragePool) -> dict[str, Any]:
        after = list(node.padding)
        if isinstance(node, ops.MaxPool):
            # Runtimes disagree on ceil_mode's last window; explicit padding means one thing.
            sides, counts = self._shapes[node.inputs[0]][1:], self._shapes[node.name][1:]
            for axis in (0, 1):
                reach = (counts[axis] - 1) * node.stride[axis] + node.kernel[axis]
                after[axis] = max(after[axis], reach - sides[axis] - node.padding[axis])
        return {
            "kernel_shape": node.kernel,
            "strides": node.stride,
            "pads": [*node.padding, *after],
        }

    def _tensors(self, node: Node, *roles: str) -> list[str]:
        names = [f"{node.name}.{role}" for role in roles]
        return [self._constant(name, self._model.weights[name]) for name in names]

    def _constant(self, name: str, values: ArrayLike) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name
