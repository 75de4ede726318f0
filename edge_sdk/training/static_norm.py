"""HeteroFL's training: scaled convolutions, and batch-norm statistics collected afterwards."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from edge_sdk.data.examples import Examples
from edge_sdk.methods import Assignment, Effort
from edge_sdk.training.inspection import run_over
from edge_sdk.training.network import Network
from edge_sdk.training.trainer import fit
from fedfit_core.blueprint import BatchNorm, Conv
from fedfit_core.layout import Layout
from fedfit_core.methods import TrainingSettings
from fedfit_core.model import Arrays, Model

_MOST_BATCHES = 4


def fit_scaled(
    network: Network,
    full: Layout,
    present: NDArray[np.bool_],
    work: Assignment,
    settings: TrainingSettings,
) -> Effort:
    """Each convolution's output is divided by its width fraction. Absent classes' logits are 0."""
    for name, layer in network.layers.items():
        if isinstance(layer.node, Conv):
            scale = full.shapes[name][0] / layer.node.channels
            layer.register_forward_hook(lambda _, __, out, scale=scale: out * scale)
    keep = torch.from_numpy(present)

    def objective(network: Network, images: Tensor, labels: Tensor) -> Iterable[Tensor]:
        yield functional.cross_entropy(network(images) * keep, labels)

    return fit(network, work, settings, objective)


def collect_statistics(model: Model, examples: Examples) -> Arrays:
    """The plain mean over batches, without the scaling, which prediction does not have either."""
    network = Network(model).train()
    norms = [
        (layer, layer.node)
        for layer in network.layers.values()
        if isinstance(layer.node, BatchNorm)
    ]
    # Shuffled, as folders come class by class, and in whole batches, as one image has no variance.
    order = np.random.default_rng(0).permutation(len(examples))
    batches = min(_MOST_BATCHES, -(-len(examples) // 32))
    passes = run_over(network, examples[np.resize(order, 32 * batches)])
    for count in range(1, batches + 1):
        for layer, node in norms:
            layer.node = node.model_copy(update={"momentum": 1 / count})
        next(passes)
    return network.arrays()
