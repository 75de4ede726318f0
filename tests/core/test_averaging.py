import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedfit_core.model.averaging import PartialAverage
from fedfit_core.model.blueprint import layout_of
from fedfit_core.model.slicing import slice_weights
from tests.support.models import PLAIN, blueprint, node, random_model, selections

DENSE = blueprint(
    node("flatten", "pixels", "image"),
    node("linear", "hidden", "pixels", channels=4),
    node("linear", "head", "hidden", channels=2),
    side=1,
    channels=1,
)


def test_each_coordinate_is_the_weighted_mean_over_its_holders():
    average = PartialAverage(layout_of(DENSE))
    average.add({"hidden": 2}, {"head.weight": np.float32([[1, 2], [3, 4]])}, weight=1)
    average.add({"hidden": [3, 1]}, {"head.weight": np.float32([[10, 6], [20, 0]])}, weight=3)
    # Column 1 is shared: (1 * 2 + 3 * 6) / 4 and (1 * 4 + 3 * 0) / 4. Nobody holds column 2.
    assert average.take_mean("head.weight").tolist() == [[1, 5, 0, 10], [3, 1, 0, 20]]
    assert average.held("head.weight").tolist() == [[True, True, False, True]] * 2
    assert not average.held("hidden.bias").any()


@pytest.mark.parametrize("name", ["residual", "concat", "flatten", "depthwise"])
@settings(max_examples=15)
@given(data=st.data())
def test_it_agrees_with_a_dense_reference_for_any_selections(name, data):
    layout = layout_of(PLAIN[name])
    chosen = data.draw(st.lists(st.tuples(selections(layout), st.integers(1, 900)), max_size=4))
    full = random_model(PLAIN[name]).weights
    # Slicing arrays of positions tells where each sliced value came from.
    positions = {key: np.arange(array.size).reshape(array.shape) for key, array in full.items()}
    sums = {key: np.zeros(array.size) for key, array in full.items()}
    totals = {key: np.zeros(array.size) for key, array in full.items()}
    average = PartialAverage(layout)
    for seed, (selection, weight) in enumerate(chosen):
        values = slice_weights(layout, random_model(PLAIN[name], seed).weights, selection)
        average.add(selection, values, weight)
        for key, where in slice_weights(layout, positions, selection).items():
            sums[key][where.ravel()] += weight * values[key].ravel()
            totals[key][where.ravel()] += weight
    for key in full:
        expected = sums[key] / np.maximum(totals[key], 1)
        np.testing.assert_allclose(average.take_mean(key).ravel(), expected, atol=1e-5)


def test_prefixes_masks_and_index_lists_share_their_totals():
    average = PartialAverage(layout_of(DENSE))
    ones, mask = np.ones((2, 2), np.float32), np.array([[True, False], [False, False]])
    average.add({"hidden": 2}, {"head.weight": ones}, weight=1)
    assert average.weight_of("head.weight").tolist() == [[1, 1, 0, 0]] * 2
    average.add({"hidden": 2}, {"head.weight": ones}, weight=2)
    average.add({"hidden": 2}, {"head.weight": ones * mask}, weight=4, masks={"head.weight": mask})
    average.add({"hidden": [1, 2]}, {"head.weight": ones}, weight=8)
    average.add({"hidden": 2}, {"head.weight": ones}, weight=16)
    assert average.weight_of("head.weight").tolist() == [[23, 27, 8, 0], [19, 27, 8, 0]]
    assert average.take_mean("head.weight").tolist() == [[1, 1, 1, 0]] * 2
