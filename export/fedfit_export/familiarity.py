"""A second output, which says how like the nearest class an input is."""

import math
from typing import NamedTuple

import numpy as np

from fedfit_core.methods.statistics import HeadStatistics
from fedfit_core.model.tensors import Array
from fedfit_export import protos
from fedfit_export.editor import GraphEditor
from fedfit_export.metadata import FAMILIARITY

# Of the usual likeness. About one photo of a known class in twenty falls below it. In a smaller
# size all inputs look more alike, so it rises with each halving of the computation.
_LEAST_SHARE, _SHARE_FOR_A_HALVING, _LARGEST_SHARE = 0.48, 0.06, 0.7


class Familiarity(NamedTuple):
    means: Array
    """Of the features of each class that somebody has taught."""
    least_likeness: float
    """An input is familiar if its features correlate this much with one of those."""

    @classmethod
    def of(cls, fit: HeadStatistics | None, macs_share: float) -> "Familiarity | None":
        if fit is None or (usual := float(fit.constants[-1])) <= 0:
            return None
        share = min(_LARGEST_SHARE, _LEAST_SHARE - _SHARE_FOR_A_HALVING * math.log2(macs_share))
        return cls(fit.means[fit.counts > 0], share * usual)


def with_familiarity(onnx_file: bytes, familiarity: Familiarity | None) -> bytes:
    """The output is the best correlation over the least one, so it is familiar from 1 up."""
    if familiarity is None:
        return onnx_file
    centred = familiarity.means - familiarity.means.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12)
    editor = GraphEditor(onnx_file, "/familiarity/")
    emit, constant = editor.emit, editor.constant
    directions = constant("directions", (centred / lengths / familiarity.least_likeness).T)
    mean = emit("ReduceMean", [editor.features], "mean", axes=[1])
    features = emit("Sub", [editor.features, mean], "centred")
    best = emit("ReduceMax", [emit("MatMul", [features, directions], "along")], "best", axes=[1])
    length = emit("ReduceL2", [features], "length", axes=[1])
    score = emit("Div", [best, emit("Add", [length, constant("tiny", 1e-12)], "divisor")], "score")
    # Corrections give this a second input.
    protos.add_operation(editor.graph, "Max", [score], FAMILIARITY)
    protos.add_batched_value(editor.graph.output, FAMILIARITY, "float32", (1,))
    return editor.content()
