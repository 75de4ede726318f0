"""What every method must do, through the real engine."""

from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest
import torch

from edge_sdk import Budget, Device, InputError, Predictor, jobs
from edge_sdk.data.examples import LocalSamples
from edge_sdk.engines import usable_engines
from edge_sdk.engines.torch.network import Network
from edge_sdk.methods import device_half
from edge_sdk.worker.link import Link
from fedfit_coordinator.methods import server_half
from fedfit_core.methods import method_named
from tests.support.fleet import Fleet
from tests.support.images import accuracy, patterns, write_folder
from tests.support.learning import spec_for
from tests.support.models import PLAIN

METHODS = sorted(entry_points(group="fedfit.methods").names)
VARIANTS = [(name, {}) for name in METHODS] + [
    ("attending", {"matching": "index"}),
    ("subfedavg", {"pruning": "unstructured"}),
    ("subfedavg", {"pruning": "hybrid"}),
]
TEST = patterns(90, seed=9)


def images(seed, labels):
    return LocalSamples(patterns(96, seed, labels), patterns(24, seed + 10, labels))


DEVICES = {"a": (1 / 4, images(1, (0, 0, 1, 2))), "b": (1 / 8, images(2, (0, 1, 2, 2)))}
each_variant = pytest.mark.parametrize(("method", "settings"), VARIANTS, ids=str)


@each_variant
def test_it_learns_within_budgets_and_serves_a_latecomer(method, settings):
    # Without the personal head, which could hide a method that learns nothing.
    fleet = Fleet(
        Path("run"), DEVICES, method=method, settings=settings | {"personal_head": False}, rounds=8
    )
    full = fleet.spec.layout.macs()
    for name, file in fleet.run(8).items():
        predictor = Predictor(file)
        assert predictor.info.trained and predictor.info.macs <= DEVICES[name][0] * full
        assert accuracy(predictor.predict, TEST) > 0.85
    for report in fleet.reports:
        assert report.upload_bytes < 4.2 * fleet.spec.layout.parameters(report.widths) + 8000
    late = Predictor(fleet.run(0, {"late": (1 / 16, images(3, (0, 1, 2)))})["late"])
    assert late.info.macs <= full / 16
    assert late.info.trained == method_named(method).shares_model
    if late.info.trained:
        assert accuracy(late.predict, TEST) > 0.5


@each_variant
def test_it_resumes_after_a_restart_to_the_same_result(method, settings):
    short = {} if method_named(method).has_frozen_backbone else {"min_steps": 4}
    fields = {"method": method, "settings": settings | short, "rounds": 3}
    straight, restarted = (
        Fleet(Path(name), DEVICES, **fields) for name in ("straight", "restarted")
    )
    restarted.run(2)
    assert restarted.run(1) == straight.run(3)


@pytest.mark.parametrize("method", METHODS)
def test_its_export_agrees_with_torch(method):
    fleet = Fleet(Path("run"), {"late": (1 / 4, None)}, method=method)
    server = server_half(fleet.spec)
    served = server.serve(server.initial_state(), fleet.spec.ladder[2])
    model = device_half(fleet.spec).shared_model(served)
    expected = Network(model).eval()(torch.from_numpy(TEST.pixels())).softmax(1).detach().numpy()
    actual = Predictor(fleet.run(0)["late"]).probabilities(TEST.pixels())
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "fields", [*({"method": name} for name in METHODS if name != "head"), {"epsilon": 3}], ids=str
)
def test_a_rehearsal_tells_the_size_of_its_update(fields):
    fleet = Fleet(Path("run"), {"a": (1 / 16, images(1, (0, 1, 2)))}, **fields)
    fleet.run(1)
    (real,), engine = fleet.reports, usable_engines(fleet.spec.method, "auto")[0]
    cost = jobs.measure_training(Link(), fleet.spec, real.rung, 1, engine)
    assert cost.step_seconds > 0 and real.upload_bytes <= 1.25 * cost.upload_bytes + 200


@pytest.mark.real_worker
@pytest.mark.parametrize("method", METHODS)
def test_a_real_device_runs_it_over_http(server, method):
    federation = server.create(method=method, rounds=2)
    budget = Budget(macs_fraction=1 / 16)
    with Device(server.url, token=federation["join_token"], budget=budget) as device:
        result = device.train(write_folder(Path("photos"), 40))
    assert (result.rounds_trained, result.model.trained) == (2, True)
    assert server.status(federation)["updates"] == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"method": "attending", "blueprint": PLAIN["residual"]}, "'sum' couples channels"),
        ({"method": "spafl", "model": "cnn"}, "standardised filters"),
        ({"method": "subfedavg", "model": "cnn"}, "'conv1' has none"),
    ],
)
def test_a_method_that_cannot_run_on_a_model_says_so_at_creation(fields, message):
    with pytest.raises(InputError, match=f"cannot run on this model: .*{message}"):
        spec_for(**fields)


@pytest.mark.parametrize(
    ("model", "method", "widths"),
    [
        ("lenet5", "subfedavg", [6, 16, 120, 84]),
        ("lenet5-caffe", "spafl", [20, 50, 500]),
        ("mnist-cnn", "attending", [10, 20, 50]),
    ],
)
def test_the_papers_models_are_pruned_by_channel_and_by_neuron(model, method, widths):
    fleet = Fleet(Path("run"), {"a": (0.7, images(1, (0, 1, 2)))}, model=model, method=method)
    assert list(fleet.spec.layout.widths.values()) == widths
    predictor = Predictor(fleet.run(8)["a"])
    assert predictor.info.widths["dense1"] < widths[2] and accuracy(predictor.predict, TEST) > 0.8


SHARING = [name for name in METHODS if method_named(name).shares_model and name != "head"]


@pytest.mark.parametrize("method", SHARING)
def test_a_rollback_to_the_start_leaves_nothing_of_what_was_learnt(method):
    # A constant rate, and full batches without shifts: a round's number then changes nothing.
    plain = {"min_steps": 1, "batch_size": 96, "shift": 0, "schedule": "constant"}
    fleet = Fleet(Path("run"), {"a": DEVICES["b"]}, method=method, settings=plain)
    fleet.run(3)
    fleet.roll_back(0)
    fleet.run(1)
    first, *_, last, again = (report.loss for report in fleet.reports)
    assert abs(again - first) < abs(again - last)
