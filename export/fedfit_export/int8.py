"""Static int8 quantisation, calibrated on the samples at hand.

This writes the standard QuantizeLinear and DequantizeLinear pairs itself. ONNX Runtime's
quantiser needs 30 MB more, and calibrates on every core whatever the budget.
"""

import platform
from collections import Counter
from collections.abc import Collection

import numpy as np

from fedfit_core.model import operations as ops
from fedfit_core.model.blueprint import Model, Node
from fedfit_core.model.layers import Conv, Linear
from fedfit_core.model.operations import IMAGE
from fedfit_export.graph import Batches, GraphBuilder, read_intermediates, value_name
from fedfit_export.metadata import ModelInfo, Provenance

Range = tuple[float, float]

_SMALLEST_SCALE = 1e-8
_LARGEST_BIAS = 2**30


def export_int8(
    folded: Model,
    provenance: Provenance,
    samples: Batches,
    *,
    cpu_features: Collection[str],
    threads: int,
) -> bytes:
    """Like `export_onnx`, in the number format that suits this processor.

    The first layer and the head stay in float.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    # Without VNNI, x86 adds products in 16 bits, and full-range weights overflow that.
    saturates = is_x86 and not any("vnni" in feature for feature in cpu_features)
    builder = _QuantisingBuilder(
        folded,
        _shared_ranges(folded, _value_ranges(folded, samples, threads)),
        activation_type=np.uint8 if is_x86 else np.int8,
        largest_weight=63 if saturates else 127,
    )
    info = ModelInfo.of(folded, provenance.model_copy(update={"precision": "int8"}))
    return builder.build(properties=info.to_properties())


def _value_ranges(folded: Model, samples: Batches, threads: int) -> dict[str, Range]:
    """What each node outputs, widened to hold zero, which padding needs."""
    nodes = [node.name for node in folded.blueprint.nodes[:-1]]
    lowest, highest = np.zeros((2, len(nodes)))
    for values in read_intermediates(folded, nodes, samples, threads):
        lowest = np.minimum(lowest, [value.min() for value in values])
        highest = np.maximum(highest, [value.max() for value in values])
    return dict(zip(nodes, zip(lowest.tolist(), highest.tolist(), strict=True), strict=True))


def _is_clamp(node: Node) -> bool:
    return isinstance(node, ops.Activation) and node.function in ("relu", "relu6")


def _shared_ranges(folded: Model, ranges: dict[str, Range]) -> dict[str, Range]:
    """Give a layer the range of the pooling and ReLU after it: it need not resolve what they drop.

    The ReLU then comes free with the rounding, and the pooling runs on the integers.
    """
    nodes = folded.blueprint.nodes[:-1]
    readers = Counter(name for node in folded.blueprint.nodes for name in node.inputs)
    followers = {
        node.inputs[0]: node.name
        for node in nodes
        if (_is_clamp(node) or isinstance(node, ops.MaxPool)) and readers[node.inputs[0]] == 1
    }
    for source, follower in reversed(followers.items()):
        if source != IMAGE:
            ranges[source] = ranges[follower]
    for node in nodes:
        # Integer kernels are slow on the image's few channels, so rounding starts after them.
        if node.name in followers and not any(name in ranges for name in node.inputs):
            del ranges[node.name]
        elif isinstance(node, ops.MaxPool | ops.Flatten) and node.inputs[0] in ranges:
            ranges[node.name] = ranges[node.inputs[0]]
    return ranges


class _QuantisingBuilder(GraphBuilder):
    def __init__(
        self,
        folded: Model,
        ranges: dict[str, Range],
        activation_type: type[np.uint8 | np.int8],
        largest_weight: int,
    ) -> None:
        super().__init__(folded)
        self._ranges = ranges
        self._activation_type, self._largest_weight = activation_type, largest_weight

    def add_node(self, node: Node, output: str) -> None:
        if node.name not in self._ranges:
            super().add_node(node, output)
        elif _is_clamp(node) and self._ranges[node.name] == self._ranges.get(node.inputs[0]):
            self.emit("Identity", [value_name(node.inputs[0])], output)
        else:
            super().add_node(node, f"{node.name}/exact")
            self._round(node.name, output)

    def layer_tensors(self, node: Conv | Linear) -> list[str]:
        if not {node.name, *node.inputs} <= self._ranges.keys():
            return super().layer_tensors(node)
        weight, bias = (self.model.weights[f"{node.name}.{role}"] for role in ("weight", "bias"))
        input_scale = self._scale(node.inputs[0])
        rows = weight.reshape(len(weight), -1)
        # A nearly dead filter needs a coarser scale, or its bias would not fit 32 bits.
        scales = np.maximum(
            np.abs(rows).max(axis=1) / self._largest_weight,
            np.abs(bias) / (input_scale * _LARGEST_BIAS),
        ).clip(_SMALLEST_SCALE)
        levels = np.rint(rows / scales[:, None]).astype(np.int8).reshape(weight.shape)
        bias_scales = scales * input_scale
        bias_levels = np.rint(bias / bias_scales).astype(np.int32)
        weight_name, bias_name = f"{node.name}.weight", f"{node.name}.bias"
        weight_parts = [
            self.constant(weight_name, levels, np.int8),
            self.constant(f"{weight_name}/scale", scales),
            self.constant(f"{weight_name}/zero", np.zeros(len(scales)), np.int8),
        ]
        bias_parts = [
            self.constant(bias_name, bias_levels, np.int32),
            self.constant(f"{bias_name}/scale", bias_scales),
        ]
        return [
            self.emit("DequantizeLinear", parts, f"{parts[0]}/real", axis=0)
            for parts in (weight_parts, bias_parts)
        ]

    def _scale(self, name: str) -> float:
        low, high = self._ranges[name]
        return max(float(high - low) / 255, _SMALLEST_SCALE)

    def _round(self, name: str, output: str) -> None:
        scale, integer = self._scale(name), self._activation_type
        zero = np.iinfo(integer).min + round(-self._ranges[name][0] / scale)
        grid = [self.constant(f"{name}/step", scale), self.constant(f"{name}/zero", zero, integer)]
        levels = self.emit("QuantizeLinear", [f"{name}/exact", *grid], f"{name}/levels")
        self.emit("DequantizeLinear", [levels, *grid], output)
