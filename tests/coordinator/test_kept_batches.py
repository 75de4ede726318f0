"""Under `head`, each version is made from the batches that count and from nothing else."""

from pathlib import Path

import numpy as np
import pytest

from fedfit_coordinator.learners import tally
from fedfit_coordinator.store import batches
from fedfit_coordinator.store.listings import DeviceFilter
from fedfit_coordinator.store.paging import Window
from fedfit_core.formats import wire
from fedfit_core.messages.batches import BatchSync, Standing, Withdrawal, key_of
from fedfit_core.options import ModelRequest
from fedfit_core.support.errors import InputError, RefusedError
from fedfit_export import Predictor
from tests.support.harness import ADMIN, Harness
from tests.support.protocol import RUNG, batches_of, check_in, upload


def send(run, device, seed, rung=RUNG, **how):
    payload, facts = batches_of(run.spec, seed, rung, **how)
    upload(run, device, payload, facts, rung)
    run.sweep()
    return payload, facts


def head(run, device, rung=RUNG):
    return run.served(device, rung)[0].arrays["head.weight"]


def counts(run, device, rung=RUNG):
    return run.served(device, rung)[0].arrays["counts"].tolist()


def sync(run, device, facts, forget=()):
    members = [tuple(map(tuple, facts["members"][one])) for one in forget]
    gone = [Withdrawal(key=key_of(one), forgotten=one[0]) for one in members]
    return run.coordinator.batch_lists.sync(
        device, BatchSync(family=facts["family"], withdrawals=gone)
    )


def test_new_batches_add_to_a_devices_old_ones_and_none_counts_twice(run):
    (device,), seen = run.create(1, method="head"), []
    for seed in (0, 1, 0):
        send(run, device, seed)
        seen.append(counts(run, device))
    assert seen == [[8, 8], [16, 16], [16, 16]]
    assert run.scalar("SELECT count(*) FROM update_tensors") == 0


@pytest.mark.parametrize("action", ["erase_device", "revoke_device"])
def test_a_device_that_is_shut_out_leaves_no_trace_in_the_next_version(run, action):
    stays, leaves = run.create(2, method="head", updates_per_round=1)
    send(run, stays, 0)
    before = head(run, stays)
    send(run, leaves, 1)
    getattr(run.coordinator.access, action)(ADMIN, "f", leaves.id)
    assert np.array_equal(head(run, stays), before)
    send(run, stays, 2)
    assert run.status().rounds_completed == 3


def test_an_admin_can_keep_a_revoked_devices_batches_and_take_that_back(run):
    stays, leaves = run.create(2, method="head", updates_per_round=1)
    send(run, stays, 0), send(run, leaves, 1)
    for keep, count in ((True, 16), (False, 8), (True, 16)):
        status = run.coordinator.access.revoke_device(ADMIN, "f", leaves.id, keep=keep)
        assert counts(run, stays) == [count, count] and bool(status.set_aside) != keep


def test_erasing_the_only_device_leaves_an_untrained_model(run):
    only, onlooker = run.create(2, method="head", updates_per_round=1, rounds=1)
    untrained = head(run, onlooker)
    send(run, only, 0)
    assert run.served(onlooker, RUNG)[1]["trained"]
    run.coordinator.access.erase_device(ADMIN, "f", only.id)
    assert np.array_equal(head(run, onlooker), untrained)
    assert not run.served(onlooker, RUNG)[1]["trained"]


@pytest.mark.parametrize("how", ["erase", "forget"])
def test_what_has_gone_is_in_no_kept_version_and_nowhere_in_the_files(how):
    run = Harness("coordinator.db")
    stays, leaves = run.create(2, method="head", updates_per_round=1, classes=("a", "b", "c"))
    send(run, stays, 0)
    before = head(run, stays)
    # The class has one batch, so each version's mean of it is that batch's.
    payload, facts = send(run, leaves, 1, labels=(2,))
    run.coordinator.administration.set_pinned(ADMIN, "f", 2, True)
    traces = [array[0, :8].tobytes() for name, array in payload.arrays.items() if "means" in name]
    traces.append(head(run, stays)[0, :8].tobytes())

    def found():
        content = b"".join(file.read_bytes() for file in Path().glob("coordinator.db*"))
        return [trace in content for trace in traces]

    assert all(found())
    if how == "erase":
        run.coordinator.access.erase_device(ADMIN, "f", leaves.id)
    else:
        sync(run, leaves, facts, forget=[0])
    assert not any(found())
    run.coordinator.administration.roll_back(ADMIN, "f", 2)
    assert np.array_equal(head(run, stays), before)
    wanted = (ModelRequest(version=number, rung=RUNG) for number in (2, 1))
    files = (run.coordinator.downloads.for_admin("f", one, "onnx") for one in wanted)
    old, first = (Predictor(file.content) for file in files)
    photo = np.full((8, 8, 3), 90, np.uint8)
    assert old.predict(photo).probabilities == first.predict(photo).probabilities
    run.database.close()


def test_a_rollback_sets_later_batches_aside_and_can_itself_be_taken_back(run):
    one, other = run.create(2, method="head", updates_per_round=1)
    send(run, one, 0)
    first, (_, facts) = head(run, one), send(run, other, 1)
    second, administration = head(run, one), run.coordinator.administration
    assert administration.roll_back(ADMIN, "f", 1) == 3 and np.array_equal(head(run, one), first)
    listed = sync(run, other, facts)
    assert {batch.standing for batch in listed.batches} == {Standing.KEPT}
    assert listed.set_aside == "an admin has gone back to a version without 16 images of its own"
    send(run, other, 1), send(run, one, 2)
    assert counts(run, one) == [16, 16]
    administration.roll_back(ADMIN, "f", 2)
    assert np.array_equal(head(run, one), second) and not sync(run, other, facts).set_aside


def test_a_device_whose_labels_contradict_the_others_is_set_aside_and_named(run):
    *honest, careless = run.create(4, method="head", updates_per_round=1)
    for seed, device in enumerate(honest):
        send(run, device, seed)
    before, (payload, facts) = head(run, careless), batches_of(run.spec, 9)
    payload.arrays["labels"][:] = 1 - payload.arrays["labels"]
    upload(run, careless, payload, facts)
    assert run.sweep() == 4 and np.array_equal(head(run, careless), before)
    listed = run.coordinator.listings.devices("f", DeviceFilter(), Window()).items
    told = {one.id: one.set_aside for one in listed if one.set_aside}
    assert told == {careless.id: sync(run, careless, facts).set_aside}
    assert "its 'a' looks like the other devices' 'b'" in told[careless.id]
    assert not sync(run, careless, facts, forget=range(4)).set_aside


def test_huge_features_cannot_take_over_the_head(run):
    *honest, hostile = run.create(3, method="head", updates_per_round=1)
    for seed, device in enumerate(honest):
        send(run, device, seed)
    before = head(run, hostile)
    send(run, hostile, 9, scale=-1000)
    assert np.array_equal(head(run, hostile), before)


def test_a_change_reads_only_the_batches_that_have_changed(run, monkeypatch):
    monkeypatch.setattr(tally, "_WORTH_KEEPING", 0)
    devices, asked, read = run.create(6, method="head", updates_per_round=1), [], batches.payloads
    for seed, device in enumerate(devices):
        _, facts = send(run, device, seed)
    monkeypatch.setattr(
        batches, "payloads", lambda link, rows: asked.extend(rows) or read(link, rows)
    )
    sync(run, devices[-1], facts, forget=[0])
    run.coordinator.access.erase_device(ADMIN, "f", devices[-1].id)
    send(run, devices[0], 7)
    assert len(set(asked)) <= 12 and counts(run, devices[0]) == [48, 48]


def test_a_device_with_nothing_to_send_closes_a_round_and_changes_nothing(run):
    (device,) = run.create(1, method="head")
    send(run, device, 0)
    first = head(run, device)
    for number in range(2, 10):
        upload(run, device, wire.Payload(), {"images": 3, "repeats": ""})
        assert run.sweep() == number
    assert np.array_equal(head(run, device), first)


def test_a_device_that_rests_or_dies_with_a_lease_still_counts_towards_the_quorum(run):
    away, works = run.create(2, method="head", quorum=2)
    send(run, away, 0), send(run, works, 1)
    run.task(away, RUNG)
    send(run, works, 2)
    assert run.sweep() == 1
    run.now += 41
    assert run.sweep() == 2
    run.coordinator.leasing.check_in(away, check_in(will_train=False))
    send(run, works, 3)
    assert run.sweep() == 3


def test_a_larger_rung_learns_a_class_that_only_a_smaller_device_has(run):
    large, small = run.create(2, method="head", quorum=2)
    send(run, large, 0, labels=(0, 0))
    send(run, small, 1, RUNG + 1, labels=(1, 1))
    assert min(counts(run, large)) > 0


def _set(name, value):
    return lambda payload: payload.arrays[name].fill(value)


@pytest.mark.parametrize(
    ("spoil", "report", "message"),
    [
        (_set("rung4/means", np.nan), {}, "NaN"),
        (_set("counts", 3), {}, "fewer than 4 samples"),
        (_set("labels", 2), {}, "unknown class"),
        (lambda payload: payload.arrays.pop("rung5/means"), {}, "rung5/means"),
        (id, {"images": 3}, "and reports 3"),
        (id, {"steps": 5}, "take no steps"),
        (id, {"repeats": "x"}, "only an empty update"),
        (id, {"members": []}, "does not name"),
        (id, {"members": 4 * [[[1], [2], [3], [4]]]}, "counts a sample twice"),
    ],
)
def test_bad_batches_are_refused_and_leave_nothing(run, spoil, report, message):
    (device,) = run.create(1, method="head")
    payload, facts = batches_of(run.spec, 0)
    spoil(payload)
    with pytest.raises((InputError, RefusedError), match=message):
        upload(run, device, payload, facts | report)
    assert run.scalar("SELECT count(*) FROM updates") == 0
