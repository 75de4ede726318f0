"""The mathematics of a head from sums, against plain computations on the images themselves."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedfit_core.methods.statistics import FeatureStatistics, solve_head
from fedfit_core.support.errors import FormatError

CLASSES = 4
seeds, counts, widths = st.integers(0, 10**6), st.integers(1, 60), st.integers(1, 24)


def drawn(seed, count, width, spread=1.0):
    """The same seed gives the same class means."""
    means = np.random.default_rng(seed).normal(size=(CLASSES, width)) * spread
    rng = np.random.default_rng([seed, count])
    labels = rng.integers(CLASSES, size=count)
    return (means[labels] + rng.normal(size=(count, width)) + 3).astype(np.float32), labels


def summed(features, labels):
    sums = FeatureStatistics.empty(CLASSES, features.shape[1])
    sums.add_images(features, labels, np.ones(len(labels)))
    return sums


def logits(sums, features):
    weight, bias, _ = solve_head(sums)
    return features @ weight.T + bias


@given(seeds, st.integers(2, 60), widths)
def test_devices_that_hold_different_classes_give_the_head_of_their_pooled_images(
    seed, count, width
):
    features, labels = drawn(seed, count, width)
    total = FeatureStatistics.empty(CLASSES, width)
    for own in np.array_split(np.argsort(labels), 3):
        total.add(summed(features[own], labels[own]))
    expected = logits(summed(features, labels), features)
    np.testing.assert_allclose(logits(total, features), expected, rtol=1e-4, atol=1e-4)


@given(seeds, counts, widths)
def test_real_sums_survive_the_wire_and_pass_the_check(seed, count, width):
    sums = summed(*drawn(seed, count, width))
    (received := FeatureStatistics.unpack(sums.pack(2), 2)).check(count)
    np.testing.assert_allclose(received.moments, sums.moments, rtol=1e-6)
    assert np.isfinite(solve_head(received)[0]).all()


@given(seeds, counts, widths, widths)
def test_mapped_sums_are_those_of_the_mapped_features(seed, count, width, other):
    (features, labels), rng = drawn(seed, count, width), np.random.default_rng(seed)
    matrix, shift = rng.normal(size=(width, other)), rng.normal(size=other)
    actual = summed(features, labels).mapped(matrix, shift)
    expected = summed(features @ matrix + shift, labels)
    np.testing.assert_allclose(actual.sums, expected.sums, atol=1e-6)
    np.testing.assert_allclose(actual.moments, expected.moments, atol=1e-6)


@pytest.mark.parametrize(
    ("part", "index", "value", "message"),
    [
        ("counts", 0, -1, "whole numbers"),
        ("counts", 0, 2.5, "whole numbers"),
        ("counts", 0, 500, "and reports 30"),
        ("counts", 0, 0, "a class with no images"),
        ("sums", (0, 0), 1e4, "no images could have"),
        ("moments", (1, 1), -5, "no images could have"),
    ],
)
def test_sums_that_no_images_could_have_are_refused(part, index, value, message):
    sums = summed(*drawn(0, 30, 6))
    getattr(sums, part)[index] = value
    with pytest.raises(FormatError, match=message):
        sums.check(30)


@pytest.mark.parametrize("seed", range(3))
def test_the_left_out_figure_and_the_confidence_are_near_the_truth_where_the_fit_is_perfect(seed):
    (features, labels), (new, truth) = (drawn(seed, count, 400, 0.15) for count in (200, 4000))
    weight, bias, fit = solve_head(summed(features, labels))
    own, fresh = (one @ weight.T + bias for one in (features, new))
    left_out = own + fit.left_out(weight, features, labels)
    true_accuracy = np.mean(fresh.argmax(axis=1) == truth)
    assert np.mean(own.argmax(axis=1) == labels) > true_accuracy + 0.1
    assert np.mean(left_out.argmax(axis=1) == labels) == pytest.approx(true_accuracy, abs=0.08)
    confidence = np.exp(fresh.max(axis=1) - np.logaddexp.reduce(fresh, axis=1)).mean()
    assert confidence == pytest.approx(true_accuracy, abs=0.1)
