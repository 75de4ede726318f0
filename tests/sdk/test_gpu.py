"""The torch engine on a GPU, where there is one."""

import numpy as np
import pytest
import torch

from edge_sdk.engines import open_trainer
from edge_sdk.learning.fit import Engine, FitConfig
from edge_sdk.learning.recipe import Loss, Optimiser
from edge_sdk.worker.link import Link
from fedfit_core.methods import TrainingSettings
from tests.support.images import accuracy, patterns
from tests.support.learning import task
from tests.support.models import CNN, PLAIN, random_images, random_model
from tests.support.scenarios import write_scenario
from tests.support.server import fedfit_json

pytestmark = pytest.mark.skipif(not torch.accelerator.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("graph", [CNN, PLAIN["batch_norm"], PLAIN["concat"]])
def test_a_step_there_is_the_step_on_the_processor(graph, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, results = random_model(graph), []
    halves = {group: width // 2 for group, width in model.layout.widths.items()}
    loss = Loss(np.log(np.float32([0.5, 0.3, 0.2])), 0.1, [halves], 0.5)
    optimiser = Optimiser.of(TrainingSettings(body_rate=0.01), filter_rate=0.045)
    for engine in (Engine.TORCH, Engine.TORCH_GPU):
        work = FitConfig(task(), None, None, None, 1, Link(), engine=engine)
        trainer = open_trainer(model, loss, optimiser, work)
        trainer.step(random_images(graph, 6), np.arange(6) % 3, pace=1)
        results.append(trainer.arrays())
    for name, start in model.weights.items():
        gap, move = (np.linalg.norm(results[0][name] - one) for one in (results[1][name], start))
        assert gap <= 0.02 * move + 1e-3 * np.linalg.norm(start), name


def test_a_device_trains_there(server, open_device, photos):
    device = open_device(server.create(rounds=4), engine="torch-gpu")
    assert device.train(photos).engine == "torch-gpu"
    assert accuracy(device.predict, patterns(60, seed=9)) > 0.8


@pytest.mark.parametrize("method", ["fedfit", "heterofl", "attending"])
def test_the_simulator_trains_there(method):
    flags = ("--engine", "torch-gpu", "--workers", 2, "--method", method)
    assert fedfit_json("simulate", write_scenario(), *flags)["personal_accuracy"] > 0.7
