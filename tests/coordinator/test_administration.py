"""A federation's life, and what admins see of it."""

import pytest

from fedfit_coordinator.rounds import rules
from fedfit_coordinator.store.listings import DeviceFilter
from fedfit_coordinator.store.paging import Window
from fedfit_coordinator.store.tables import metadata
from fedfit_core.options import NewToken, PolicyChange
from fedfit_core.support.errors import InputError, RefusedError
from tests.support.harness import ADMIN
from tests.support.protocol import check_in, enrolment_request, model_report

ALL = Window(limit=1000)


def change(run, **values):
    run.coordinator.administration.change(ADMIN, "f", PolicyChange(**values))


def listed(run, **only):
    return run.coordinator.listings.devices("f", DeviceFilter(**only), ALL).items


def test_a_paused_federation_gives_out_no_work_but_takes_what_is_under_way(run):
    (device,) = run.create(1)
    task, set_paused = run.task(device), run.coordinator.administration.set_paused
    set_paused(ADMIN, "f", True)
    run.upload(device, task)
    assert run.sweep() == 1 and run.task(device) is None
    assert run.status().waiting_for == "an admin has paused the federation"
    assert listed(run)[0].reason == "the federation is paused"
    set_paused(ADMIN, "f", False)
    assert run.train(device) == 2


def test_a_finished_federation_is_extended_and_a_running_one_ended(run):
    one, other = run.create(2, rounds=1)
    assert run.train(one) == 1 and run.status().finished
    run.coordinator.administration.extend(ADMIN, "f", 5)
    assert run.train(one) == 2
    tasks = run.task(one), run.task(other)
    run.upload(one, tasks[0])
    change(run, rounds=2)
    with pytest.raises(RefusedError, match="called off"):
        run.upload(other, tasks[1])
    assert run.sweep() == 2 == run.status().updates and run.status().finished
    change(run, rounds=None, updates_per_round=1)
    assert run.train(one) == 3
    with pytest.raises(RefusedError, match="no last round"):
        run.coordinator.administration.extend(ADMIN, "f", 5)


def test_a_change_keeps_what_it_does_not_name_and_is_checked_as_a_whole(run):
    (device,) = run.create(1, updates_per_round=3, quorum=2, clip=2)
    assert run.train(device) == 0
    with pytest.raises(InputError, match="quorum cannot be above"):
        change(run, updates_per_round=1)
    change(run, updates_per_round=1, quorum=1)
    assert run.sweep() == 1 and run.status().policy["clip"] == 2
    run.train(device)
    with pytest.raises(InputError, match="completed 2 already"):
        change(run, rounds=1)


def test_deleting_leaves_only_the_audit_log_and_ended_tokens_and_frees_the_name(run):
    (device,) = run.create(1)
    run.train(device)
    run.coordinator.registry.accept_report(device, model_report())
    run.coordinator.administration.delete(ADMIN, "f")
    assert [t for t in metadata.tables if run.scalar(f"SELECT count(*) FROM {t}")] == [
        "audit_entries",
        "ended_tokens",
    ]
    with pytest.raises(RefusedError, match="deleted the federation"):
        run.task(device)
    assert run.train(run.create(1)[0]) == 1


def test_erasing_a_device_takes_its_update_out_of_a_round_that_is_being_closed(run):
    erased, other = run.create(2, updates_per_round=1, clip=0)
    run.train(erased, value=1)
    run.upload(erased, run.task(erased), value=100)
    (sealed,) = run.coordinator.closing.due_rounds()
    run.coordinator.access.erase_device(ADMIN, "f", erased.id)
    run.coordinator.closing.publish(sealed)
    for table in ("leases", "updates", "update_tensors"):
        assert run.scalar(f"SELECT count(*) FROM {table}") == 0
    with pytest.raises(RefusedError, match="erased this device"):
        run.task(erased)
    assert run.sweep() == 1 == run.status().updates == run.status().devices
    assert run.train(other, value=1) == 2 and run.biases(other).max() < 5


def test_each_device_says_why_it_is_not_training(run):
    *devices, _ = run.create(8, updates_per_round=3)
    gone, working, done, refused, queued, hot, revoked = devices
    run.task(gone)
    run.now += 400
    run.task(working), run.upload(done, run.task(done))
    with pytest.raises(RefusedError):
        run.coordinator.uploads.accept(refused, run.task(refused).id, b"junk")
    change(run, updates_per_round=2)
    run.task(queued)
    run.coordinator.leasing.check_in(hot, check_in(False, reason="it is hot"))
    run.coordinator.access.revoke_device(ADMIN, "f", revoked.id)
    assert [(one.state, (one.reason or "").split(":")[0]) for one in listed(run)] == [
        ("idle", "it left a task undone"),
        ("training", ""),
        ("waiting", "it waits for the next round"),
        ("waiting", "its last update was refused"),
        ("waiting", "it waits for a place in a round"),
        ("idle", "it is hot"),
        ("revoked", "an admin revoked it"),
        ("idle", "it has never asked for work"),
    ]
    assert [one.device_id for one in run.status().round.stragglers] == [working.id]
    assert [(d.id, d.training_since) for d in listed(run, state="training")] == [(working.id, 1400)]


def test_a_round_lists_its_updates_with_the_reasons_for_refusals(run):
    good, bad, late, absent = run.create(4)
    tasks = [run.task(device) for device in (good, bad, late, absent)]
    run.upload(good, tasks[0], images=7)
    with pytest.raises(RefusedError):
        run.upload(bad, tasks[1], value=float("nan"))
    run.now += 301
    run.sweep()
    with pytest.raises(RefusedError):
        run.upload(late, tasks[2])
    listings = run.coordinator.listings
    found = listings.tasks("f", 1, None, ALL).items
    assert [task.state for task in found] == ["accepted", "refused", "refused", "expired"]
    assert found[0].images == 7 and "non-finite" in found[1].reason
    assert found[2].reason == "it came too late: round 1 has closed"
    assert listings.tasks("f", 1, "refused", ALL).items == found[1:3]
    rounds = listings.rounds("f", ALL).items
    assert [(r.number, r.accepted, r.refused) for r in rounds] == [(2, 0, 0), (1, 1, 2)]
    assert rounds[1].upload_bytes == found[0].upload_bytes == run.status().traffic.uploaded_bytes
    assert run.status().traffic.dense_bytes == 8 * run.spec.layout.parameters()


def test_pages_cover_a_list_once_and_a_search_is_no_pattern(run):
    run.create(0)
    names = ["a", "100%", "1000", "a_c", "ABC", "c\\d", "é"]
    for name in names:
        run.enrol(request=enrolment_request(name=name))
    seen, window = [], Window(limit=3)
    for _ in range(3):
        page = run.coordinator.listings.devices("f", DeviceFilter(), window)
        seen, window = seen + [one.name for one in page.items], Window(page.next, 3)
    assert seen == names and page.next is None
    for search, found in {"0%": ["100%"], "a_": ["a_c"], "ab": ["ABC"], "\\": ["c\\d"]}.items():
        assert [one.name for one in listed(run, search=search)] == found


def test_channels_are_counted_by_the_updates_that_held_them(run):
    one, other = run.create(2)
    run.train(one, rung=4)
    run.train(one, rung=4, selection=run.spec.ladder[4] | {"conv1": [7, 0]})
    listings = run.coordinator.listings
    assert listings.channel_use("f").updates["conv1"] == [2, *[1] * 6, 2, *[0] * 24]
    held = listings.holdings("f", DeviceFilter(), ALL).items
    assert [(h.device_id, h.selection and h.selection["conv1"]) for h in held] == [
        (one.id, [7, 0]),
        (other.id, None),
    ]


def test_the_audit_log_has_each_change_once_and_nothing_that_failed(run):
    (device,) = run.create(1)
    coordinator = run.coordinator
    for _ in range(2):
        coordinator.administration.set_paused(ADMIN, "f", True)
        change(run, clip=3)
        coordinator.administration.set_pinned(ADMIN, "f", 0, True)
        coordinator.access.revoke_device(ADMIN, "f", device.id)
    with pytest.raises(RefusedError, match="no version 9"):
        coordinator.administration.roll_back(ADMIN, "f", 9)
    assert [(e.action, e.detail) for e in coordinator.listings.audit_log("f", ALL).items] == [
        ("revoke device", {"device": device.id}),
        ("pin", {"version": 0}),
        ("change", {"clip": 3}),
        ("pause", {}),
        ("create", {"method": "fedfit"}),
    ]
    assert not coordinator.listings.audit_log("other", ALL).items


def test_an_erased_device_does_not_come_back_by_itself(run):
    run.create(0)
    request = enrolment_request()
    device = run.coordinator.registry.device_for(run.enrol(request=request).device_token)
    run.coordinator.access.erase_device(ADMIN, "f", device.id)
    run.join_token = run.coordinator.access.create_token(
        ADMIN, NewToken(role="join", federation="f")
    ).token
    with pytest.raises(RefusedError, match="use a new state folder"):
        run.enrol(request=request)


def test_a_revoked_devices_updates_stay_out_of_the_round_under_way(run):
    done, sending, honest = run.create(3, clip=0, method="fedavg")
    tasks = [run.task(device) for device in (done, sending, honest)]
    run.upload(done, tasks[0], value=50)
    for device in (done, sending):
        run.coordinator.access.revoke_device(ADMIN, "f", device.id)
    with pytest.raises(RefusedError, match="revoked"):
        run.upload(sending, tasks[1], value=50)
    run.upload(honest, tasks[2], value=1)
    assert run.sweep() == 1 and run.biases(honest).tolist() == [1] * 4


def test_a_refusal_stays_on_record_when_the_device_tries_again(run):
    (device,) = run.create(1)
    with pytest.raises(RefusedError):
        run.upload(device, run.task(device), value=float("inf"))
    assert run.train(device) == 1
    (task,) = run.coordinator.listings.tasks("f", 1, "refused", ALL).items
    assert task.state == "accepted" and "non-finite" in task.reason


def test_a_large_fleet_is_sent_away_during_a_pause(run, monkeypatch):
    monkeypatch.setattr(rules, "_FLEET_AT_HAND", 1)
    device, _ = run.create(2)
    run.coordinator.administration.set_paused(ADMIN, "f", True)
    assert 8 <= run.ask(device).retry_after <= 16
