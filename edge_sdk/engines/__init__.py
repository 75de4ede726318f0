"""An engine opens a model, takes a step on it, and gives its arrays back.

This module loads no engine until one is needed, as the app's process imports it too.
"""

from edge_sdk.learning.loop import Trainer
from edge_sdk.learning.recipe import Loss, Optimiser
from fedfit_core.model.layout import Model
from fedfit_core.support.process import keep_freed_memory, without_collection


def load_engine() -> None:
    """This takes seconds, which should not count as a round's training."""
    with without_collection():
        from edge_sdk.engines.torch import trainer
    trainer.tune_process()
    keep_freed_memory()


def open_trainer(model: Model, loss: Loss, optimiser: Optimiser, seed: int) -> Trainer:
    from edge_sdk.engines.torch.network import Network
    from edge_sdk.engines.torch.trainer import TorchTrainer, objective_of

    network = Network(model)
    return TorchTrainer(network, objective_of(network, loss, seed), optimiser, seed)
