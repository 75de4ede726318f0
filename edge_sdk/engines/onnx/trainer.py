"""Take steps on a model with ONNX Runtime, towards a loss that is given as data."""

import math
from collections.abc import Collection
from functools import partial

import numpy as np

from edge_sdk.data.examples import Indices
from edge_sdk.engines.onnx.passes import (
    Result,
    Size,
    expect_batches_of,
    held_weights,
    in_turns,
    inputs_of,
    usual,
)
from edge_sdk.learning.recipe import DAMPING, FAINT, FILTERS_AT_ONCE, Loss, Optimiser
from edge_sdk.worker.link import Link
from fedfit_core.model.blueprint import Model
from fedfit_core.model.tensors import WEIGHT, Array, Arrays
from fedfit_export.inputs import modality_of
from fedfit_export.inputs.samples import Samples

_SMALL_MATRIX = 32
_VALUES_A_THREAD = 50_000


class OnnxTrainer:
    def __init__(
        self, model: Model, loss: Loss, optimiser: Optimiser, seed: int, threads: int, link: Link
    ) -> None:
        self._model, self._loss, self._link = model, loss, link
        self.modality = modality_of(model.blueprint.image)
        self._weights = held_weights(model)
        self._optimiser = ArrayOptimiser(model, self._weights, optimiser, threads)
        self._whole, *self._smaller = (
            Size(model, widths, loss, threads) for widths in (None, *loss.smaller_sizes)
        )
        self._turns, self._rng = loss.turns(seed), np.random.default_rng([seed, 2])
        self._momenta = {node.name: node.momentum for node in model.blueprint.norms}

    def step(self, samples: Samples, labels: Indices, pace: float) -> float:
        expect_batches_of(len(samples))
        # A diverged round must end with the check of its update, and not with warnings.
        with np.errstate(all="ignore"):
            loss, result = self.gradients(samples, labels)
            self._optimiser.step(result.gradients, pace, loss)
            for name, now in result.statistics.items():
                running = self._weights[name]
                running += self._momenta[name.rpartition(".")[0]] * (now - running)
        return loss

    def gradients(self, samples: Samples, labels: Indices) -> tuple[float, Result]:
        """The whole model's loss and result. Its gradients include those of a smaller size."""
        loss, classes = self._loss, self._model.blueprint.head.channels
        targets = np.zeros((len(labels), classes), np.float32)
        targets[np.arange(len(labels)), labels] = 1
        if loss.log_prior is not None:
            prior = np.exp(loss.log_prior - np.logaddexp.reduce(loss.log_prior))
            targets += loss.label_smoothing * (prior - targets)
        inputs = inputs_of(self._model, samples)
        result = self._whole.run(self._weights, inputs, targets, self._rng, self._link)
        value = -float(np.vdot(targets, result.log_probabilities)) / len(labels)
        if self._smaller:
            size = self._smaller[next(self._turns)]
            targets += loss.distillation * (np.exp(result.log_probabilities) - targets)
            inner = size.run(self._weights, inputs, targets, self._rng, self._link)
            for name, gradient in inner.gradients.items():
                usual(result.gradients[name])[size.parts[name]] += usual(gradient)
        return value, result

    def arrays(self) -> Arrays:
        return {name: usual(array).copy() for name, array in self._weights.items()}


class ArrayOptimiser:
    """It changes `weights` in place, and uses the gradients up."""

    def __init__(self, model: Model, weights: Arrays, settings: Optimiser, threads: int) -> None:
        self._weights, self._settings, self._threads = weights, settings, threads
        self._filter_norms: dict[str, float] = {}
        self._backbone, self._others = list[str](), list[str]()
        self._velocities: Arrays = {}
        for name, spec in model.layout.tensors.items():
            if spec.kind != WEIGHT or spec.frozen:
                continue
            self._velocities[name] = np.zeros_like(weights[name])
            if spec.scale_free and settings.filter_rate:
                self._filter_norms[name] = _norm(weights[name])
            elif settings.body_rate and spec.node != model.blueprint.head.name:
                self._backbone.append(name)
            else:
                self._others.append(name)

    def step(self, gradients: Arrays, pace: float, loss: float) -> None:
        settings = self._settings
        length = math.hypot(*(_norm(gradients[name]) for name in self._others))
        share = min(1, settings.max_gradient_norm / (length + 1e-6))
        self._descend(self._others, gradients, share, pace * settings.learning_rate)
        if settings.body_rate and self._backbone:
            slope = sum(self._scale_to_own_size(name, gradients[name]) for name in self._backbone)
            stretch = settings.backbone_stretch(loss, slope)
            self._descend(self._backbone, gradients, stretch, pace * settings.body_rate)
        # The largest first, so that those which run together take about as long.
        names = sorted(self._filter_norms, key=lambda name: -gradients[name].size)
        is_large = names and gradients[names[0]].size > _VALUES_A_THREAD
        tasks = [partial(self._turn_filters, name, gradients[name], pace) for name in names]
        list(in_turns(tasks, self._threads if is_large else 1))

    def _turn_filters(self, name: str, gradient: Array, pace: float) -> None:
        velocity, settings = self._velocities[name], self._settings
        velocity *= settings.momentum
        velocity += gradient
        direction = orthogonalised(velocity.reshape(-1, velocity.shape[-1]))
        length = pace * settings.filter_rate * self._filter_norms[name]
        direction *= length * min(1, _norm(velocity) / FAINT) / max(_norm(direction), FAINT)
        self._weights[name] -= direction.reshape(velocity.shape)

    def _scale_to_own_size(self, name: str, gradient: Array) -> float:
        """Returns how fast the loss falls along the result."""
        axes = None
        if self._settings.target_loss is not None:
            axes = {4: (0, 1, 2), 2: (1,)}.get(gradient.ndim)
        size, steepness = (
            np.sqrt(np.square(one).sum(axis=axes, keepdims=True))
            for one in (self._weights[name], gradient)
        )
        gradient *= size / steepness.clip(FAINT)
        return float((size * steepness).sum())

    def _descend(
        self, names: Collection[str], gradients: Arrays, share: float, rate: float
    ) -> None:
        settings = self._settings
        for name in names:
            weight, velocity, gradient = (
                self._weights[name],
                self._velocities[name],
                gradients[name],
            )
            velocity *= settings.momentum
            if share != 1:
                gradient *= share
            velocity += gradient
            if settings.weight_decay:
                velocity += np.multiply(weight, settings.weight_decay, out=gradient)
            weight -= np.multiply(velocity, rate, out=gradient)


def orthogonalised(columns: Array) -> Array:
    """Each column less its part along those before it, at about unit length."""
    result = np.empty_like(columns)
    # Columns with a mean of zero have room for one fewer than their length.
    size = max(1, min(FILTERS_AT_ONCE, len(columns) - 1))
    for start in range(0, columns.shape[1], size):
        block = columns[:, start : start + size]
        overlaps = block.T @ block
        overlaps.flat[:: len(overlaps) + 1] += DAMPING * overlaps.trace() / len(overlaps) + FAINT**2
        try:
            np.matmul(block, _whitening(overlaps).T, out=result[:, start : start + size])
        except np.linalg.LinAlgError:
            # The gradient has diverged, and the check of the update will say so.
            result.fill(np.nan)
    return result


def _whitening(overlaps: Array) -> Array:
    """The inverse of the Cholesky factor. By halves, as NumPy has no triangular solver."""
    if (size := len(overlaps)) <= _SMALL_MATRIX:
        return np.asarray(np.linalg.inv(np.linalg.cholesky(overlaps)), np.float32)
    half, inverse = size // 2, np.zeros_like(overlaps)
    inverse[:half, :half] = first = _whitening(overlaps[:half, :half])
    below = overlaps[half:, :half] @ first.T
    inverse[half:, half:] = second = _whitening(overlaps[half:, half:] - below @ below.T)
    inverse[half:, :half] = -(second @ (below @ first))
    return inverse


def _norm(array: Array) -> float:
    return math.sqrt(np.vdot(array, array))
