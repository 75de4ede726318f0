"""What a real device tells admins, and how it follows them."""

import pytest

from edge_sdk import BudgetError, DataError
from edge_sdk.agent.heartbeat import reason_for_ending
from fedfit import Admin
from tests.support.images import accuracy, patterns
from tests.support.server import ADMIN_TOKEN, eventually


@pytest.fixture
def admin(server):
    return Admin(server.url, token=ADMIN_TOKEN)


def test_a_device_reports_and_follows_a_rollback_that_its_hold_out_dislikes(
    server, admin, open_device, photos
):
    created = server.create(settings={"personal_head": False, "min_steps": 1}, rounds=25)
    name, device = created["name"], open_device(created, budget={"file_bytes": 10**6})
    device.train(photos, rounds=1)
    admin.pin(name, 1)
    good = device.train(photos)
    (seen,), latest = admin.devices(name), admin.versions(name, limit=1)[0]
    assert seen.hold_out_in_use == good.hold_out_accuracy >= latest.accuracy[0].hold_out_after > 0.7
    assert seen.hold_out_before is not None and latest.accuracy[0].rung == seen.rung
    assert seen.used.file_bytes == device.export("model.onnx").stat().st_size
    assert seen.used.macs_fraction <= seen.budget.macs_fraction == 1 / 16
    assert 100 < seen.used.memory_mb < seen.budget.memory_mb and seen.used.round_seconds > 0
    traffic = admin.status(name).traffic
    assert (
        traffic.uploaded_bytes < traffic.downloaded_bytes < 2.5 * traffic.uploaded_bytes
        and traffic.served_bytes
    )

    device.start(photos)
    device.wait()
    assert device.status.model.version == good.model.version
    before = accuracy(device.predict, patterns(60, seed=9))
    admin.rollback(name, 1)
    followed = device.train(photos, rounds=0)
    assert followed.model.version == 26 and followed.hold_out_accuracy < good.hold_out_accuracy
    assert accuracy(device.predict, patterns(60, seed=9)) < before


def test_a_device_that_sits_out_says_why_and_still_follows_a_rollback(server, admin, open_device):
    created = server.create()
    name, device = created["name"], open_device(created)

    def reasons():
        return [one.reason for one in admin.devices(name)]

    device.start()
    eventually(lambda: reasons() == ["it has no labelled images"])
    admin.rollback(name, 0)
    eventually(lambda: device.status.model and device.status.model.version == 1)
    device.pause()
    eventually(lambda: reasons() == ["the app paused training"])
    device.stop()
    assert reasons() == ["its run was stopped"]


def test_an_errors_text_stays_on_the_device_unless_it_is_about_the_budget():
    assert reason_for_ending(DataError("/home/me/private.jpg")) == "its run ended with a DataError"
    assert "memory_mb=5" in reason_for_ending(BudgetError("memory_mb", 5, 400))
