"""Build an ONNX graph from a blueprint, with no torch: to export, or to read its inner values."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model import operations as ops
from fedfit_core.model.blueprint import Model, Node, initial_model
from fedfit_core.model.folding import fold
from fedfit_core.model.layers import BatchNorm, Conv, GroupNorm, LayerNorm, Linear, PRelu
from fedfit_core.model.operations import IMAGE
from fedfit_core.model.tensors import Array
from fedfit_core.model.transformer import TEACHER, Transformer
from fedfit_export import protos
from fedfit_export.inputs import modality_of
from fedfit_export.inputs.samples import Samples
from fedfit_export.metadata import INPUT, OUTPUT, ModelInfo, Provenance
from fedfit_export.runtime import open_session

_PLAIN_ACTIVATIONS = {
    "relu": "Relu",
    "elu": "Elu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "hardswish": "HardSwish",
}

# A batch's activations stay near 1 MB, whatever the model and image size.
_VALUES_PER_BATCH = 250_000


def export_onnx(model: Model, provenance: Provenance) -> bytes:
    """Raw `image` in, `probabilities` out. It stands alone, unless the model has a teacher."""
    folded = fold(model)
    return GraphBuilder(folded).build(properties=ModelInfo.of(folded, provenance).to_properties())


def value_name(node: str) -> str:
    """The graph's name for a node's output. No node name has a slash, so none can collide."""
    return f"{node}/output"


class GraphBuilder:
    """Builds one graph, from a folded model."""

    def __init__(self, folded: Model) -> None:
        self.model = folded
        self._shapes = folded.layout.shapes
        self._file = protos.new_model()
        self._graph = self._file.graph

    def build(
        self, outputs: Sequence[str] = (), properties: Mapping[str, str] | None = None
    ) -> bytes:
        """With `outputs`, the graph ends at those nodes and returns their values in order."""
        blueprint, graph = self.model.blueprint, self._graph
        head = blueprint.head.name
        wanted, needed = set(outputs) or {head}, []
        for node in reversed(blueprint.nodes):
            if node.name in wanted:
                needed.append(node)
                wanted.update(node.inputs)
        protos.add_batched_value(graph.input, INPUT, blueprint.image.dtype, blueprint.image.shape)
        modality_of(blueprint.image).add_front_end(graph, blueprint.image, value_name(IMAGE))
        for node in reversed(needed):
            self.add_node(node, value_name(node.name))
        for name in outputs:
            protos.add_batched_value(graph.output, value_name(name), "float32", self._shapes[name])
        if not outputs:
            self.emit("Softmax", [value_name(head)], OUTPUT, axis=1)
            protos.add_batched_value(graph.output, OUTPUT, "float32", self._shapes[head])
        for key, value in (properties or {}).items():
            self._file.metadata_props.add(key=key, value=value)
        return bytes(self._file.SerializeToString())

    def emit(self, op: str, inputs: list[str], output: str, **attributes: Any) -> str:
        protos.add_operation(self._graph, op, inputs, output, **attributes)
        return output

    def constant(self, name: str, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        protos.add_tensor(self._graph, name, np.asarray(values, dtype))
        return name

    def layer_tensors(self, node: Conv | Linear) -> list[str]:
        return self._tensors(node, "weight", "bias")

    def add_node(self, node: Node, output: str) -> None:
        inputs = [value_name(name) for name in node.inputs]
        match node:
            case Conv():
                inputs += self.layer_tensors(node)
                window = self._window(node)
                self.emit(
                    "Conv", inputs, output, dilations=node.dilation, group=node.groups, **window
                )
            case Linear():
                self.emit("Gemm", inputs + self.layer_tensors(node), output, transB=1)
            case BatchNorm():
                inputs += self._tensors(node, "gain", "bias", "mean", "variance")
                self.emit("BatchNormalization", inputs, output, epsilon=node.epsilon)
            case GroupNorm():
                self._add_group_norm(node, inputs[0], output)
            case LayerNorm():
                self._add_layer_norm(node, inputs[0], output)
            case PRelu():
                self.emit("PRelu", [*inputs, self._by_channel(node, "slope")], output)
            case Transformer():
                protos.add_batched_value(
                    self._graph.input, TEACHER, "float32", self._shapes[TEACHER]
                )
                self.emit("Identity", [TEACHER], output)
            case ops.Pad():
                self._add_pad(node, inputs[0], output)
            case ops.Select():
                indices = self.constant(f"{node.name}/indices", node.indices, np.int64)
                self.emit("Gather", [*inputs, indices], output, axis=1)
            case ops.Activation():
                self._add_activation(node, inputs[0], output)
            case ops.MaxPool():
                self.emit("MaxPool", inputs, output, **self._window(node))
            case ops.AveragePool():
                self.emit("AveragePool", inputs, output, count_include_pad=1, **self._window(node))
            case ops.GlobalPool():
                self.emit("GlobalAveragePool", inputs, output)
            case ops.Resize():
                # Some runtimes round a scale down to one pixel fewer, so the size is spelled out.
                lead = self.emit("Shape", inputs, f"{node.name}/lead", end=2)
                sides = self.constant(f"{node.name}/sides", node.size, np.int64)
                size = self.emit("Concat", [lead, sides], f"{node.name}/size", axis=0)
                self.emit("Resize", [*inputs, "", "", size], output, mode="linear")
            case ops.Flatten():
                self.emit("Flatten", inputs, output)
            case ops.Unflatten():
                axes = self.constant(f"{node.name}/axes", [2, 3], np.int64)
                self.emit("Unsqueeze", [*inputs, axes], output)
            case ops.Dropout():
                self.emit("Identity", inputs, output)
            case ops.Add():
                self.emit("Add", inputs, output)
            case ops.Multiply():
                self.emit("Mul", inputs, output)
            case ops.Concat():
                self.emit("Concat", inputs, output, axis=1)

    def _add_group_norm(self, node: GroupNorm, source: str, output: str) -> None:
        """This opset has none, so each group is passed off as one channel of an instance norm."""
        name, shape = node.name, self._shapes[node.name]
        groups = node.groups_in(shape[0])
        sizes = self.constant(f"{name}/by_group", (0, groups, -1), np.int64)
        value = self.emit("Reshape", [source, sizes], f"{name}/groups")
        idle = [self.constant(f"{name}/all_{one}", np.full(groups, one)) for one in (1, 0)]
        value = self.emit(
            "InstanceNormalization", [value, *idle], f"{name}/normal", epsilon=node.epsilon
        )
        sizes = self.constant(f"{name}/by_channel", (0, *shape), np.int64)
        value = self.emit("Reshape", [value, sizes], f"{name}/channels")
        value = self.emit("Mul", [value, self._by_channel(node, "gain")], f"{name}/scaled")
        self.emit("Add", [value, self._by_channel(node, "bias")], output)

    def _add_layer_norm(self, node: LayerNorm, source: str, output: str) -> None:
        name, tensors = node.name, self._tensors(node, "gain", "bias")
        if len(self._shapes[name]) == 1:
            self.emit("LayerNormalization", [source, *tensors], output, epsilon=node.epsilon)
            return
        value = self.emit("Transpose", [source], f"{name}/pixels", perm=[0, 2, 3, 1])
        value = self.emit(
            "LayerNormalization", [value, *tensors], f"{name}/normal", epsilon=node.epsilon
        )
        self.emit("Transpose", [value], output, perm=[0, 3, 1, 2])

    def _by_channel(self, node: Node, role: str) -> str:
        """Stored flat, as it is read back, and shaped to broadcast over the pixels."""
        shape = self._shapes[node.name]
        sizes = self.constant(f"{node.name}/{role}_shape", (shape[0], 1, 1)[: len(shape)], np.int64)
        return self.emit("Reshape", [*self._tensors(node, role), sizes], f"{node.name}/{role}")

    def _add_pad(self, node: ops.Pad, source: str, output: str) -> None:
        pads = (0, 0, *node.before, 0, 0, *node.after)
        inputs = [source, self.constant(f"{node.name}/pads", pads, np.int64)]
        nodes = self.model.blueprint.nodes
        if any(isinstance(one, ops.MaxPool) and node.name in one.inputs for one in nodes):
            # ONNX Runtime 1.22 merges plain zeros into the pool's padding, which never wins.
            inputs.append(self.constant(f"{node.name}/value", -0.0))
        self.emit("Pad", inputs, output)

    def _add_activation(self, node: ops.Activation, source: str, output: str) -> None:
        def constant(role: str, value: float) -> str:
            return self.constant(f"{node.name}/{role}", value)

        match node.function:
            case "relu6":
                self.emit("Clip", [source, constant("low", 0), constant("high", 6)], output)
            case "hardsigmoid":
                # Beta is 0.5 by default. Told so, OpenCV takes a gate for a hard swish.
                self.emit("HardSigmoid", [source], output, alpha=1 / 6)
            case "leaky_relu":
                self.emit("LeakyRelu", [source], output, alpha=float(node.slope))
            case "mish":
                soft = self.emit("Softplus", [source], f"{node.name}/soft")
                self.emit("Mul", [source, self.emit("Tanh", [soft], f"{node.name}/gate")], output)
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

    def _window(self, node: Conv | ops.MaxPool | ops.AveragePool) -> dict[str, Any]:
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
        return [self.constant(name, self.model.weights[name]) for name in names]


def model_in(onnx_file: bytes, spec: FederationSpec) -> tuple[Model, ModelInfo]:
    """The folded model, in float. It may be from before a change of the classes."""
    file = protos.messages().ModelProto.FromString(onnx_file)
    info = ModelInfo.from_properties({entry.key: entry.value for entry in file.metadata_props})
    stored = {tensor.name: protos.read_tensor(tensor) for tensor in file.graph.initializer}
    blueprint = spec.blueprint_at(info.widths).with_classes(len(info.classes))
    empty = fold(initial_model(blueprint, seed=0))

    def in_float(name: str) -> NDArray[Any]:
        scales = stored.get(f"{name}/scale", np.float32(1))
        return np.asarray((stored[name].T * scales).T, np.float32)

    return Model(empty.blueprint, {name: in_float(name) for name in empty.layout.tensors}), info


class Batches(Protocol):
    def batches(self, size: int) -> Iterator[Samples]: ...


def batch_size(model: Model) -> int:
    return max(1, min(32, _VALUES_PER_BATCH // model.layout.activations()))


def open_intermediates(
    folded: Model, nodes: Sequence[str], threads: int
) -> Callable[[Samples], list[Array]]:
    """A function from a batch to the outputs of `nodes`."""
    session = open_session(GraphBuilder(folded).build(outputs=nodes), threads)
    # Copied, as results that a caller keeps would pin the runtime's memory around them.
    return lambda batch: [values.copy() for values in session.run(None, {INPUT: batch})]


def read_intermediates(
    folded: Model, nodes: Sequence[str], samples: Batches, threads: int
) -> Iterator[list[Array]]:
    return map(open_intermediates(folded, nodes, threads), samples.batches(batch_size(folded)))


def read_features(folded: Model, samples: Batches, threads: int) -> Array:
    """What the head reads, with a row for each image."""
    outputs = read_intermediates(folded, folded.blueprint.head.inputs, samples, threads)
    return np.concatenate([values for (values,) in outputs])
