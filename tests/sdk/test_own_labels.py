"""A device's own labels count at once, and leave it only in batches."""

from pathlib import Path

import numpy as np
import pytest

from edge_sdk import Predictor
from fedfit_export import protos
from tests.support.images import CLASSES, accuracy, patterns, write_folder
from tests.support.scripted import Stage
from tests.support.server import eventually, fedfit

TEST = patterns(60, seed=9)
TWO = TEST[TEST.labels < 2]


@pytest.fixture
def world():
    yield (made := Stage("db", classes=CLASSES, image_size=16, method="head"))
    made.database.close()


def teach(device, examples):
    for pixels, label in zip(examples.pixels(), examples.labels.tolist(), strict=True):
        device.add(pixels, label)


def test_an_empty_device_knows_two_classes_within_seconds_and_offline(world):
    with world.device() as device:
        device.train(rounds=0)
        world.is_away = True
        teach(device, patterns(10, labels=(0,)))
        eventually(lambda: device.status.model.personalised)
        assert max(device.predict(pixels).confidence for pixels in TEST.pixels()) < 0.8
        teach(device, patterns(10, seed=1, labels=(1,)))
        eventually(lambda: accuracy(device.predict, TWO) > 0.85)
        assert device.status.model.trained and device.status.waiting == {"rows": 10, "columns": 10}


def test_a_class_of_three_counts_here_and_goes_nowhere_else(world, caplog):
    photos = write_folder(write_folder(Path("photos"), 24, labels=(0, 1)), 3, seed=1, labels=(2,))
    checks = TEST[TEST.labels == 2]
    with world.device() as device:
        result = device.train(photos, rounds=1)
        assert result.waiting == {"checks": 3} and accuracy(device.predict, checks) > 0.5
        exported = Predictor(device.export("model.onnx"))
    assert accuracy(exported.predict, checks) == 0 < accuracy(exported.predict, TWO) - 0.85
    assert "does not know checks: too few images" in caplog.text
    assert world.scalar("SELECT sum(images) FROM batches") == 24


def test_an_exported_file_has_no_correction_but_in_its_head(world):
    photo = TEST.pixels()[0]
    with world.device() as device:
        device.train(write_folder(Path("photos"), 30), rounds=1)
        before = device.predict(photo).probabilities[2]
        device.add(photo, "checks")
        file = device.export("model.onnx").read_bytes()
        assert device.predict(photo).label == "checks"
    names = [one.name for one in protos.messages().ModelProto.FromString(file).graph.initializer]
    assert not any("corrections" in name for name in names)
    assert Predictor(file).predict(photo).probabilities[2] > 1.5 * before


def test_unlabelled_frames_leave_the_accuracy_figure(world):
    with world.device() as device:
        before = device.train(photos := write_folder(Path("photos"), 15), rounds=1)
        for pixels in patterns(200, seed=5).pixels():
            device.add(pixels)
        after = device.train(photos, rounds=0)
    assert (after.hold_out_accuracy, after.hold_out_images) == (before.hold_out_accuracy, 15)


@pytest.mark.parametrize("method", ["head", "fedfit"])
def test_with_three_photos_a_run_ends_as_usual_and_says_that_they_wait(server, method):
    federation = server.create(method=method, sizes=[])
    photos = write_folder(Path("photos"), 3, labels=(0,))
    words = (server.url, "--token", federation["join_token"], "--data", photos, "--rounds", 1)
    assert "Not sent yet: 3 of 'rows'" in fedfit("join", *words).stderr
    assert server.status(federation)["traffic"]["uploaded_bytes"] < 400


def test_an_upload_limit_makes_batches_larger_and_leaves_no_photo_out(server, open_device, photos):
    federation, reports = server.create(method="head", sizes=[]), []
    limits = {"macs_fraction": 1, "budget": {"upload_bytes": 9000}, "on_round": reports.append}
    result = open_device(federation, **limits).train(photos, rounds=1)
    assert reports[0].upload_bytes <= 9000 and (reports[0].images, result.waiting) == (60, {})


def test_a_device_computes_sizes_above_its_own(world):
    with world.device() as device:
        result = device.train(write_folder(Path("photos"), 12), rounds=1)
    assert result.macs_fraction < 0.07 and world.scalar("SELECT max(rung) FROM batches") == 0


def test_a_device_serves_the_very_model_that_an_admin_downloads(server, open_device, photos):
    for method in ("head", "fedfit"):
        federation = server.create(method=method, sizes=[], settings={"min_steps": 1})
        open_device(federation, macs_fraction=1, state_dir=method).train(photos, rounds=1)
        file = server.request("GET", f"/v1/federations/{federation['name']}/model.onnx").content
        newcomer = open_device(federation, macs_fraction=1, state_dir=f"new-{method}")
        ours = [newcomer.predict(pixels).probabilities for pixels in TEST.pixels()]
        np.testing.assert_allclose(ours, Predictor(file).probabilities(TEST.pixels()), atol=1e-5)
