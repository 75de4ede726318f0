"""A blueprint while it is being translated from torch, and the values that flow through it."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from torch import Tensor

from fedfit_core.model.blueprint import Blueprint, ImageFormat, Model, Node, TaggedNode
from fedfit_core.model.operations import IMAGE
from fedfit_core.model.tensors import Arrays, Shape
from fedfit_core.support.errors import InputError
from fedfit_core.support.records import validating

_NODE = TypeAdapter[Node](TaggedNode)


@dataclass(frozen=True)
class Flow:
    """A value that depends on the image: the output of a node."""

    node: str
    shape: Shape
    owed_pooling: tuple[Tensor, Tensor] | None = None
    """An average over uneven windows, by rows and columns, which the next dense layer absorbs."""
    channels_last: bool = False
    """In torch it is N x H x W x C. In a blueprint it never is."""
    channel_grid: Tensor | None = None
    """In torch its channels lie on several axes, as during a shuffle. This has each one's index."""


class Draft:
    def __init__(self, image: ImageFormat) -> None:
        self._image, self._weights = image, Arrays()
        self.nodes: dict[str, Node] = {}
        self.input = Flow(IMAGE, image.features)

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
            shape = node.output_shape([flow.shape for flow in inputs])
        except InputError as error:
            raise InputError(f"it {error}") from None
        self.nodes[name] = node
        for role, tensor in (tensors or {}).items():
            if tensor is not None:
                self._weights[f"{name}.{role}"] = np.array(tensor.detach().numpy(), np.float32)
        return replace(inputs[0], node=name, shape=shape)

    def model(self) -> Model:
        nodes = list(self.nodes.values())
        # A split makes all of its parts, whether they are used or not.
        read = {name for node in nodes for name in node.inputs}
        used = tuple(node for node in nodes if node.name in read or node.op != "select")
        with validating("the model"):
            blueprint = Blueprint(image=self._image, nodes=used)
        return Model(blueprint, self._weights)

    def _unused(self, wanted: str) -> str:
        stem = name = re.sub(r"[^A-Za-z0-9_.]", "_", wanted)[-140:].strip(".")
        for number in range(2, len(self.nodes) + 4):
            if name != IMAGE and name not in self.nodes:
                break
            name = f"{stem}_{number}"
        return name


@dataclass(frozen=True)
class Call:
    """One traced operation. Its first argument is under `input`, and has `rank` axes."""

    draft: Draft
    operation: str
    name: str
    arguments: dict[str, Any]
    result: Shape
    """Torch's shape, with the batch."""

    def __getitem__(self, key: str) -> Any:
        return self.arguments[key]

    @property
    def source(self) -> Flow:
        require(isinstance(self["input"], Flow), "only its first argument may depend on the image")
        source: Flow = self["input"]
        return source

    def add(self, op: str, **fields: Any) -> Flow:
        return self.draft.add(op, self.name, self.source, **fields)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise InputError(reason)
