"""Look at a model without training it."""

import numpy as np

from edge_sdk.engines.onnx.passes import Size, held_weights, inputs_of
from edge_sdk.learning.fit import FitConfig
from edge_sdk.learning.recipe import Loss
from fedfit_core.model.blueprint import Model
from fedfit_core.model.folding import fold
from fedfit_core.model.tensors import Arrays
from fedfit_export.graph import read_features

# Enough for a mean over a device's data, and bounded so that a round's time is.
_MOST_IMAGES = 512
_BATCH_SIZE, _MOST_BATCHES = 32, 4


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
