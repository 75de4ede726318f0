"""Training in which some single weights stay at zero."""

import torch

from edge_sdk.engines.torch.network import Network
from edge_sdk.engines.torch.trainer import fit
from edge_sdk.learning.fit import FitConfig, Metrics
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.blueprint import Model
from fedfit_core.model.tensors import Arrays, Masks


def fit_masked(
    model: Model, masks: Masks, work: FitConfig, settings: TrainingSettings
) -> tuple[Arrays, Arrays, Metrics]:
    """Returns the weights after the first epoch, and after the last."""
    network, snapshots = Network(model), []
    masked = [
        (
            network.layers[model.layout.tensors[name].node].get_parameter("weight"),
            torch.from_numpy(mask),
        )
        for name, mask in masks.items()
    ]

    def after_step(step: int) -> None:
        for weight, mask in masked:
            weight.data.mul_(mask)
        if step == (work.steps - 1) // settings.epochs:
            snapshots.append(network.arrays())

    after_step(-1)
    metrics = fit(network, work, settings, after_step=after_step)
    last = network.arrays()
    return snapshots[0] if snapshots else last, last, metrics
