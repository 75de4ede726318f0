"""The round engine, on SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedfit_coordinator.learners.base import KEPT_ROUNDS
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import GRACE_SECONDS
from fedfit_core.support.errors import RefusedError
from tests.support.protocol import check_in


def test_models_of_different_shapes_combine_with_momentum_as_worked_by_hand(run):
    large, small = run.create(2, updates_per_round=2)
    narrow = run.spec.ladder[5]["conv1"]

    def biases():
        return run.served(large, 0)[0].arrays["conv1.bias"][[0, narrow]]

    run.train(large, rung=0, value=1, images=10)
    run.train(small, rung=5, value=5, images=30)
    # The mean change becomes the velocity, and a step is that change plus 0.7 of the velocity.
    # Where a quarter of the images held a channel, the change counts for a half.
    np.testing.assert_allclose(biases(), [1.7 * (10 * 1 + 30 * 5) / 40, 1.7 / 2], rtol=1e-6)
    # Only the narrow channels are held now, and the others stay.
    run.train(large, rung=5, value=2)
    run.train(small, rung=5, value=2)
    np.testing.assert_allclose(biases(), [6.8 + 2 + 0.7 * (2 + 0.7 * 4), 1.7 / 2], rtol=1e-6)


def test_an_update_may_hold_any_index_list(run):
    (device,) = run.create(1)
    selection = dict(run.spec.ladder[0], conv1=[9, 2])
    run.train(device, rung=0, value=3, selection=selection)
    biases = wire.decode(run.coordinator.downloads.for_task(device, run.task(device, 0).id))[0]
    assert np.flatnonzero(biases.arrays["conv1.bias"]).tolist() == [2, 9]


def test_by_default_one_device_closes_a_round_and_the_last_round_ends_it(run):
    (device,) = run.create(1, rounds=2)
    assert [run.train(device), run.train(device)] == [1, 2]
    reply = run.ask(device)
    assert reply.task is None and reply.progress.finished


def test_a_fast_device_does_not_close_rounds_over_a_slow_one(run):
    fast, slow = run.create(2)
    slow_task = run.task(slow)
    assert run.train(fast) == 0
    run.upload(slow, slow_task)
    assert run.sweep() == 1
    # The slow device has no lease in round 2 yet, but it was here a moment ago.
    assert run.train(fast) == 1
    run.now += GRACE_SECONDS + 1
    assert run.sweep() == 2


def test_a_device_that_leaves_is_not_waited_for(run):
    stays, leaves = run.create(2)
    run.task(leaves)
    assert run.train(stays) == 0
    run.coordinator.leasing.check_in(leaves, check_in(will_train=False))
    assert run.sweep() == 1


def test_the_deadline_closes_a_round_that_has_its_quorum(run):
    first, second, late = run.create(3, updates_per_round=3, quorum=2, deadline_seconds=60)
    late_task = run.task(late)
    assert late_task.seconds_left == 60
    run.train(first)
    assert run.train(second) == 0
    assert (
        run.status().waiting_for
        == "round 1 has 2 of 3 updates, 1 in training; it closes anyway in 60 s"
    )
    run.now += 61
    assert run.sweep() == 1
    with pytest.raises(RefusedError, match="round 1 has closed"):
        run.upload(late, late_task)


def test_a_round_below_its_quorum_outlasts_the_deadline_and_keeps_its_updates(run):
    first, second = run.create(2, quorum=2, deadline_seconds=60)
    run.train(first)
    run.now += 3600
    assert run.sweep() == 0
    assert "needs more devices" in run.status().waiting_for
    task = run.task(second)
    assert task.seconds_left == 60
    run.now += 3600
    run.upload(second, task)
    assert (run.sweep(), run.status().updates) == (1, 2)


def test_devices_turned_away_from_a_full_round_go_first_in_the_next(run):
    eager, patient = run.create(2, updates_per_round=1)
    task = run.task(eager)
    assert run.task(patient) is None
    run.upload(eager, task)
    run.now += 1
    run.sweep()
    assert run.task(eager) is None
    assert run.task(patient).round == 2


def test_asking_again_resumes_the_same_task(run):
    (device,) = run.create(1, updates_per_round=1)
    assert run.task(device) == run.task(device)


def test_a_repeated_upload_counts_once_and_a_different_one_is_refused(run):
    (device,) = run.create(1)
    task = run.task(device)
    run.upload(device, task)
    run.sweep()
    run.upload(device, task)
    with pytest.raises(RefusedError, match="another update already"):
        run.upload(device, task, value=2)
    assert run.status().updates == 1


def test_a_restart_carries_on_within_the_round(run):
    first, second = run.create(2, updates_per_round=2, method="fedavg")
    run.train(first, value=1)
    task = run.task(second)
    run.database.close()
    run.open()
    run.upload(second, task, value=3)
    assert run.sweep() == 1
    assert set(run.served(first, 5)[0].arrays["conv1.bias"]) == {2}


def test_a_round_that_several_sweepers_aggregate_is_published_once(run):
    (device,) = run.create(1)
    run.upload(device, run.task(device))
    (round_,) = run.coordinator.closing.due_rounds()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run.coordinator.closing.publish, [round_] * 4))
    assert (run.status().version, run.scalar("SELECT count(*) FROM versions")) == (1, 2)


def test_a_device_is_served_the_largest_trained_size_that_fits(run):
    (device,) = run.create(1)
    ladder = run.spec.ladder

    def served(rung):
        payload, facts = run.served(device, rung)
        return ladder.index(payload.selection), facts["trained"]

    assert served(1) == (1, False)
    for _ in range(3):
        run.train(device, rung=3)
    assert [served(0), served(4)] == [(3, True), (4, True)]
    # The full size has to catch up to half of the smallest one's rounds.
    for _ in range(2):
        run.train(device, rung=0)
    assert served(0) == (3, True)
    run.train(device, rung=0)
    assert served(0) == (0, True)


def test_old_payloads_are_dropped_and_their_metadata_stays(run):
    (device,) = run.create(1)
    for _ in range(KEPT_ROUNDS + 3):
        run.train(device)
    assert run.status().updates == KEPT_ROUNDS + 3
    assert run.scalar("SELECT count(DISTINCT update_id) FROM update_tensors") == KEPT_ROUNDS
    assert run.scalar("SELECT count(weights) FROM version_states") == KEPT_ROUNDS + 1


def test_an_update_is_stored_at_its_own_size(run):
    (device,) = run.create(1)
    run.train(device, rung=4)
    stored = run.scalar("SELECT sum(length(data)) FROM update_tensors")
    assert stored == 4 * run.spec.layout.parameters(run.spec.ladder[4])


def test_a_round_that_everyone_left_gives_the_next_device_its_full_time(run):
    first, second = run.create(2, deadline_seconds=60)
    run.task(first)
    run.coordinator.leasing.check_in(first, check_in(will_train=False))
    run.now += 59
    assert run.task(second).seconds_left == 60


def test_a_round_of_far_fewer_images_than_usual_moves_the_model_less(run):
    (device,) = run.create(1, settings={"server_momentum": 0})
    run.train(device, value=1, images=100)
    run.train(device, value=1, images=10)
    # Ten images are a fifth of the fifty that would make a full step.
    np.testing.assert_allclose(run.served(device, 5)[0].arrays["conv1.bias"], 1.2)
