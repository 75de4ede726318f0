"""A user's trained module, through a real coordinator and back."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from edge_sdk import Budget, Device, Predictor, RefusedError, load_module
from edge_sdk.data.examples import LocalSamples
from fedfit import Admin
from fedfit.models.choice import ModelChoice
from fedfit.models.preparing import prepare
from fedfit_core.creation import NewFederation, Start, encode_creation
from tests.support import modules
from tests.support.fleet import Fleet
from tests.support.images import CLASSES, SIDE, accuracy, patterns, write_folder
from tests.support.server import ADMIN_TOKEN, fedfit, fedfit_json

TEST = patterns(60, seed=9)
NORMALISATION = {"mean": (0.5,), "std": (0.25,)}


def as_input(examples):
    return (torch.from_numpy(examples.pixels()).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25


@cache
def trained():
    torch.manual_seed(0)
    module, examples = modules.Residual(), patterns(48)
    optimiser = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(40):
        optimiser.zero_grad()
        logits = module(as_input(examples))
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(examples.labels)).backward()
        optimiser.step()
    return module.eval()


def test_a_trained_module_serves_every_size_at_once_and_comes_back_as_torch(server):
    admin, photos = Admin(server.url, token=ADMIN_TOKEN), patterns(60, seed=1)
    options = {"classes": CLASSES, "image_size": SIDE, "freeze": ["stem", "conv1"], **NORMALISATION}
    created = admin.create("own", model=trained(), calibration=photos.pixels(), **options)

    back = modules.Residual().eval()
    back.load_state_dict(safetensors.torch.load_file(admin.download("own", "full.safetensors")))
    torch.testing.assert_close(back(as_input(TEST)), trained()(as_input(TEST)), atol=1e-3, rtol=0)
    half = Predictor(admin.download("own", "half.onnx", max_macs_fraction=0.6))
    assert half.info.trained and half.info.macs <= 0.6 * created.ladder[0].macs
    assert accuracy(half.predict, TEST) > 0.9

    rounds, budget = [], Budget(macs_fraction=0.8)
    with Device(
        server.url, token=created.join_token, budget=budget, on_round=rounds.append
    ) as device:
        assert accuracy(device.predict, TEST) > 0.9 and not device.status.model.personalised
        device.train((photos.pixels(), photos.labels), rounds=2)
        module = load_module(device.export("personal.safetensors"))
        expected = Predictor(device.export("personal.onnx")).probabilities(TEST.pixels())
    assert (module.classes, module.std) == (tuple(CLASSES), (0.25,) * 3)
    np.testing.assert_allclose(module(as_input(TEST)).softmax(1).detach(), expected, atol=1e-4)
    assert rounds[0].upload_bytes < 0.5 * rounds[0].download_bytes
    after = safetensors.torch.load_file(admin.download("own", "after.safetensors"))
    moved = {name for name, one in back.state_dict().items() if not one.equal(after.get(name, one))}
    assert {name.partition(".")[0] for name in moved} == {"conv2", "conv3", "shortcut", "fc"}

    again = admin.create("again", classes=CLASSES, image_size=SIDE, weights="after.safetensors")
    assert again.ladder[0].parameters == created.ladder[0].parameters
    assert accuracy(Predictor(admin.download("again", "again.onnx")).predict, TEST) > 0.9
    with pytest.raises(RefusedError, match="no size is within max_macs_fraction"):
        admin.download("own", "tiny.onnx", max_macs_fraction=0.001)


def test_the_command_imports_a_factory_from_the_current_folder(server):
    shutil.copy(modules.__file__, "my_nets.py")
    safetensors.torch.save_file(trained().state_dict(), "weights.safetensors")
    create = ("create", "--model", "my_nets:Residual", "--weights", "weights.safetensors")
    result = fedfit(*create, "cli-own", "--classes", "a,b", "--image-size", SIDE, env=server.env)
    assert (
        "no calibration images" in result.stderr
        and "head of 3 outputs is replaced" in result.stderr
    )
    write_folder(Path("photos"), 12)
    result = fedfit(
        *create, "cli-calibrated", "--classes", "a,b", "--calibration", "photos", env=server.env
    )
    assert "no calibration images" not in result.stderr and "fedfit join" in result.stdout
    out = fedfit_json("download", "cli-own", "--out", "model.onnx", env=server.env)["out"]
    assert not Predictor(out).info.trained


@cache
def creation(method="fedfit", **choice):
    request = NewFederation(name="f", classes=CLASSES, image_size=SIDE, method=method, rounds=2)
    choice = ModelChoice(**NORMALISATION, **choice)
    return prepare(request, choice, module=trained(), calibration=lambda _: patterns(30))


@pytest.mark.parametrize("method", ["fedavg", "heterofl", "lgmix", "local", "feddrop", "fedmap"])
def test_other_methods_start_from_it_too_with_layers_frozen(method):
    request, start = creation(method, freeze=("stem",))
    fleet = Fleet(
        Path("run"),
        {"a": (0.5, LocalSamples(patterns(48), patterns(12, 1)))},
        start,
        **dict(request),
    )
    assert accuracy(Predictor(fleet.run(2)["a"]).predict, TEST) > 0.8


def test_batch_norm_statistics_are_fixed_unless_they_are_to_be_shared():
    for policy, is_frozen in ((None, True), ("shared", False)):
        layout = creation(batch_norm=policy)[0].to_spec().layout
        assert layout.tensors["stem.1.mean"].frozen == is_frozen
        assert not layout.tensors["stem.1.gain"].frozen


@pytest.mark.parametrize(
    ("weights", "repairs", "message"),
    [
        ({"fc.bias": np.zeros(4, np.float32)}, {}, "'fc.bias' has shape"),
        ({"stem.1.variance": -np.ones(16, np.float32)}, {}, "negative variance"),
        ({"fc.bias": np.full(3, np.nan, np.float32)}, {}, "non-finite"),
        ({"extra": np.zeros(1, np.float32)}, {}, "unexpected tensor 'extra'"),
        ({}, {"rung1": np.zeros(1, np.float32)}, "'rung1' has shape"),
    ],
)
def test_the_coordinator_checks_the_weights_that_it_is_given(server, weights, repairs, message):
    request, start = creation()
    body = encode_creation(request, Start(start.weights | weights, start.repairs | repairs))
    response = server.request("POST", "/v1/federations/with-weights", content=body)
    assert response.status_code == 422 and message in response.json()["detail"]
    without = server.request("POST", "/v1/federations", json=request.model_dump(mode="json"))
    assert (
        without.status_code == 422 and server.request("GET", "/v1/federations/f").status_code == 404
    )
