"""The three promises: programs, stored files and devices of a release go on working."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from edge_sdk import Device, Predictor, load_module
from fedfit_core.formats import wire
from tests.release.surface import PINNED, surface
from tests.support.server import RunningCoordinator, eventually
from tests.support.signals import word


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda path: path.stem)
def facts(request):
    """Also unpacks the release's files into the current folder."""
    shutil.unpack_archive(request.param)
    facts = json.loads(Path("facts.json").read_text())
    return facts | {"photo": np.uint8(facts["photo"])}


def test_the_public_surface_only_grows_and_only_on_purpose():
    pinned, present = set(PINNED.read_text().splitlines()), surface()
    assert pinned - present == set()
    assert present - pinned == set(), "pin these with: python -m tests.release.surface"


def test_model_files_give_the_same_answer(facts):
    answer = Predictor("model.onnx").predict(facts["photo"])
    np.testing.assert_allclose(answer.probabilities, facts["probabilities"], atol=1e-5)
    image = (torch.from_numpy(facts["photo"]).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25
    probabilities = load_module("model.safetensors")(image).softmax(1)[0].detach()
    np.testing.assert_allclose(probabilities, facts["probabilities"], atol=1e-5)


def test_a_database_and_a_state_folder_carry_on_where_they_stopped(facts):
    with RunningCoordinator(Path.cwd()) as server, Device(server.url, state_dir="state") as device:
        served = server.request("GET", "/v1/federations/recorded/model.onnx").content
        now, then = (Predictor(one).predict(facts["photo"]) for one in (served, "shared.onnx"))
        np.testing.assert_allclose(now.probabilities, then.probabilities, atol=1e-5)
        answer = device.predict(facts["photo"])
        np.testing.assert_allclose(answer.probabilities, facts["probabilities"], atol=1e-5)
        assert device.train(rounds=1).images == 24 and device.status.rounds_trained == 3
        status = server.status(facts["federation"])
    assert (status["rounds_completed"], status["updates"], status["devices"]) == (3, 3, 1)


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("*.zip"))[1:], ids=lambda p: p.stem
)
def test_signals_sums_ledgers_and_changed_classes_carry_on(archive):
    shutil.unpack_archive(archive)
    later = json.loads(Path("facts.json").read_text())["later"]
    answer = Predictor("words.onnx").predict((word("rising"), 16_000))
    np.testing.assert_allclose(answer.probabilities, later["word"], atol=1e-4)
    with RunningCoordinator(Path.cwd()) as server:
        for name, then in later["devices"].items():
            with Device(server.url, state_dir=name) as device:
                answer = device.predict(np.array(then["input"]))
                np.testing.assert_allclose(answer.probabilities, then["probabilities"], atol=1e-4)
                assert sorted(one.label for one in device.added()) == sorted(then["labels"])
                result = device.train(rounds=1)
                assert (result.images, device.epsilon_spent) == (
                    then["images"],
                    then["epsilon_spent"],
                )
                assert result.model.classes[0] == "renamed"


def test_a_recorded_device_gets_answers_of_the_same_form(facts):
    with RunningCoordinator(Path.cwd(), location="new.db") as server:
        tokens = {facts["join_token"]: server.create(**facts["federation"])["join_token"]}
        for step in facts["exchange"]:
            recorded = base64.b64decode(step["answer"])
            response = replayed(server, step, tokens)
            assert response.status_code == step["status"], (step["path"], response.text)
            if "with_model" in step["path"]:
                (then, model), (now, own) = (
                    one.split(b"\n", 1) for one in (recorded, response.content)
                )
                assert set(forms_in(json.loads(then))) <= set(forms_in(json.loads(now)))
                assert tensor_forms(own) == tensor_forms(model)
            elif response.headers.get("content-type") == wire.MEDIA_TYPE:
                assert tensor_forms(response.content) == tensor_forms(recorded)
            elif recorded:
                then, now = json.loads(recorded), response.json()
                assert set(forms_in(then)) <= set(forms_in(now)), step["path"]
                if "device_token" in then:
                    tokens[then["device_token"]] = now["device_token"]
                    # A device refuses a blueprint with any key that it does not know.
                    assert now["spec"]["blueprint"] == then["spec"]["blueprint"]
                if version := then.get("version"):
                    eventually(lambda v=version: server.status(facts["federation"])["version"] >= v)
        assert server.status(facts["federation"])["updates"] == 2


def replayed(server, step, tokens):
    headers = dict(step["headers"])
    for old, new in tokens.items():
        headers["authorization"] = headers["authorization"].replace(old, new)
    body = base64.b64decode(step["body"])
    return server.request(step["method"], step["path"], None, headers=headers, content=body)


def tensor_forms(data):
    return {name: one[:2] for name, one in wire.read(data)[0].tensors.items()}


def forms_in(value, path=""):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from forms_in(inner, f"{path}/{key}")
    else:
        yield path, type(value)
