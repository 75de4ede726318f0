"""Updates that are well formed, and wrong."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedfit_coordinator import aggregation
from fedfit_coordinator.store.records import UpdateSummary
from fedfit_core.formats.wire import Payload
from fedfit_core.model.blueprint import layout_of
from fedfit_core.model.slicing import slice_weights, tensor_index
from fedfit_core.options import Policy
from fedfit_core.support.errors import RefusedError
from tests.support.models import PLAIN, random_model, selections
from tests.support.protocol import constant_changes, encoded


def round_of(run, values, images=None, rungs=None, **policy):
    devices = run.create(len(values), method="feddrop", updates_per_round=len(values), **policy)
    for index, (device, value) in enumerate(zip(devices, values, strict=True)):
        count = images[index] if images else 10
        run.train(device, rungs[index] if rungs else 5, value=value, images=count)
    return run.biases(devices[0], rungs[0] if rungs else 5)


def test_a_huge_update_is_clipped_to_five_times_the_median(run):
    np.testing.assert_allclose(round_of(run, [0.1, 0.2, -1e6]), (0.1 + 0.2 - 1) / 3, rtol=1e-5)
    assert run.scalar("SELECT clipped FROM rounds WHERE number = 1") == 1


@pytest.mark.parametrize("average", ["mean", "trimmed"])
def test_an_update_past_the_discard_limit_is_left_out(run, average):
    biases = round_of(run, [0.1, 0.2, -0.7], discard=3, average=average)
    np.testing.assert_allclose(biases, (0.1 + 0.2) / 2, rtol=1e-5)
    assert run.scalar("SELECT clipped FROM rounds WHERE number = 1") == 1


def test_a_round_whose_updates_all_grow_is_not_discarded(run):
    (device,) = run.create(1, discard=3, method="fedavg")
    assert [run.train(device, value=value) for value in (0.01, 0.01, 0.04)] == [1, 2, 3]
    np.testing.assert_allclose(run.biases(device), 0.06, rtol=1e-5)


def test_a_discarded_update_does_not_make_its_size_a_trained_one(run):
    biases = round_of(run, [9, 0.1, 0.1], rungs=[0, 5, 5], discard=3)
    assert len(biases) == run.spec.ladder[5]["conv1"]


def test_a_claim_of_millions_of_images_counts_as_five_times_the_median(run):
    biases = round_of(run, [0.1, 0.1, 0.4], images=[10, 20, 10**7])
    np.testing.assert_allclose(biases, (30 * 0.1 + 100 * 0.4) / 130, rtol=1e-5)


def test_a_device_that_is_alone_in_a_round_is_held_to_earlier_rounds(run):
    (device,) = run.create(1, method="fedavg")
    for value in (0.01, 0.01, 1e6):
        run.train(device, value=value)
    np.testing.assert_allclose(run.biases(device), 0.01 + 0.01 + 0.05, rtol=1e-5)


@pytest.mark.parametrize(("average", "shared"), [("median", 0.2), ("trimmed", 0.3)])
def test_a_robust_average_runs_over_each_coordinates_holders(run, average, shared):
    values, rungs = [0.1, 0.6, 0.2, -0.9, 0.9], [0, 0, 5, 5, 5]
    biases = round_of(run, values, rungs=rungs, average=average)
    np.testing.assert_allclose(biases[[0, -1]], [shared, 0.35], rtol=1e-5)


LAYOUT = layout_of(PLAIN["concat"])


@settings(max_examples=20)
@given(st.lists(selections(LAYOUT), min_size=1, max_size=5), st.integers(20, 2000))
def test_the_median_in_pieces_is_numpys_over_the_holders(chosen, values_at_once):
    models = [random_model(PLAIN["concat"], seed).weights for seed in range(len(chosen))]
    payloads = [
        Payload.of(LAYOUT, selection, slice_weights(LAYOUT, weights, selection))
        for weights, selection in zip(models, chosen, strict=True)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(aggregation, "_VALUES_AT_ONCE", values_at_once)
        medians = aggregation.robust_changes(LAYOUT, 0.5, lambda _: payloads)
    spec = LAYOUT.tensors["mix.weight"]
    absent = np.ones((len(chosen), *spec.shape(LAYOUT.widths)), bool)
    for mask, selection in zip(absent, chosen, strict=True):
        mask[tensor_index(spec, selection, LAYOUT.widths)] = False
    expected = np.ma.median(np.ma.array([one[spec.name] for one in models], mask=absent), axis=0)
    np.testing.assert_allclose(medians[spec.name], expected.filled(0), atol=1e-6)


def test_a_version_that_comes_out_unsound_is_not_published(run):
    (device,) = run.create(1, method="fedavg", clip=0)
    for _ in range(2):
        run.train(device, value=6e8)
    np.testing.assert_allclose(run.biases(device), 6e8)
    assert "beyond 1e+09" in run.scalar("SELECT flaw FROM rounds WHERE number = 2")
    assert run.status().rounds_completed == 2


def test_no_update_can_make_a_variance_negative(run):
    (device,) = run.create(1, model="cnn-bn", method="fedavg", clip=0)
    run.train(device, value=-2)
    assert set(run.served(device, 5)[0].arrays["norm1.variance"]) == {1}


def test_an_update_from_another_version_is_refused(run):
    (device,) = run.create(1)
    run.train(device)
    body = encoded(constant_changes(run.spec.layout, run.spec.ladder[5]), version=0)
    with pytest.raises(RefusedError, match="trained from version 0, not 1"):
        run.coordinator.uploads.accept(device, run.task(device).id, body)


def test_wild_statistics_behind_ordinary_weights_are_bounded(run):
    (device,) = run.create(1, model="cnn-bn", method="fedavg")
    changes = constant_changes(run.spec.layout, run.spec.ladder[5], 0.01)
    changes.arrays["norm1.mean"][:] = changes.arrays["norm1.variance"][:] = 1e8
    run.coordinator.uploads.accept(device, run.task(device).id, encoded(changes))
    run.sweep()
    served = run.served(device, 5)[0].arrays
    assert (served["norm1.mean"][0], served["norm1.variance"][0]) == (5, 1 + 25)


def test_more_steps_allow_a_larger_change_but_claiming_them_has_a_limit():
    usual = [UpdateSummary(size=0.01, images=100, steps=16, rung=0, learner="gradients", id=1)]
    limits = aggregation.Bounds(LAYOUT, Policy(), {}, usual)
    allowed = [limits.share_kept(1, steps) for steps in (1, 16, 64, 10**9)]
    np.testing.assert_allclose(allowed, 0.05 * np.sqrt([1, 1, 4, 5]))
    unlimited = aggregation.Bounds(LAYOUT, Policy(max_weight=0), {}, usual)
    assert unlimited.share_kept(1, 1600) == pytest.approx(0.5)
