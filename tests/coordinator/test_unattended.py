"""Rounds through dead devices, outages, pauses and jumps of the clock; rests; pruning."""

import asyncio
import math
import time

import numpy as np
import pytest
from sqlalchemy.exc import OperationalError

from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.aggregation import robust_changes
from fedfit_coordinator.background import Sweeper
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.listings import DeviceFilter
from fedfit_coordinator.store.paging import Window
from fedfit_core.messages.protocol import RESTING_REASON
from fedfit_core.options import PolicyChange
from fedfit_core.support.errors import Cause, RefusedError
from tests.support.harness import ADMIN
from tests.support.learning import spec_for
from tests.support.protocol import check_in, constant_changes


def states(run):
    page = run.coordinator.listings.devices("f", DeviceFilter(), Window(limit=10))
    return [one.state for one in sorted(page.items, key=lambda one: one.id)]


def pass_time(run, seconds, *alive):
    for _ in range(seconds // 10):
        run.now += 10
        for device in alive:
            run.coordinator.leasing.check_in(device, check_in(will_train=True))


def test_a_dead_device_is_given_up_within_45_seconds(run):
    alive, dead = run.create(2)
    task, _ = (run.task(device) for device in (alive, dead))
    run.upload(alive, task)
    pass_time(run, 30, alive)
    assert (run.sweep(), states(run)[1]) == (0, "training")
    pass_time(run, 10, alive)
    assert (run.sweep(), states(run)[1]) == (1, "idle")


@pytest.mark.parametrize("heartbeats", [True, False], ids=["with heartbeats", "simulated"])
def test_a_slow_device_has_until_the_deadline(run, heartbeats):
    if not heartbeats:
        run.coordinator = Coordinator(run.database, lambda: run.now, silence_seconds=math.inf)
    fast, slow = run.create(2)
    task = run.task(slow)
    assert task.seconds_left == 300 and run.train(fast) == 0
    pass_time(run, 290, *[slow] * heartbeats)
    assert run.sweep() == 0
    pass_time(run, 10, *[slow] * heartbeats)
    assert run.sweep() == 1


@pytest.mark.parametrize("network", [True, False], ids=["the network", "the coordinator"])
def test_after_an_outage_the_default_policy_waits_for_every_update(run, network):
    devices = run.create(3)
    tasks = [run.task(device) for device in devices]
    run.now += 3600
    if not network:
        run.coordinator.closing.allow_for_outage()
    for device, task in zip(devices, tasks, strict=True):
        assert run.sweep() == 0
        run.now += 10
        run.upload(device, task)
    assert (run.sweep(), run.status().updates) == (1, 3)


def test_the_allowance_is_given_even_if_another_query_succeeds_first(run, monkeypatch):
    done, slow = run.create(2)
    run.task(slow)
    run.train(done)
    sweeper = Sweeper(run.coordinator, Metrics(run.coordinator.inspection))

    def fail():
        raise OperationalError("", None, OSError("down"))

    with monkeypatch.context() as patch:
        patch.setattr(run.coordinator.closing, "due_rounds", fail)
        sweeper._close_rounds()
    run.now += 3600
    sweeper._read_progress([done.federation_id])
    assert not sweeper._close_rounds()


def test_a_pause_stops_the_deadlines_clock(run):
    done, slow = run.create(2)
    task, pause = run.task(slow), run.coordinator.administration.set_paused
    run.train(done)
    pause(ADMIN, "f", True)
    pass_time(run, 400, slow)
    assert run.sweep() == 0
    pause(ADMIN, "f", False)
    pass_time(run, 290, slow)
    assert run.sweep() == 0
    run.upload(slow, task)
    assert (run.sweep(), run.status().updates) == (1, 2)


@pytest.mark.parametrize("jump", [86_400, -86_400])
def test_a_jump_of_the_clock_neither_expires_nor_stalls_a_round(run, monkeypatch, jump):
    wall, steady = time.time(), time.monotonic()
    monkeypatch.setattr(time, "time", lambda: wall)
    monkeypatch.setattr(time, "monotonic", lambda: steady)
    run.coordinator = Coordinator(run.database)
    done, slow = run.create(2)
    run.task(slow)
    run.train(done)
    closed = []
    for seconds in (jump, *[29] * 10, 20):
        wall, steady = wall + seconds, steady + seconds * (seconds != jump)
        run.coordinator.closing.follow_clock()
        closed.append(run.sweep())
        run.coordinator.leasing.check_in(slow, check_in(will_train=True))
    assert closed == [*[0] * 11, 1]


def test_a_clock_that_went_back_across_a_restart_does_not_stall_a_round(run):
    done, dead = run.create(2)
    run.task(dead)
    run.train(done)
    run.now -= 900
    assert run.sweep() == 0
    run.now += 301
    assert run.sweep() == 1


def test_one_device_cannot_fill_an_asynchronous_round_with_leases_that_it_saved_up(run):
    hoarder, *others = run.create(3, asynchronous=True, updates_per_round=2, over_selection=1)
    tasks = []
    for _ in range(2):
        tasks.append(run.task(hoarder))
        assert [run.train(device) for device in others][-1] == len(tasks)
    run.upload(hoarder, tasks[0])
    with pytest.raises(RefusedError, match="counts once"):
        run.upload(hoarder, tasks[1])
    assert run.sweep() == 2


def test_devices_of_one_name_get_different_seeds(run):
    assert len({run.task(device).seed for device in run.create(3)}) == 3


def test_a_tiny_round_stays_tiny_after_momentum_has_carried_it(run):
    (device,) = run.create(1, max_weight=0, clip=0)
    run.train(device, value=0, images=10_000)
    before = run.biases(device)
    run.train(device, value=1, images=10)
    for _ in range(8):
        run.train(device, value=0, images=10_000)
    assert 0 < np.abs(run.biases(device) - before).max() < 0.01


@pytest.mark.parametrize("trim", [0.2, 0.5])
def test_a_robust_average_keeps_sparse_updates_signal_and_bounds_a_lone_outlier(trim):
    spec, rng, name = spec_for(), np.random.default_rng(0), "conv2.weight"
    updates = [constant_changes(spec.layout, spec.ladder[0]) for _ in range(10)]
    for update in updates:
        update.arrays[name] *= rng.random(update.arrays[name].shape) < 0.1
    mean = np.mean([update.arrays[name] for update in updates], axis=0)
    updates[0].arrays[name] *= 1000
    robust = robust_changes(spec.layout, trim, lambda _: updates, sparse=True)[name]
    np.testing.assert_allclose(robust, mean, atol=1e-6)


def test_an_open_ended_federation_rests_until_a_device_has_news(run):
    (device,) = run.create(1, patience=2)
    while task := run.task(device, may_rest=True):
        run.upload(device, task)
        assert run.sweep() <= 4
    status = run.status()
    assert (status.state, status.rounds_completed) == ("resting", 4)
    assert "stopped improving" in status.waiting_for
    assert run.train(device) == 5 and run.status().state == "running"


@pytest.mark.parametrize("fields", [{"patience": 0}, {"patience": 1, "rounds": 9}], ids=str)
def test_it_never_rests_with_no_patience_or_with_a_last_round(run, fields):
    (device,) = run.create(1, **fields)
    for _ in range(4):
        run.upload(device, run.task(device, may_rest=True))
        run.sweep()
    assert run.status().state == "running"


def test_a_long_poll_ends_when_a_finished_federation_is_extended(run):
    (device,) = run.create(1, rounds=1)
    run.train(device)

    async def poll():
        sweeper = Sweeper(run.coordinator, Metrics(run.coordinator.inspection))
        sweeping = asyncio.create_task(sweeper.run())
        waiting = sweeper.waiting.await_version(device.federation_id, 1, 60, or_until_active=True)
        extend = run.coordinator.administration.extend
        asyncio.get_running_loop().call_later(0.1, extend, ADMIN, "f", 1)
        progress = await waiting
        sweeper.stop()
        await sweeping
        return progress

    assert not asyncio.run(poll()).finished


def test_old_tasks_are_pruned_but_totals_and_each_devices_last_stay(run):
    gone, stays = run.create(2, updates_per_round=1, keep_rounds=0, max_staleness=1)
    for device in (gone, *[stays] * 18):
        run.train(device)
    assert run.scalar("SELECT count(*) FROM leases") == 19
    run.coordinator.administration.change(ADMIN, "f", PolicyChange(keep_rounds=8))
    assert run.train(stays) == run.status().updates == 20
    assert [run.scalar(f"SELECT count(*) FROM {one}") for one in ("leases", "updates")] == [9, 9]


def test_only_an_admins_act_is_told_as_final(run):
    run.create(0)
    tokens = [run.enrol().device_token for _ in range(2)]
    identify = run.coordinator.registry.device_for
    run.coordinator.access.erase_device(ADMIN, "f", identify(tokens[0]).id)
    run.coordinator.administration.delete(ADMIN, "f")
    for token, message, cause in (
        (tokens[0], "erased", Cause.SHUT_OUT),
        (tokens[1], "deleted", Cause.SHUT_OUT),
        ("device_other", "does not know", None),
    ):
        with pytest.raises(RefusedError, match=message) as refusal:
            identify(token)
        assert refusal.value.cause == cause


def test_a_straggler_of_a_closed_round_does_not_keep_a_dead_device_alive(run):
    alive, straggler, dead = run.create(3)
    run.task(straggler)
    run.train(alive)
    pass_time(run, 40, alive)
    assert run.sweep() == 1
    run.task(dead)
    run.train(alive)
    pass_time(run, 40, straggler)
    run.coordinator.leasing.check_in(straggler, check_in(will_train=False))
    assert run.sweep() == 2


def test_the_first_round_after_an_extension_waits_for_the_devices_that_rest(run):
    quick, slow = run.create(2, rounds=1)
    run.train(quick)
    run.coordinator.leasing.check_in(slow, check_in(will_train=False, reason=RESTING_REASON))
    run.now += 200
    run.coordinator.administration.extend(ADMIN, "f", 1)
    assert [run.train(quick), run.train(slow)] == [1, 2]
