"""Look at a network without training it."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from edge_sdk.data.examples import Examples
from edge_sdk.engines.torch.network import Network
from fedfit_core.model.layout import Model

_BATCH_SIZE = 32
MOST_IMAGES = 512
"""Enough for a mean over a device's data, and bounded so that a round's time is."""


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
