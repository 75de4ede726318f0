import random
import subprocess
import threading
import time

import pytest

from edge_sdk import InputError, Phase, StoppedError, UnreachableError
from edge_sdk.agent.heartbeat import Heartbeat
from edge_sdk.agent.retries import retry_delay
from tests.support.host import QuickHost
from tests.support.proxy import CUT_REPLY, LOSE_REPLY, LOSE_REQUEST, FlakyProxy
from tests.support.server import FEDFIT, RunningCoordinator, eventually


def test_delays_double_with_jitter_up_to_a_cap_and_never_undercut_a_hint():
    rng = random.Random(0)
    for failures, longest in [(1, 0.25), (2, 0.5), (5, 4), (8, 30), (10_000, 30)]:
        delays = {retry_delay(UnreachableError("away"), failures, rng) for _ in range(20)}
        assert len(delays) == 20 and all(longest / 2 <= delay <= longest for delay in delays)
    assert retry_delay(UnreachableError("away", 90), 1, rng) > 90


def test_losing_every_kind_of_reply_once_changes_nothing(server, open_device, photos):
    federation, failed = server.create(), set()

    def lose_each_once(method, path):
        if (kind := (method, path.partition("?")[0])) not in failed:
            failed.add(kind)
            return LOSE_REPLY
        return None

    with FlakyProxy(server, lose_each_once) as proxy:
        assert open_device(federation, url=proxy.url).train(photos, rounds=2).rounds_trained == 2
    status = server.status(federation)
    assert (status["devices"], status["updates"], status["rounds_completed"]) == (1, 2, 2)


def test_a_device_asks_again_when_a_power_cut_has_undone_its_lease(server, open_device, photos):
    gone = (404, {}, b'{"code": "not_found", "detail": "this device has no task 1"}')
    federation, answers, reports = server.create(), {"GET": gone, "PUT": gone}, []

    def forget_once(method, path):
        if "with_model" in path and "GET" in answers:
            return CUT_REPLY
        return answers.pop(method, None) if "/tasks/" in path else None

    with FlakyProxy(server, forget_once) as proxy:
        open_device(federation, url=proxy.url, on_round=reports.append).train(photos, rounds=1)
    assert not answers
    assert [(report.round, report.accepted) for report in reports] == [(1, False), (1, True)]
    assert server.status(federation)["updates"] == 1


def test_a_retry_hint_is_obeyed(server, open_device):
    answers, clock = [(503, {"Retry-After": 9}, b"<html>busy</html>")], QuickHost.clock
    began = clock.skipped
    with FlakyProxy(server, lambda *_: answers.pop() if answers else None) as proxy:
        open_device(server.create(), url=proxy.url).train(rounds=0)
    # Only the waits are skipped, so no slow moment can stand in for them.
    assert not answers and clock.skipped - began > 8


def test_an_upload_is_resumed_after_the_app_is_killed(server, open_device, photos):
    federation = server.create()
    with FlakyProxy(server, lambda method, _: LOSE_REQUEST if method == "PUT" else None) as proxy:
        flags = [
            "--token",
            federation["join_token"],
            "--data",
            photos,
            "--max-macs-fraction",
            "0.04",
        ]
        with subprocess.Popen([*FEDFIT, "join", proxy.url, *flags]) as app:
            eventually(lambda: any(method == "PUT" for method, _, _ in proxy.seen))
            app.kill()
    assert server.status(federation)["updates"] == 0
    phases = []
    device = open_device(on_status=lambda status: phases.append(status.phase))
    assert device.train(photos, rounds=1).model.trained
    assert Phase.TRAINING not in phases and server.status(federation)["updates"] == 1


def test_a_device_that_keeps_missing_deadlines_steps_down(server, open_device, photos):
    too_late = (409, {}, b'{"code": "round_closed", "detail": "round 1 has closed"}')
    answers, reports = [too_late] * 2, []

    def hold_up(method, _):
        if method == "PUT" and answers:
            time.sleep(3)
            return answers.pop()
        return None

    with FlakyProxy(server, hold_up) as proxy:
        open_device(
            server.create(deadline_seconds=3), url=proxy.url, on_round=reports.append
        ).train(photos, rounds=1)
    assert [(r.rung, r.accepted) for r in reports] == [(4, False), (4, False), (5, True)]


def test_a_device_rides_out_a_killed_coordinator(tmp_path, open_device, photos):
    with RunningCoordinator(tmp_path) as own:
        federation, reports = own.create(rounds=4), []

        def on_round(report):
            reports.append(report)
            if len(reports) == 2:
                own.kill()

        device = open_device(federation, url=own.url, on_round=on_round)
        device.start(photos)
        eventually(lambda: "cannot reach" in device.status.detail)
        own.start()
        assert device.wait(120).federation_finished
        assert [report.round for report in reports] == [1, 2, 3, 4]
        assert own.status(federation)["updates"] == 4


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("enrolment", InputError, "did not answer as a fedfit coordinator"),
        ("model", InputError, "a web page, as a network's sign-in page"),
    ],
)
def test_a_captive_portal_is_not_taken_for_an_answer(server, open_device, path, error, message):
    page = (200, {}, b"<html>Please log in</html>")
    with FlakyProxy(server, lambda _, asked: page if path in asked else None) as proxy:
        device = open_device(server.create(), url=proxy.url)
        with pytest.raises(error, match=message):
            device.train(rounds=0)


def test_loopback_traffic_ignores_a_proxy_in_the_environment(server, open_device, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    assert open_device(server.create()).train(rounds=0).model.version == 0


def test_heartbeats_go_on_during_long_work_and_none_follows_a_goodbye():
    said = []
    heartbeat = Heartbeat(said.append, lambda: None, 0.01)
    heartbeat.announce(None)
    eventually(lambda: len(said) > 3)
    heartbeat.announce("it has stopped")
    heartbeat.end()
    assert said == [None] * (len(said) - 1) + ["it has stopped"]


def test_a_heartbeat_that_hangs_does_not_hold_up_a_stop():
    hangs, is_over = threading.Event(), threading.Event()

    def hang(_):
        hangs.set()
        is_over.wait(60)

    def stop():
        raise StoppedError

    heartbeat = Heartbeat(hang, stop, 0.01)
    heartbeat.is_on = True
    assert hangs.wait(60)
    with pytest.raises(StoppedError):
        heartbeat.announce("the app paused training")
    heartbeat.end(), is_over.set()
