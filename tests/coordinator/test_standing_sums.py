"""Under `head`, each version is made from every device's latest sums and from nothing else."""

import numpy as np
import pytest

from fedfit_core.formats import wire
from fedfit_core.messages.protocol import UpdateReport
from fedfit_core.methods.statistics import SUMS, FeatureStatistics, feature_count
from fedfit_core.support.errors import InputError, RefusedError
from tests.support.harness import ADMIN
from tests.support.protocol import check_in

RUNG, IMAGES = 4, 12


def sums_of(spec, seed, rung=RUNG, scale=1, labels=(0, 1)):
    payload, rng = wire.Payload(spec.ladder[rung]), np.random.default_rng(seed)
    labels = np.resize(labels, IMAGES)
    for one in range(rung, len(spec.ladder)):
        sums = FeatureStatistics.empty(2, width := feature_count(spec.blueprint, spec.ladder[one]))
        features = scale * (rng.normal(size=(IMAGES, width)) + labels[:, None])
        sums.add_images(features, labels, np.ones(IMAGES))
        payload = payload.with_extras(sums.pack(one), SUMS)
    return payload


def send(run, device, payload, rung=RUNG, **report):
    body = wire.encode(
        payload, UpdateReport(**{"images": IMAGES, "steps": 0} | report, loss=0, seconds=0)
    )
    run.coordinator.uploads.accept(device, run.task(device, rung).id, body)
    return wire.digest_of(body)


def head(run, device, rung=RUNG):
    return run.served(device, rung)[0].arrays["head.weight"]


def test_new_sums_replace_a_devices_old_ones_and_the_others_still_stand(run):
    one, other = run.create(2, method="head", updates_per_round=1)
    heads = []
    for device, seed in ((other, 0), (one, 1), (one, 2), (one, 1)):
        send(run, device, sums_of(run.spec, seed))
        run.sweep()
        heads.append(head(run, one))
    assert np.array_equal(heads[1], heads[3])
    assert not any(np.allclose(heads[1], heads[index]) for index in (0, 2))
    assert run.scalar("SELECT count(DISTINCT update_id) FROM update_tensors") == 2


@pytest.mark.parametrize("action", ["erase_device", "revoke_device"])
def test_a_device_that_is_shut_out_leaves_no_trace_in_the_next_version(run, action):
    stays, leaves = run.create(2, method="head", updates_per_round=1)
    send(run, stays, sums_of(run.spec, 0))
    run.sweep()
    before = head(run, stays)
    send(run, leaves, sums_of(run.spec, 1))
    run.sweep()
    getattr(run.coordinator.access, action)(ADMIN, "f", leaves.id)
    assert np.array_equal(head(run, stays), before)
    send(run, stays, sums_of(run.spec, 2))
    assert run.sweep() == 3


def test_erasing_the_only_device_leaves_an_untrained_model(run):
    only, onlooker = run.create(2, method="head", updates_per_round=1, rounds=1)
    untrained = head(run, onlooker)
    send(run, only, sums_of(run.spec, 0))
    assert run.sweep() == 1 and run.served(onlooker, RUNG)[1]["trained"]
    run.coordinator.access.erase_device(ADMIN, "f", only.id)
    assert np.array_equal(head(run, onlooker), untrained)
    assert not run.served(onlooker, RUNG)[1]["trained"]


def test_a_repeat_closes_a_round_and_outlasts_the_time_for_which_updates_are_kept(run):
    (device,) = run.create(1, method="head")
    digest = send(run, device, sums_of(run.spec, 0))
    run.sweep()
    first = head(run, device)
    for number in range(2, 10):
        send(run, device, wire.Payload(), repeats=digest)
        assert run.sweep() == number
    assert np.array_equal(head(run, device), first)
    with pytest.raises(RefusedError, match="it repeats is not here"):
        send(run, device, wire.Payload(), repeats="1-00000000")


def test_a_resting_device_counts_towards_the_quorum(run):
    rests, works = run.create(2, method="head", quorum=2)
    for device in (rests, works):
        send(run, device, sums_of(run.spec, 0))
    assert run.sweep() == 1
    run.coordinator.leasing.check_in(rests, check_in(will_train=False))
    send(run, works, sums_of(run.spec, 1))
    assert run.sweep() == 2


def test_a_larger_rung_learns_a_class_that_only_a_smaller_device_has(run):
    large, small = run.create(2, method="head", quorum=2)
    send(run, large, sums_of(run.spec, 0, labels=(0,)))
    send(run, small, sums_of(run.spec, 1, RUNG + 1, labels=(1,)), RUNG + 1)
    run.sweep()
    assert run.served(large, RUNG)[0].arrays["counts"].min() > 0


def test_huge_features_cannot_take_over_the_head(run):
    *honest, hostile = run.create(4, method="head", quorum=3, updates_per_round=3)
    for seed, device in enumerate(honest):
        send(run, device, sums_of(run.spec, seed))
    run.sweep()
    before = head(run, hostile)
    send(run, hostile, sums_of(run.spec, 9, scale=-1000))
    send(run, honest[0], sums_of(run.spec, 0))
    send(run, honest[1], sums_of(run.spec, 1))
    assert run.sweep() == 2
    assert np.corrcoef(before.ravel(), head(run, hostile).ravel())[0, 1] > 0.9


def _set(name, value):
    return lambda payload: payload.arrays[name].fill(value)


@pytest.mark.parametrize(
    ("spoil", "report", "message"),
    [
        (_set("rung4/moments", np.nan), {}, "NaN"),
        (_set("rung5/counts", 5), {}, "rung|could have"),
        (_set("rung4/moments", 0), {}, "no images could have"),
        (lambda payload: payload.arrays.pop("rung5/sums"), {}, "rung5/sums"),
        (id, {"images": 3}, "and reports 3"),
        (id, {"steps": 5}, "sums take no steps"),
        (id, {"repeats": "x"}, "only an empty update"),
    ],
)
def test_bad_sums_are_refused_and_leave_nothing(run, spoil, report, message):
    (device,) = run.create(1, method="head")
    spoil(payload := sums_of(run.spec, 0))
    with pytest.raises((InputError, RefusedError), match=message):
        send(run, device, payload, **report)
    assert run.scalar("SELECT count(*) FROM updates") == 0


def test_a_rollback_is_refused_as_it_would_bring_erased_photos_back(run):
    run.create(0, method="head")
    with pytest.raises(InputError, match="revoke or erase"):
        run.coordinator.administration.roll_back(ADMIN, "f", 0)
    assert not run.status().can_roll_back


def test_a_device_that_dies_with_a_lease_still_counts_by_its_standing_sums(run):
    dies, works = run.create(2, method="head", quorum=2)
    digests = [send(run, device, sums_of(run.spec, 0)) for device in (dies, works)]
    run.sweep()
    assert run.coordinator.leasing.check_in(dies, check_in(True)).standing_update == digests[0]
    run.task(dies, RUNG)
    send(run, works, sums_of(run.spec, 1))
    assert run.sweep() == 1
    run.now += 41
    assert run.sweep() == 2
