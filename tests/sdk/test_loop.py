"""Hours of a device's life, on a clock that moves only while it waits."""

import os
from itertools import pairwise
from pathlib import Path

import pytest

from edge_sdk import Phase, RefusedError, UnreachableError, WaitTimeoutError
from edge_sdk.connection.transport import Work
from edge_sdk.local import dataset
from fedfit_core.class_changes import ClassChange
from tests.support.harness import ADMIN
from tests.support.images import CLASSES, patterns, write_folder
from tests.support.scripted import Stage

NEW = patterns(3, seed=7, side=16).pixels()


@pytest.fixture
def stage(request):
    def open_(**fields):
        made = Stage("db", classes=CLASSES, image_size=16, **fields)
        request.addfinalizer(made.database.close)
        return made

    return open_


@pytest.fixture
def few():
    return write_folder(Path("photos"), 12)


def test_an_absent_coordinator_is_tried_ever_less_often_and_nothing_is_lost(stage, few):
    world, reports = stage(rounds=3), []

    def script():
        yield lambda: reports
        world.is_away, began = True, world.now
        yield 1800
        gaps = [b - a for a, b in pairwise(at for _, at in world.requests if at > began)]
        assert gaps[0] <= 1 and all(15 <= gap <= 31 for gap in gaps[8:]) and len(gaps) > 50
        assert device.status.detail == "cannot reach it"
        world.is_away = False
        yield lambda: device.status.phase == Phase.IDLE

    with world.device(on_round=reports.append) as device:
        world.play(device, few, script())
    assert [(one.round, one.accepted) for one in reports] == [(1, True), (2, True), (3, True)]


def test_a_first_contact_gives_up_after_five_tries_and_a_later_one_only_at_its_timeout(stage, few):
    with (world := stage()).device() as device:
        world.is_away = True
        with pytest.raises(UnreachableError):
            device.train(few, rounds=1)
        assert world.counts() == {"enrol": 5}
        world.is_away = False
        device.train(few, rounds=0)
        world.is_away, began = True, world.now
        with pytest.raises(WaitTimeoutError, match="600 s while waiting: cannot reach it"):
            device.train(few, rounds=1, timeout=600)
    assert 600 < world.now - began < 602


def test_a_device_far_back_in_the_queue_stays_away_as_long_as_it_is_told(stage, few):
    world = stage()

    def turn_away(ask):
        del world.faults["request_task"]
        return Work(ask().reply.model_copy(update={"task": None, "retry_after": 200}))

    world.faults["request_task"] = turn_away
    with world.device() as device:
        assert device.train(few, rounds=1).rounds_trained == 1
    first, second = world.times("request_task")
    assert second - first == pytest.approx(200)


def test_a_device_with_nothing_new_rests_cheaply_and_a_new_file_wakes_it(stage, few):
    world = stage(method="head")

    def script():
        yield lambda: device.status.detail == "for new images"
        began = world.now
        yield 1200
        asked = world.counts(since=began)
        assert asked.keys() == {"await_version", "check_in"}
        assert asked["await_version"] <= 121 and 3 <= asked["check_in"] <= 5
        write_folder(few, 3, seed=5)
        yield 11
        assert device.status.rounds_trained == 2

    with world.device() as device:
        world.play(device, few, script())


def test_a_long_pause_gives_the_round_back_and_a_short_one_does_not(stage, few):
    world, pauses = stage(rounds=2), [10, 60]

    def pause_in_training(ask):
        if pauses:
            device.pause()
        return ask()

    def script():
        while pauses:
            yield lambda: device.status.phase == Phase.PAUSED
            yield pauses[0]
            is_held = "1 in training" in world.status().waiting_for
            assert is_held == (pauses.pop(0) < 30)
            device.resume()
            yield 0.01
        yield lambda: device.status.phase == Phase.IDLE

    world.faults["download_task_model"] = pause_in_training
    with world.device() as device:
        world.play(device, few, script())
        assert device.status.rounds_trained == 2 and world.counts()["download_task_model"] == 3


def test_a_finished_device_does_not_wait_long_for_a_round_that_lacks_devices(stage, few, caplog):
    with (world := stage(quorum=2)).device() as device:
        began, result = world.now, device.train(few, rounds=1)
    assert (result.rounds_trained, result.model.version) == (1, 0) and 15 < world.now - began < 20
    assert "not waiting any longer" in caplog.text


def test_a_deleted_photo_leaves_the_model_while_the_coordinator_is_away(stage, few):
    world = stage(method="head")

    def script():
        yield lambda: device.status.detail == "for new images"
        world.is_away = True
        yield 100
        before = device.predict(NEW[0])
        for file in (few / "rows").iterdir():
            file.unlink()
        yield 60
        assert device.predict(NEW[0]) != before
        rebuilt = sum(status.phase == Phase.PERSONALISING for status in world.statuses)
        yield 600
        assert sum(status.phase == Phase.PERSONALISING for status in world.statuses) == rebuilt

    with world.device() as device:
        world.play(device, few, script())


@pytest.mark.parametrize("during", ["download_model", "download_task_model", "upload_update"])
def test_classes_that_change_in_the_middle_of_a_step_are_followed(stage, few, during):
    world = stage(method="head")

    def change_first(ask):
        del world.faults[during]
        world.coordinator.administration.change_classes(ADMIN, "f", ClassChange(add=["dots"]))
        return ask()

    world.faults[during] = change_first
    with world.device() as device:
        result = device.train(few, rounds=1)
    assert result.rounds_trained == 1 and result.model.classes == (*CLASSES, "dots")
    assert result.model.trained and world.counts()["start_run"] == 2


def test_a_refresh_from_a_callback_is_done_before_the_run_goes_on(stage, few):
    world, reports = stage(), []

    def on_round(report):
        reports.append(report)
        device.refresh()

    with world.device(on_round=on_round) as device:
        assert device.train(few, rounds=2).rounds_trained == 2
    assert [one.round for one in reports] == [1, 2] and world.counts()["start_run"] == 3


def test_a_stream_of_samples_reaches_the_model_while_a_round_lacks_its_quorum(stage, few):
    world = stage(quorum=2)

    def rebuilds():
        return sum(status.phase == Phase.PERSONALISING for status in world.statuses)

    def script():
        yield lambda: device.status.rounds_trained
        before = rebuilds()
        for seed in range(1, 9):
            write_folder(few, 1, seed=seed)
            yield 1
        assert rebuilds() >= before + 3

    with world.device() as device:
        world.play(device, few, script())


def test_a_coordinator_that_takes_every_run_for_a_copy_is_not_asked_without_end(stage, few):
    def refuse(_):
        raise RefusedError("copied", "a copy has started")

    (world := stage()).faults["start_run"] = refuse
    with world.device() as device, pytest.raises(RefusedError, match="a copy"):
        device.train(few, rounds=1)
    assert world.counts() == {"enrol": 2, "start_run": 2}


def test_a_file_that_can_be_read_again_reaches_the_model(stage, few, monkeypatch):
    monkeypatch.setattr(dataset, "_FIRST_RELOAD_SECONDS", 0)
    world, file = stage(rounds=1), next(few.rglob("*.png"))
    content, stamp = file.read_bytes(), file.stat()

    def write(data):
        file.write_bytes(data)
        os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))

    def script():
        yield lambda: device.status.phase == Phase.IDLE
        world.statuses.clear()
        write(content)
        yield 30
        assert Phase.PERSONALISING in {status.phase for status in world.statuses}

    write(bytes(len(content)))
    with world.device() as device:
        world.play(device, few, script())
