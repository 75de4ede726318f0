"""A blueprint and its weights, while a traced model is being translated into them."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from torch import Tensor

from fedfit_core.blueprint import IMAGE, Blueprint, ImageFormat, Node, TaggedNode
from fedfit_core.errors import InputError
from fedfit_core.model import Arrays, Model
from fedfit_core.records import validating
from fedfit_core.shapes import Shape, output_shape

_NODE = TypeAdapter[Node](TaggedNode)


@dataclass(frozen=True)
class Flow:
    """A value that depends on the image: the output of a node."""

    node: str
    shape: Shape
    owed_pooling: tuple[Tensor, Tensor] | None = None
    """An average over uneven windows, by rows and columns, which the next dense layer absorbs."""


class Draft:
    def __init__(self, image: ImageFormat) -> None:
        self._image, self._weights = image, Arrays()
        self.nodes: dict[str, Node] = {}
        self.input = Flow(IMAGE, (image.channels, image.height, image.width))

    def add(
        self,
        op: str,
        name: str,
        *inputs: Flow,
        tensors: dict[str, Tensor | None] | None = None,
        **fields: Any,
    ) -> Flow:
        if inputs[0].owed_pooling and op not in ("flatten", "dropout"):
            raise InputError("it follows an adaptive pooling whose windows are uneven")
        name, sources = self._unused(name), tuple(flow.node for flow in inputs)
        with validating("it is past a blueprint's limits"):
            node = _NODE.validate_python({"op": op, "name": name, "inputs": sources, **fields})
        try:
            shape = output_shape(node, [flow.shape for flow in inputs])
        except InputError as error:
            raise InputError(f"it {error}") from None
        self.nodes[name] = node
        for role, tensor in (tensors or {}).items():
            if tensor is not None:
                self._weights[f"{name}.{role}"] = np.array(tensor.detach().numpy(), np.float32)
        return replace(inputs[0], node=name, shape=shape)

    def model(self) -> Model:
        with validating("the model"):
            blueprint = Blueprint(image=self._image, nodes=tuple(self.nodes.values()))
        return Model(blueprint, self._weights)

    def _unused(self, wanted: str) -> str:
        stem = name = re.sub(r"[^A-Za-z0-9_.]", "_", wanted)[-140:].strip(".")
        for number in range(2, len(self.nodes) + 4):
            if name != IMAGE and name not in self.nodes:
                break
            name = f"{stem}_{number}"
        return name
