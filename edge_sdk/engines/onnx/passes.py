"""One forward and backward pass of a model of fixed size, on a fixed number of samples."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from edge_sdk.engines.onnx.forward import Forward
from edge_sdk.engines.onnx.tape import Tape
from fedfit_core.model.blueprint import Blueprint
from fedfit_core.model.layers import Layer
from fedfit_core.model.layout import Model, layout_of
from fedfit_core.model.operations import IMAGE, Dropout
from fedfit_core.model.tensors import Array, Arrays
from fedfit_export.graph import value_name
from fedfit_export.inputs.samples import Samples
from fedfit_export.intermediates import open_intermediates
from fedfit_export.runtime import open_training_session

TARGETS, FACTORS, OFFSETS, SHARE = "/targets", "/factors", "/offsets", "/share"
"""The loss is `SHARE` times the summed cross-entropy of the logits x `FACTORS` + `OFFSETS`."""

# A ladder and the sizes between its rungs. A worker keeps them from round to round.
_PASSES_KEPT = 32


class Result(NamedTuple):
    log_probabilities: Array
    gradients: Arrays
    statistics: Arrays


class Pass:
    def __init__(
        self,
        blueprint: Blueprint,
        samples: int,
        output_scales: tuple[tuple[str, float], ...],
        threads: int,
        learns: bool,
    ) -> None:
        tape, frozen = Tape(), frozen_nodes(blueprint) if not output_scales else frozenset[str]()
        forward = Forward(tape, blueprint, samples, frozen, dict(output_scales))
        self.frozen, self._dropouts = frozen, forward.dropouts
        logits, row = forward.logits, (1, forward.logits.shape[1])
        logits = tape.add(tape.multiply(logits, tape.input(FACTORS, row)), tape.input(OFFSETS, row))
        logs = tape.raw("LogSoftmax", logits, axis=1)
        errors = tape.raw("Sub", tape.raw("Exp", logs), tape.input(TARGETS, logits.shape))
        errors = tape.raw("Mul", errors, tape.input(SHARE, (1,)))
        found = tape.gradients(logits, errors) if learns else {}
        self._logs = tape.output(logs)
        self._gradients = {value.name: tape.output(gradient) for value, gradient in found.items()}
        self._statistics = {name: tape.output(one) for name, one in forward.statistics.items()}
        self._session = open_training_session(tape.content(), threads)
        self._inputs = [one.name for one in self._session.get_inputs()]
        self._outputs = [one.name for one in self._session.get_outputs()]

    def run(self, values: dict[str, Any], rng: np.random.Generator) -> Result:
        masks = {
            mask.name: (rng.random(mask.shape, np.float32) >= rate) / np.float32(1 - rate)
            for mask, rate in self._dropouts
        }
        values = values | masks
        results = self._session.run(self._outputs, {name: values[name] for name in self._inputs})
        found = dict(zip(self._outputs, results, strict=True))
        return Result(
            found[self._logs],
            {name: found[output] for name, output in self._gradients.items()},
            {name: found[output][0] for name, output in self._statistics.items()},
        )


open_pass = lru_cache(maxsize=_PASSES_KEPT)(Pass)


@lru_cache(maxsize=1)
def expect_batches_of(samples: int) -> None:
    """Its body runs only when the length changes, as when a device with few samples gains one."""
    open_pass.cache_clear()


def frozen_nodes(blueprint: Blueprint) -> frozenset[str]:
    """The early nodes that do in training just what they do in prediction, if any is a layer."""
    learning = {spec.node for spec in layout_of(blueprint).tensors.values() if not spec.frozen}
    found = {IMAGE}
    for node in blueprint.nodes:
        if found >= set(node.inputs) and not (node.name in learning or isinstance(node, Dropout)):
            found.add(node.name)
    has_layer = any(layer.name in found for layer in blueprint.layers)
    return frozenset(found - {IMAGE} if has_layer else ())


def open_frozen(model: Model, frozen: frozenset[str], threads: int) -> Callable[[Samples], Arrays]:
    """Those nodes as an ordinary inference graph. It gives what the others read of them."""
    weights, nodes = dict(model.weights), model.blueprint.nodes
    read = sorted(
        {name for node in nodes if node.name not in frozen for name in node.inputs} & frozen
    )
    plain = tuple(
        node.fold(weights, None) if isinstance(node, Layer) and node.name in frozen else node
        for node in nodes
    )
    run = open_intermediates(
        Model(model.blueprint.model_copy(update={"nodes": plain}), weights), read, threads
    )
    return lambda pixels: dict(zip(map(value_name, read), run(pixels), strict=True))
