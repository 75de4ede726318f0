"""Static int8 quantisation, calibrated on the images at hand."""

import platform
from collections.abc import Collection

import numpy as np
from onnx import shape_inference

from fedfit_core.blueprint import IMAGE
from fedfit_core.model import Model
from fedfit_export.graph import build_graph, value_name, with_info
from fedfit_export.metadata import ModelInfo, Provenance
from fedfit_export.runtime import onnxruntime
from fedfit_export.taps import Images, read_taps

_OPERATIONS = (
    *("Conv", "Gemm", "Relu", "Clip", "Add", "Concat"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
)


def export_int8(
    folded: Model,
    provenance: Provenance,
    images: Images,
    *,
    cpu_features: Collection[str],
    threads: int,
) -> bytes:
    """Like `export_onnx`, in the number format that suits this processor. The head stays float."""
    onnxruntime()
    from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import TensorsData

    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    # Without VNNI, x86 adds products in 16 bits, and full-range weights overflow that.
    saturates = is_x86 and not any("vnni" in feature for feature in cpu_features)
    # `quantize_static` would calibrate on every core, whatever the budget.
    ranges = _value_ranges(folded, images, threads)
    graph = build_graph(folded)
    quantiser = QDQQuantizer(
        shape_inference.infer_shapes(graph),
        per_channel=True,
        reduce_range=saturates,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8 if is_x86 else QuantType.QInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[name for name in ranges if name != value_name(IMAGE)],
        nodes_to_exclude=[],
        op_types_to_quantize=list(_OPERATIONS),
        extra_options={},
    )
    quantised = quantiser.quantize_model()
    del quantised.graph.value_info[:]
    info = ModelInfo.of(folded, provenance.model_copy(update={"precision": "int8"}))
    return with_info(quantised, info)


def _value_ranges(folded: Model, images: Images, threads: int) -> dict[str, tuple[object, object]]:
    nodes = [IMAGE, *(node.name for node in folded.blueprint.nodes[:-1])]
    lowest, highest = np.zeros((2, len(nodes)), np.float32)
    for values in read_taps(folded, nodes, images, threads):
        lowest = np.minimum(lowest, [value.min() for value in values])
        highest = np.maximum(highest, [value.max() for value in values])
    return {
        value_name(node): (np.array(low), np.array(high))
        for node, low, high in zip(nodes, lowest, highest, strict=True)
    }
