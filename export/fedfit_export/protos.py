"""ONNX's protobuf messages, without the rest of the onnx package.

Importing all of onnx costs the worker 15 MB and most of a second, for operator schemas and
number types that writing a graph does not need.
"""

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray


@cache
def messages() -> Any:
    """On first use, as an app that only predicts needs none."""
    # Not by the import path, where an app's own onnx.py would come first.
    path = str(importlib.metadata.distribution("onnx").locate_file("onnx/onnx_ml_pb2.py"))
    spec: Any = importlib.util.spec_from_file_location("onnx_pb", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# Old enough to load in ONNX Runtime from 1.14 on.
_OPSET = 17
_IR_VERSION = 8

_ELEMENT_TYPES = {
    "float32": "FLOAT",
    "uint8": "UINT8",
    "int8": "INT8",
    "int32": "INT32",
    "int64": "INT64",
}


def new_model() -> Any:
    file = messages().ModelProto(producer_name="fedfit", ir_version=_IR_VERSION)
    file.opset_import.add(domain="", version=_OPSET)
    file.graph.name = "fedfit"
    return file


def element_type(dtype: str) -> int:
    return int(messages().TensorProto.DataType.Value(_ELEMENT_TYPES[dtype]))


def add_tensor(graph: Any, name: str, values: NDArray[Any]) -> None:
    graph.initializer.add(
        name=name,
        dims=values.shape,
        data_type=element_type(values.dtype.name),
        raw_data=np.asarray(values, values.dtype.newbyteorder("<")).tobytes(),
    )


def read_tensor(tensor: Any) -> NDArray[Any]:
    (dtype,) = (name for name in _ELEMENT_TYPES if element_type(name) == tensor.data_type)
    return np.frombuffer(tensor.raw_data, np.dtype(dtype).newbyteorder("<")).reshape(tensor.dims)


def add_value(values: Any, name: str, dtype: str, shape: Sequence[int | str]) -> None:
    """Declare a graph's input or output. A length that is a name is free."""
    tensor = values.add(name=name).type.tensor_type
    tensor.elem_type = element_type(dtype)
    for length in shape:
        tensor.shape.dim.add(**{"dim_param" if isinstance(length, str) else "dim_value": length})


def add_batched_value(values: Any, name: str, dtype: str, shape: Sequence[int | str]) -> None:
    add_value(values, name, dtype, ("N", *shape))


def add_operation(
    graph: Any,
    op: str,
    inputs: Sequence[str],
    output: str,
    **attributes: float | str | Sequence[int],
) -> None:
    node, kinds = (
        graph.node.add(op_type=op, input=inputs, output=[output]),
        messages().AttributeProto,
    )
    for name, value in attributes.items():
        if isinstance(value, int):
            node.attribute.add(name=name, type=kinds.INT, i=value)
        elif isinstance(value, str):
            node.attribute.add(name=name, type=kinds.STRING, s=value.encode())
        elif isinstance(value, float):
            node.attribute.add(name=name, type=kinds.FLOAT, f=value)
        else:
            node.attribute.add(name=name, type=kinds.INTS, ints=value)
