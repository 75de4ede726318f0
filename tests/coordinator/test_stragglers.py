from collections import Counter

import numpy as np
import pytest

from fedfit_coordinator.rounds.tasks import RoundSealedError
from fedfit_core.support.errors import InputError, RefusedError


def test_spare_places_let_a_round_close_without_its_slowest_device(run):
    *fast, slow, extra = run.create(4, updates_per_round=2, over_selection=0.5)
    late, tasks = run.task(slow), [run.task(device) for device in fast]
    assert run.task(extra) is None
    for device, task in zip(fast, tasks, strict=True):
        run.upload(device, task)
    assert run.sweep() == 1
    with pytest.raises(RefusedError, match="round 1 has closed"):
        run.upload(slow, late)


def test_spare_places_never_leave_a_size_out_twice_running(run):
    fast, slow = run.create(2, updates_per_round=1, over_selection=1)
    closed_early = []
    for number in range(1, 5):
        task = run.task(slow, rung=0)
        closed_early.append(run.train(fast) == number)
        if not closed_early[-1]:
            run.upload(slow, task)
            assert run.sweep() == number
    assert closed_early == [False, True, False, True]


def test_every_device_gets_its_turn_however_eagerly_others_ask(run):
    devices, turns = run.create(6, updates_per_round=2), Counter()
    for _ in range(9):
        tasks = {}
        for index, device in enumerate(devices):
            run.now += 0.1
            tasks[index] = run.task(device, rung=index)
        for index, task in tasks.items():
            if task:
                turns[index] += 1
                run.upload(devices[index], task)
        run.sweep()
    assert len(turns) == 6 and max(turns.values()) - min(turns.values()) <= 1


def test_a_device_far_back_in_the_queue_is_told_when_to_return(run):
    first, *queue = run.create(9, updates_per_round=1)
    run.now += 3600
    task = run.task(first)
    run.now += 100
    run.upload(first, task)
    run.sweep()
    run.task(first)
    hints = []
    for device in queue:
        run.now += 0.1
        hints.append(run.ask(device).retry_after)
    assert hints[:2] == [None, None] and 40 <= hints[2] <= 80 and 240 <= hints[7] <= 480
    assert len({hint / (ahead - 1) for ahead, hint in enumerate(hints) if hint}) > 1


def test_a_federation_whose_devices_all_leave_carries_on_when_they_return(run):
    devices = run.create(2, updates_per_round=2, deadline_seconds=60)
    for device in devices:
        run.task(device)
    run.now += 10**6
    assert run.sweep() == 0
    assert [run.train(device) for device in devices] == [0, 1]


ASYNCHRONOUS = {"method": "fedavg", "asynchronous": True, "updates_per_round": 1}


def test_a_stale_update_counts_in_the_open_round_at_one_over_the_root(run):
    fast, slow = run.create(2, **ASYNCHRONOUS, over_selection=1)
    task = run.task(slow)
    assert [run.train(fast, value=1) for _ in range(3)] == [1, 2, 3]
    run.upload(slow, task, value=1)
    assert run.sweep() == 4
    np.testing.assert_allclose(run.biases(fast), 3 + 1 / np.sqrt(1 + 3))


def test_an_update_past_the_cap_is_refused_and_its_place_is_free(run):
    fast, slow, third = run.create(3, **ASYNCHRONOUS, over_selection=1, max_staleness=1)
    task = run.task(slow)
    run.train(fast)
    held = run.task(fast)
    assert run.coordinator.leasing.openings("f").free_places == 0
    run.upload(fast, held)
    run.sweep()
    assert run.task(third) and run.task(fast)
    with pytest.raises(RefusedError, match="round 1 has closed"):
        run.upload(slow, task)


def test_an_update_between_two_rounds_counts_when_it_is_sent_again(run):
    one, other = run.create(2, **ASYNCHRONOUS, over_selection=1)
    task = run.task(other)
    run.upload(one, run.task(one))
    with pytest.raises(RoundSealedError):
        run.upload(other, task)
    run.sweep()
    run.upload(other, task)
    assert (run.sweep(), run.status().updates) == (2, 2)


def test_a_method_that_cannot_use_stale_updates_says_so(run):
    with pytest.raises(InputError, match="'lgmix' cannot run asynchronously"):
        run.create(0, **ASYNCHRONOUS | {"method": "lgmix"})


def test_a_device_counts_once_in_an_asynchronous_round(run):
    slow, *fast = run.create(3, **ASYNCHRONOUS | {"updates_per_round": 2}, over_selection=1)
    task = run.task(slow)
    assert [run.train(device) for device in fast] == [0, 1]
    run.upload(slow, task)
    assert run.task(slow) is None and run.train(fast[0]) == 2


def test_after_an_outage_devices_get_time_to_bring_their_updates(run):
    devices = run.create(3, updates_per_round=3)
    tasks = [run.task(device) for device in devices]
    run.now += 3600
    run.coordinator.closing.allow_for_outage()
    for device, task in zip(devices, tasks, strict=True):
        assert run.sweep() == 0
        run.now += 10
        run.upload(device, task)
    assert (run.sweep(), run.status().updates) == (1, 3)
