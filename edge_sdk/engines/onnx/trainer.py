"""Take steps on a model with ONNX Runtime, towards a loss that is given as data."""

import numpy as np

from edge_sdk.data.examples import Indices
from edge_sdk.engines.onnx.optimiser import ArrayOptimiser
from edge_sdk.engines.onnx.passes import (
    Result,
    expect_batches_of,
)
from edge_sdk.engines.onnx.sizes import Size, held_weights, inputs_of, usual
from edge_sdk.learning.recipe import Loss, Optimiser
from edge_sdk.worker.link import Link
from fedfit_core.model.layout import Model
from fedfit_core.model.tensors import Arrays
from fedfit_export.inputs import modality_of
from fedfit_export.inputs.samples import Samples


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
