"""Run the teacher apart from a model's file, or put it inside one.

A stored file takes the teacher's features as a second input. So a new head is a small file, and
one open teacher serves them all.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedfit_core.model.blueprint import ImageFormat
from fedfit_core.model.operations import IMAGE
from fedfit_core.model.teacher import at_size
from fedfit_core.model.tensors import Array, Arrays
from fedfit_core.model.transformer import TEACHER, Transformer
from fedfit_export import protos
from fedfit_export.inputs.samples import Samples
from fedfit_export.runtime import open_session
from fedfit_export.transformer import add_transformer, stage_file

ReadPart = Callable[[int], Arrays]
"""From a stage to its weights."""


class StagedTeacher:
    """Unless it `stays_open`, only one stage is in memory, and each call opens all again."""

    def __init__(
        self,
        node: Transformer,
        image: ImageFormat,
        read: ReadPart,
        threads: int = 1,
        *,
        stays_open: bool = False,
    ) -> None:
        self._node, self._image, self._read, self._threads = node, image, read, threads
        self._open: dict[int, Any] | None = {} if stays_open else None

    def __call__(self, batch: Samples) -> Array:
        """Each sample runs alone, as even a product's rounding can depend on its batch."""
        values: list[Any] = [one[None] for one in batch]
        for stage in range(self._node.architecture.depth + 1):
            session = self.session(stage)
            values = [session.run(None, {IMAGE: one})[0].copy() for one in values]
            del session
        return np.concatenate(values)

    def session(self, stage: int) -> Any:
        kept = {} if self._open is None else self._open
        if stage not in kept:
            weights = at_size(self._read(stage), self._node)
            file = stage_file(self._node, weights, stage, self._image)
            del weights
            kept[stage] = open_session(file, self._threads)
        return kept[stage]


def with_teacher(onnx_file: bytes, node: Transformer, image: ImageFormat, read: ReadPart) -> bytes:
    """The file then stands alone, with one input."""
    file = protos.messages().ModelProto.FromString(onnx_file)
    graph, others = file.graph, list(file.graph.node)
    del graph.input[[one.name for one in graph.input].index(TEACHER)]
    first_reader = next(at for at, one in enumerate(others) if TEACHER in one.input)
    del graph.node[first_reader:]
    add_transformer(graph, node, image, lambda stage: at_size(read(stage), node))
    graph.node.extend(others[first_reader:])
    return bytes(file.SerializeToString())
