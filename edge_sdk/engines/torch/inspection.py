"""Look at a network without training it."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from edge_sdk.data.examples import Examples
from edge_sdk.engines.torch.network import Network
from fedfit_core.model.layout import Model
from fedfit_core.model.tensors import Arrays

_BATCH_SIZE = 32
MOST_IMAGES = 512
"""Enough for a mean over a device's data, and bounded so that a round's time is."""

_MOST_BATCHES = 4


def run_over(network: Network, examples: Examples) -> Iterator[Tensor]:
    """The logits of each batch. Hooks on the network's layers see the rest."""
    for batch in examples.batches(_BATCH_SIZE):
        with torch.no_grad():
            logits = network(torch.from_numpy(batch))
        yield logits


def accuracy(model: Model, examples: Examples) -> float:
    examples = examples.sample(MOST_IMAGES)
    logits = torch.cat(list(run_over(Network(model).eval(), examples)))
    return float(np.mean(logits.argmax(1).numpy() == examples.labels))


def feature_spread(model: Model, examples: Examples) -> float:
    """The trace of the covariance of what the head reads."""
    network, features = Network(model).eval(), list[Tensor]()
    source = network.layers[model.blueprint.head.inputs[0]]
    source.register_forward_hook(lambda _, __, output: features.append(output))
    list(run_over(network, examples.sample(MOST_IMAGES)))
    return float(torch.cat(features).var(dim=0, correction=0).sum())


def collect_statistics(model: Model, examples: Examples) -> Arrays:
    """The plain mean over batches, without the scaling, which prediction does not have either."""
    network = Network(model).train()
    # Shuffled, as folders come class by class, and in whole batches, as one image has no variance.
    order = np.random.default_rng(0).permutation(len(examples))
    batches = min(_MOST_BATCHES, -(-len(examples) // 32))
    passes = run_over(network, examples[np.resize(order, 32 * batches)])
    for count in range(1, batches + 1):
        for node in model.blueprint.norms:
            network.layers[node.name].node = node.model_copy(update={"momentum": 1 / count})
        next(passes)
    return network.arrays()
