"""Take the weights back out of an ONNX file that fedfit exported."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfit_core.blueprint import Blueprint
from fedfit_core.folding import fold
from fedfit_core.model import Model, initial_model
from fedfit_core.slicing import resize_blueprint
from fedfit_export import protos
from fedfit_export.metadata import ModelInfo


def model_in(onnx_file: bytes, blueprint: Blueprint) -> Model:
    """The folded model, in float. `blueprint` is the federation's."""
    file = protos.messages.ModelProto.FromString(onnx_file)
    info = ModelInfo.from_properties({entry.key: entry.value for entry in file.metadata_props})
    stored = {tensor.name: protos.read_tensor(tensor) for tensor in file.graph.initializer}
    empty = fold(initial_model(resize_blueprint(blueprint, info.widths), seed=0))

    def in_float(name: str) -> NDArray[Any]:
        scales = stored.get(f"{name}/scale", np.float32(1))
        return np.asarray((stored[name].T * scales).T, np.float32)

    return Model(empty.blueprint, {name: in_float(name) for name in empty.weights})
