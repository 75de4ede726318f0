"""The mathematics of a head from batches, on features whose true classes are known."""

from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from edge_sdk.data.examples import Examples
from edge_sdk.learning.batching import History, form_batches
from edge_sdk.personal.refit import Own, Refit
from fedfit_coordinator.methods.screening import Holding, Holdings
from fedfit_coordinator.methods.solving import Totals
from fedfit_core.methods.batches import Batches
from fedfit_core.methods.statistics import Scatter, feature_count, prior_of, solve_head
from tests.support.learning import spec_for

seeds = st.integers(0, 10**6)


@cache
def head_spec(classes):
    return spec_for(method="head", classes=[f"c{one}" for one in range(classes)], sizes=[1])


WIDTH = feature_count(head_spec(2).blueprint)


class World:
    """As a network's features are, these are correlated, unequal in scale and far from zero."""

    def __init__(self, seed, classes, apart=0.35):
        self.rng, self.spec = np.random.default_rng(seed), head_spec(classes)
        self.means = apart * self.rng.normal(size=(classes, WIDTH))
        self.common = self.rng.normal(size=(6, WIDTH)) / 3
        self.scales = np.exp(self.rng.normal(size=WIDTH) / 2)

    def features(self, labels, camera=0):
        noise = self.rng.normal(size=(len(labels), WIDTH))
        noise += self.rng.normal(size=(len(labels), 6)) @ self.common
        return ((self.means[labels] + noise + camera + 3) * self.scales).astype(np.float32)

    def device(self, labels, camera=0):
        labels = np.asarray(labels, np.int64)
        return batched(self.features(labels, camera), labels)[0]

    def head(self, devices):
        """As the coordinator makes it: what contradicts the others is left out."""
        totals, found = Totals(), contradictions(devices)
        for number, own in enumerate(devices):
            if own:
                is_kept = [Holding(number, label) not in found for label in own.labels.tolist()]
                totals.add(own.only(np.array(is_kept)))
        return totals.heads(self.spec, list, {})[0]

    def scorer(self, classes):
        labels = np.resize(classes, max(2000, 2 * len(classes)))
        features = self.features(labels)
        return lambda head: np.mean((features @ head.weight.T + head.bias).argmax(1) == labels)


def batched(features, labels):
    """With each sample's batch, or -1."""
    examples, numbers = Examples.of(features, labels), np.full(len(labels), -1)
    if not (found := list(form_batches(examples, History(), 2048, features.__getitem__))):
        return None, numbers
    for number, batch in enumerate(found):
        numbers[[sample.places[0] for sample in batch.samples]] = number
    labels, counts = np.array([(one.label, len(one.samples)) for one in found]).T
    return Batches(labels, counts, {0: np.stack([one.mean for one in found])}), numbers


def contradictions(devices):
    holdings = Holdings(0)
    for number, own in enumerate(devices):
        if own:
            holdings.add([number] * len(own.labels), own)
    return holdings.contradictions(clip=3)


@given(seeds, st.integers(2, 6))
@settings(max_examples=20)
def test_a_batch_that_is_taken_out_leaves_the_head_as_if_it_had_never_come(seed, classes):
    world, totals = World(seed, classes), Totals()
    stays, leaves = (world.device(np.repeat(range(classes), count)) for count in (9, 30))
    for batches, sign in ((leaves, 1), (stays, 1), (leaves, -1)):
        totals.add(batches, sign)
    actual, expected = totals.heads(world.spec, list, {})[0], world.head([stays])
    np.testing.assert_allclose(actual.weight, expected.weight, atol=1e-4)
    np.testing.assert_allclose(actual.bias, expected.bias, atol=1e-3)


@given(seeds, st.integers(0, 40))
@settings(max_examples=20)
def test_a_scatter_gives_the_same_head_from_its_rows_as_from_its_matrix(seed, count):
    rng = np.random.default_rng(seed)
    rows, means = rng.normal(size=(count, 24)), rng.normal(size=(3, 24))
    rest = (np.square(rows).sum(axis=0), count)
    one, other = (
        solve_head(np.array([4.0, 0, 50]), means, scatter, 24)
        for scatter in (Scatter.of_rows(rows, *rest), Scatter.of_matrix(rows.T @ rows, *rest))
    )
    np.testing.assert_allclose(one[0], other[0], atol=1e-8)
    np.testing.assert_allclose(one[1], other[1], atol=1e-8)


@given(seeds, st.integers(2, 8))
@settings(max_examples=20)
def test_a_device_can_solve_the_shared_head_again_from_what_it_downloads(seed, classes):
    world = World(seed, classes)
    head = world.head([world.device(np.repeat(range(classes), 80))])
    squares, freedom = head.fit.squares.astype(float), float(head.fit.constants[1])
    scatter = Scatter.of_rows(head.implied_rows(prior_of(squares, freedom)), squares, freedom)
    weight = solve_head(head.fit.counts.astype(float), head.fit.means, scatter, WIDTH)[0]
    np.testing.assert_allclose(weight, head.weight, atol=0.02 * np.abs(head.weight).max())


sizes = st.sampled_from([1, 3, 4, 5, 9, 40, 300, 5000])


@given(seeds, st.sampled_from([2, 3, 10, 60]), st.lists(sizes, min_size=1, max_size=4))
@example(0, 1000, [5000, 1, 300])
@example(0, 5, [1, 1, 1, 1])
@settings(max_examples=25)
def test_more_rightly_labelled_samples_never_make_the_model_worse(seed, classes, newcomers):
    world = World(seed, classes)
    devices, score = [world.device(np.repeat(range(classes), 8))], world.scorer(range(classes))
    best = score(world.head(devices))
    for count in newcomers:
        own = world.rng.choice(classes, world.rng.integers(1, min(classes, 4) + 1), replace=False)
        devices.append(world.device(np.resize(own, count)))
        accuracy = score(world.head(devices))
        assert accuracy > best - 0.03
        best = max(best, accuracy)
    assert best > min(0.5, 4 / classes) and not contradictions(devices)


@pytest.mark.parametrize("seed", range(3))
def test_classes_that_are_taught_one_after_another_are_all_known(seed):
    world, devices = World(seed, 6, apart=0.6), []
    for label, count in enumerate(world.rng.permutation([5, 8, 20, 100, 600, 3000])):
        devices.append(world.device([label] * count))
        head = world.head(devices)
        assert min(world.scorer([known])(head) for known in range(label + 1)) > 0.75


def test_one_class_alone_is_never_sure():
    world = World(0, 5)
    head = world.head([world.device([2] * 500)])
    logits = world.features([0, 2]) @ head.weight.T + head.bias
    assert (np.exp(logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1)) < 0.65).all()


@pytest.mark.parametrize("seed", range(5))
def test_swapped_labels_are_set_aside_and_another_camera_is_not(seed):
    world, labels = World(seed, 5), np.repeat(range(5), 16)
    devices = [world.device(labels) for _ in range(3)]
    devices.append(world.device(labels, camera=world.rng.normal(size=WIDTH)))
    assert contradictions(devices) == {}
    careless = world.device(np.repeat(range(5), 200))
    devices.append(careless._replace(labels=np.array([1, 0, 2, 3, 4])[careless.labels]))
    assert contradictions(devices) == {Holding(4, 0): 1, Holding(4, 1): 0}


@pytest.mark.parametrize("seed", range(3))
def test_a_devices_figure_and_its_confidence_are_near_the_truth(seed):
    world, labels = World(seed, 4, apart=0.2), np.repeat(range(4), 40)
    (own, numbers), truth = batched(features := world.features(labels), labels), np.arange(4000) % 4
    examples = Examples.of(features, labels)
    refit = Refit(
        world.head([own]), Own(examples, features, numbers), examples, Examples.pixels, WIDTH
    )
    head, (figure, _) = refit.personal()
    seen, fresh = (one @ head.weight.T + head.bias for one in (features, world.features(truth)))
    accuracy = np.mean(fresh.argmax(1) == truth)
    assert np.mean(seen.argmax(1) == labels) > accuracy + 0.08
    assert np.mean(figure.argmax(1) == labels) == pytest.approx(accuracy, abs=0.1)
    confidence = np.exp(fresh.max(axis=1) - np.logaddexp.reduce(fresh, axis=1)).mean()
    assert confidence == pytest.approx(accuracy, abs=0.12)
