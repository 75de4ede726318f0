"""Run a batch forward and backward through a model or a slice of it, in parts and on threads."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from edge_sdk.engines.onnx.forward import FILTER_AXES, Forward
from edge_sdk.engines.onnx.tape import Tape
from edge_sdk.learning.fit import FitConfig
from edge_sdk.learning.recipe import Loss
from edge_sdk.worker.link import Link
from fedfit_core.model.blueprint import Blueprint, Model, layout_of
from fedfit_core.model.folding import fold, fold_only
from fedfit_core.model.operations import IMAGE, Dropout
from fedfit_core.model.slicing import resize_blueprint, slice_model, tensor_index
from fedfit_core.model.tensors import Array, Arrays, Widths
from fedfit_export.graph import open_intermediates, read_features, value_name
from fedfit_export.inputs.samples import Samples
from fedfit_export.inputs.signals.front_ends import open_front_end
from fedfit_export.runtime import open_training_session

TARGETS, FACTORS, OFFSETS, SHARE = "/targets", "/factors", "/offsets", "/share"
"""The loss is `SHARE` times the summed cross-entropy of the logits x `FACTORS` + `OFFSETS`."""

# A ladder and the sizes between its rungs. A worker keeps them from round to round.
_PASSES_KEPT = 32

# A batch runs in parts of about so many activations, which bounds memory at any image size.
_VALUES_A_PART = (7_000_000, 33_000_000)
# Each part reads every weight and writes its gradient, so a large model takes larger parts.
_VALUES_A_WEIGHT = 20
# With fewer, a second thread costs more than it saves.
_VALUES_A_THREAD = 150_000
_USUAL_AXES = tuple(np.argsort(FILTER_AXES))

Outcome = TypeVar("Outcome")

# Enough for a mean over a device's data, and bounded so that a round's time is.
_MOST_IMAGES = 512
_BATCH_SIZE, _MOST_BATCHES = 32, 4


class Result(NamedTuple):
    log_probabilities: Array
    gradients: Arrays
    statistics: Arrays


class Pass:
    """One graph, for a model of fixed size and a fixed number of samples."""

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
    others = (node for node in model.blueprint.nodes if node.name not in frozen)
    read = sorted({name for node in others for name in node.inputs} & frozen)
    layers = {layer.name for layer in model.blueprint.layers} & frozen
    run = open_intermediates(fold_only(model, layers), read, threads)
    return lambda pixels: dict(zip(map(value_name, read), run(pixels), strict=True))


class Size:
    """The whole model, or one slice of it on the same weights."""

    def __init__(
        self, model: Model, widths: Widths | None, loss: Loss, threads: int, learns: bool = True
    ) -> None:
        self._model, self._widths, self._threads = model, widths, threads
        self._learns = learns
        self._scales, row = tuple(loss.output_scales.items()), (1, model.blueprint.head.channels)
        present, prior = loss.present_classes, loss.log_prior
        self._constants = {
            FACTORS: np.full(row, 1 if present is None else present, np.float32),
            OFFSETS: np.full(row, 0 if prior is None else prior, np.float32),
        }
        self._passes: dict[int, Pass] = {}
        self._frozen: Callable[[Samples], Arrays] | None = None

    @cached_property
    def parts(self) -> dict[str, tuple[Any, ...]]:
        layout = self._model.layout
        return {
            name: tensor_index(spec, self._widths or layout.widths, layout.widths)
            for name, spec in layout.tensors.items()
        }

    @cached_property
    def _shape(self) -> "_Shape":
        return _shape_of(self._model.blueprint, tuple((self._widths or {}).items()))

    def run(
        self, weights: Arrays, inputs: Arrays, targets: Array, rng: np.random.Generator, link: Link
    ) -> Result:
        samples = inputs[IMAGE]
        if self._widths:
            weights = {
                name: np.ascontiguousarray(_held(usual(weights[name])[index]))
                for name, index in self.parts.items()
            }
        shared = weights | self._constants | {SHARE: np.array([1 / len(samples)], np.float32)}
        size, threads = self._shape.division(len(samples), self._threads)
        parts = [slice(start, start + size) for start in range(0, len(samples), size)]
        passes = [self._pass(len(samples[part]), self._threads // threads) for part in parts]

        def run_part(part: slice, own: Pass, rng: np.random.Generator) -> Result:
            given = self._frozen(samples[part]) if self._frozen else {}
            given |= {name: values[part] for name, values in inputs.items()}
            return own.run(shared | given | {TARGETS: targets[part]}, rng)

        link.spend(len(samples), self._shape.macs, self._shape.passes if self._learns else 1)
        rngs = rng.spawn(len(parts)) if self._shape.has_dropout else [rng] * len(parts)
        tasks = [partial(run_part, *each) for each in zip(parts, passes, rngs, strict=True)]
        return _combined(in_turns(tasks, threads))

    def _pass(self, samples: int, threads: int) -> Pass:
        if samples not in self._passes:
            own = self._passes[samples] = open_pass(
                self._shape.blueprint, samples, self._scales, threads, self._learns
            )
            if own.frozen and not self._frozen:
                model = slice_model(self._model, self._widths) if self._widths else self._model
                self._frozen = open_frozen(model, own.frozen, threads)
        return self._passes[samples]


class _Shape:
    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, layout = blueprint, layout_of(blueprint)
        self.macs, self.passes = layout.macs(), _training_macs(blueprint) / layout.macs()
        self.has_dropout = any(isinstance(node, Dropout) for node in blueprint.nodes)
        self._activations = layout.activations()
        self._most_values = int(np.clip(_VALUES_A_WEIGHT * layout.parameters(), *_VALUES_A_PART))
        self._is_divisible = not any(node.collects_statistics for node in blueprint.norms)

    def division(self, samples: int, threads: int) -> tuple[int, int]:
        """The samples in a part, and how many parts run at once. Batch norm needs all together."""
        if not self._is_divisible:
            return samples, 1
        values = samples * self._activations
        threads = max(1, min(threads, samples, values // _VALUES_A_THREAD))
        parts = threads * -(-values // self._most_values)
        return -(-samples // parts), threads


@lru_cache(maxsize=32)
def _shape_of(blueprint: Blueprint, widths: tuple[tuple[str, int], ...]) -> _Shape:
    return _Shape(resize_blueprint(blueprint, dict(widths)) if widths else blueprint)


def _training_macs(blueprint: Blueprint) -> int:
    """A layer runs forward, passes a gradient back if anything before it learns, and learns."""
    layout, total = layout_of(blueprint), 0
    learning = {spec.node for spec in layout.tensors.values() if not spec.frozen}
    has_gradient = set(learning)
    for node in blueprint.nodes:
        if has_gradient & set(node.inputs):
            has_gradient.add(node.name)
    for spec in layout.tensors.values():
        passes = 1 + (spec.node in has_gradient) + (spec.node in learning)
        total += passes * spec.uses * math.prod(spec.shape(layout.widths))
    return total


def inputs_of(model: Model, samples: Samples) -> Arrays:
    """What every size reads of a batch. A signal's front end runs once for all of them."""
    image = model.blueprint.image
    features = {value_name(IMAGE): open_front_end(image)(samples)} if image.has_front_end else {}
    return {IMAGE: samples, **features}


def _combined(results: Iterable[Result]) -> Result:
    first = next(results := iter(results))
    logs = [first.log_probabilities]
    for result in results:
        logs.append(result.log_probabilities)
        for name, gradient in result.gradients.items():
            first.gradients[name] += gradient
    return first._replace(log_probabilities=np.concatenate(logs))


def _held(array: Array) -> Array:
    return array.transpose(FILTER_AXES) if array.ndim == 4 else array


def usual(array: Array) -> Array:
    """A view of a tensor that the engine holds, with its axes as everywhere else."""
    return array.transpose(_USUAL_AXES) if array.ndim == 4 else array


def held_weights(model: Model) -> Arrays:
    return {name: _held(array).copy() for name, array in model.weights.items()}


def in_turns(tasks: Sequence[Callable[[], Outcome]], threads: int) -> Iterator[Outcome]:
    """In order. No more results wait than there are threads, of which the caller's is one.

    The runtime and NumPy both let go of Python's lock while they work.
    """
    for start in range(0, len(tasks), threads):
        first, *others = tasks[start : start + threads]
        running = [_pool(threads - 1).submit(copy_context().run, task) for task in others]
        yield first()
        yield from (one.result() for one in running)


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def feature_spread(model: Model, work: FitConfig) -> float:
    """The trace of the covariance of what the head reads."""
    examples = work.examples.sample(_MOST_IMAGES)
    work.link.spend(len(examples), model.layout.macs())
    return float(read_features(fold(model), examples, work.threads).var(axis=0).sum())


def collect_statistics(model: Model, work: FitConfig) -> Arrays:
    """The plain mean over batches, without the scaling, which prediction does not have either."""
    # Shuffled, as folders come class by class, and in whole batches, as one sample has no variance.
    order = np.random.default_rng(0).permutation(len(work.examples))
    count = min(_MOST_BATCHES, -(-len(order) // _BATCH_SIZE))
    examples = work.examples[np.resize(order, _BATCH_SIZE * count)]
    size, weights = Size(model, None, Loss(), work.threads, learns=False), held_weights(model)
    targets = np.zeros((_BATCH_SIZE, model.blueprint.head.channels), np.float32)
    rng = np.random.default_rng(0)
    found = [
        size.run(weights, inputs_of(model, batch), targets, rng, work.link).statistics
        for batch in examples.batches(_BATCH_SIZE)
    ]
    return {name: np.mean([one[name] for one in found], axis=0) for name in found[0]}
