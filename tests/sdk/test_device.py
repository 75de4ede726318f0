"""The public SDK, against a real coordinator and with real workers."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from edge_sdk import (
    BudgetError,
    DataError,
    InputError,
    Phase,
    Predictor,
    RefusedError,
    StateError,
    StoppedError,
    UnreachableError,
    WaitTimeoutError,
)
from tests.support.images import CLASSES, accuracy, patterns, write_folder
from tests.support.server import eventually, workers_of

TEST = patterns(60, seed=9)
NOBODY_LISTENS = "http://127.0.0.1:1"


def test_an_app_trains_predicts_and_exports_and_stays_as_it_was(server, photos):
    """It has no __main__ guard, and files of its own that could shadow other modules."""
    for name in ("export", "coordinator", "torch", "onnx"):
        Path(f"{name}.py").write_text("raise SystemExit('the app file was imported')")
    Path("app.py").write_text(f"""
import logging, os, random, signal, sys
import numpy, psutil

def global_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    root = logging.getLogger()
    return dict(os.environ), os.nice(0), os.getcwd(), handlers, root.level, [*root.handlers]

del os.environ["ORT_DISABLE_TELEMETRY"]
before = global_state()
from edge_sdk import Budget, Device

seeds = random.getstate(), numpy.random.get_state()[1].tobytes()
url, token = {server.url!r}, {server.create(sizes=[1, 1 / 16])["join_token"]!r}
budget = Budget(memory_mb=900, latency_ms=50, macs_fraction=1 / 16)
with Device(url, token=token, state_dir="state", budget=budget) as device:
    device.train("photos/", rounds=4)
    print(device.predict("photos/checks/0-2.png").label)
    device.export("model.onnx")
assert global_state() == before
assert (random.getstate(), numpy.random.get_state()[1].tobytes()) == seeds
assert "torch" not in sys.modules and not psutil.Process().children()
""")
    app = subprocess.run([sys.executable, "app.py"], capture_output=True, text=True)
    assert (app.stdout, app.stderr) == ("checks\n", "")
    predictor = Predictor("model.onnx")
    assert predictor.info.version == 4 and accuracy(predictor.predict, TEST) > 0.9


def test_a_restarted_device_predicts_offline_and_carries_on_without_its_token(
    server, open_device, photos
):
    federation, phases = server.create(), []
    with open_device(federation) as device:
        assert device.train(photos, rounds=2).rounds_trained == 2
        before = device.predict(TEST.pixels()[0])
    with open_device(url=NOBODY_LISTENS) as device:
        assert device.predict(TEST.pixels()[0]) == before
    with open_device(on_status=lambda status: phases.append(status.phase)) as device:
        assert device.train(photos, rounds=1).rounds_trained == 1
        assert device.status.rounds_trained == 3
    assert Phase.TRAINING in phases and Phase.MEASURING not in phases
    assert server.status(federation)["devices"] == 1


def test_a_first_prediction_fetches_a_model_that_says_it_is_untrained(server, open_device):
    device = open_device(server.create())
    with ThreadPoolExecutor(3) as pool:
        assert {p.label for p in pool.map(device.predict, TEST.pixels()[:3])} <= set(CLASSES)
    assert not device.status.model.trained


@pytest.mark.real_worker
def test_background_training_takes_added_images_while_predictions_go_on(server, open_device):
    federation, reports, done = server.create(), [], threading.Event()

    def on_round(report):
        reports.append(report)
        raise RuntimeError("a bug in the app's callback")

    def keep_predicting():
        while not done.wait(0.005):
            assert sum(device.predict(TEST.pixels()[0]).probabilities) == pytest.approx(1, abs=1e-4)

    device = open_device(federation, on_round=on_round)
    device.start()
    with ThreadPoolExecutor(2) as pool:
        predicting = [pool.submit(keep_predicting) for _ in range(2)]
        try:
            eventually(lambda: "labelled images" in device.status.detail)
            with pytest.raises(StateError, match="training already"):
                device.start()
            examples = patterns(60)
            for pixels, label in zip(examples.pixels(), examples.labels, strict=True):
                device.add(pixels, CLASSES[label])
            eventually(lambda: accuracy(device.predict, TEST) > 0.9 and device.status.model.trained)
            eventually(lambda: reports and reports[-1].images > 45)
        finally:
            done.set()
    assert [future.result() for future in predicting] == [None, None]
    device.stop()
    assert (device.status.phase, device.wait(), workers_of(os.getpid())) == (Phase.IDLE, None, [])


def test_training_waits_for_the_apps_consent_and_pauses_within_a_round(server, open_device, photos):
    federation, consent = server.create(settings={"min_steps": 100_000}), threading.Event()
    device = open_device(federation, may_train=consent.is_set)
    device.start(photos)
    eventually(lambda: "may_train" in device.status.detail)
    assert server.status(federation)["waiting_for"] == "round 1 waits for its first device"
    assert device.predict(TEST.pixels()[0]).label in CLASSES
    consent.set()
    eventually(lambda: device.status.phase == Phase.TRAINING)
    device.pause()
    eventually(lambda: device.status.phase == Phase.PAUSED)
    device.resume()
    eventually(lambda: device.status.phase == Phase.TRAINING)
    assert "1 in training" in server.status(federation)["waiting_for"]
    device.stop()
    assert "in training" not in server.status(federation)["waiting_for"]


@pytest.mark.real_worker
def test_a_device_whose_worker_is_killed_for_memory_steps_down(server, open_device, photos):
    federation, reports = server.create(settings={"min_steps": 400}), []
    device = open_device(federation, on_round=reports.append)
    device.start(photos, rounds=1)
    eventually(lambda: device.status.phase == Phase.TRAINING)
    # Held still, so that the round cannot end before the kill.
    device.pause()
    eventually(lambda: device.status.phase == Phase.PAUSED)
    (worker,) = eventually(lambda: workers_of(os.getpid()))
    worker.kill()
    device.resume()
    assert device.wait(120).rounds_trained == 1
    assert [report.rung for report in reports] == [5]


@pytest.mark.real_worker(measures=True)
def test_upload_and_file_budgets_hold(server, open_device, photos):
    reports, budget = [], {"upload_bytes": 60_000, "file_bytes": 15_000}
    device = open_device(
        server.create(), macs_fraction=None, budget=budget, on_round=reports.append
    )
    device.train(photos, rounds=3)
    assert all(30_000 < report.upload_bytes <= 60_000 for report in reports)
    assert device.export("model.onnx").stat().st_size <= 15_000


def test_a_waiting_device_says_what_for_when_its_time_is_up(server, open_device, photos):
    federation = server.create(updates_per_round=2)
    device = open_device(federation)
    device.start(photos)
    eventually(lambda: "round 1 has 1 of 2 updates; it needs more devices" in device.status.detail)
    assert device.status.phase == Phase.WAITING
    with pytest.raises(WaitTimeoutError, match="1 of 2 updates"):
        device.wait(0.1)
    device.stop()
    with pytest.raises(WaitTimeoutError, match=r"timed out after 0\.5 s while"):
        device.train(photos, timeout=0.5)


def test_the_usual_mistakes_are_named(server, open_device, photos, state_here):
    federation = server.create()
    Path("empty").mkdir()
    for options, data, error, message in [
        ({"token": None}, photos, InputError, "join token is needed"),
        ({"token": "join_wrong"}, photos, RefusedError, "does not know that join token"),
        ({"url": NOBODY_LISTENS}, photos, UnreachableError, "cannot reach .*127.0.0.1:1"),
        ({"url": "ftp://host"}, photos, InputError, "not a coordinator's URL"),
        ({}, "missing", DataError, "no folder or file .*missing"),
        ({}, ".", DataError, "state folder must lie outside"),
        ({}, "empty", DataError, "no images in .*empty"),
        ({}, photos / "rows", DataError, "no image has a label"),
        ({"macs_fraction": 0.01}, photos, BudgetError, r"would is macs_fraction=0\.03"),
        ({"token": server.create()["join_token"]}, photos, StateError, "use a new state folder"),
    ]:
        with pytest.raises(error, match=message), open_device(federation, **options) as device:
            device.train(data, rounds=1)
    assert server.status(federation)["devices"] == 1


def test_a_background_failure_reaches_the_status_and_wait(server, open_device):
    device = open_device(token="join_wrong")
    device.start()
    with pytest.raises(RefusedError):
        device.wait()
    assert device.status.phase == Phase.FAILED and isinstance(device.status.error, RefusedError)


def test_a_device_that_may_not_train_follows_the_federation_to_its_end(server, open_device, photos):
    federation = server.create(rounds=2)
    Path("watched/rows").mkdir(parents=True)
    Path("watched/rows/half-copied.jpg").write_bytes(b"\xff\xd8")
    idle = open_device(federation, state_dir="idle", may_train=lambda: False)
    idle.start("watched")
    eventually(lambda: idle.status.phase == Phase.PAUSED)
    open_device(federation).train(photos)
    result = idle.wait(120)
    assert (result.rounds_trained, result.federation_finished, result.model.version) == (0, True, 2)


def test_closing_from_a_callback_ends_the_run_and_frees_the_folder(server, open_device, photos):
    device = open_device(server.create(), on_round=lambda _: device.close())
    with pytest.raises(StoppedError):
        device.train(photos)
    assert open_device().status.rounds_trained == 1


def test_a_model_from_a_looser_budget_is_flagged_and_then_replaced(server, open_device, caplog):
    with open_device(server.create()) as device:
        assert device.export("model.onnx").stat().st_size > 20_000
    device = open_device(budget={"file_bytes": 20_000})
    device.export("model.onnx")
    assert "predates file_bytes=20000" in caplog.text
    caplog.clear()
    device.train(rounds=0)
    assert device.export("model.onnx").stat().st_size <= 20_000 and not caplog.text


def test_a_copied_state_folder_becomes_a_second_device_while_the_first_runs(server, open_device):
    federation = server.create()
    first = open_device(federation, state_dir="a")
    first.start()
    eventually(lambda: first.status.phase == Phase.WAITING)
    shutil.copytree("a", "b")
    # The copy starts first, so it is the running original that has to become the new device.
    second = open_device(state_dir="b")
    second.train(rounds=0)
    eventually(lambda: server.status(federation)["devices"] == 2)
    first.stop()
    for device in (first, second):
        device.train(rounds=0)
    assert server.status(federation)["devices"] == 2


def test_devices_of_both_engines_share_rounds_and_a_device_can_change_its_own(server, open_device):
    federation = server.create(rounds=8, quorum=2)
    folders = [write_folder(Path(f"own{n}"), 40, n, (n, n + 1)) for n in range(2)]
    for engines in (("onnx", "torch"), ("torch", "onnx")):
        devices = [
            open_device(federation, state_dir=f"state{n}", engine=engines[n], lean=0)
            for n in range(2)
        ]
        for device, folder in zip(devices, folders, strict=True):
            device.start(folder, rounds=4)
        assert tuple(device.wait(200).engine for device in devices) == engines
        for device in devices:
            device.close()
    assert server.status(federation)["updates"] == 16
    assert accuracy(devices[0].predict, patterns(60, seed=9)) > 0.8


@pytest.mark.real_worker
def test_an_engine_that_is_unknown_or_finds_no_gpu_is_named(
    server, open_device, photos, monkeypatch
):
    with pytest.raises(InputError, match="engine must be one of auto, onnx, torch, torch-gpu"):
        open_device(engine="cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if sys.platform != "darwin":
        with pytest.raises(InputError, match="finds no GPU"):
            open_device(server.create(), engine="torch-gpu").train(photos, rounds=1)
