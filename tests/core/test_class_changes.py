"""Changing the list of classes, and carrying rows and sums across the change."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedfit_core.class_changes import ClassChange
from fedfit_core.creation import NewFederation
from fedfit_core.model.class_rows import ClassRows
from fedfit_core.support.classes import REMOVED
from fedfit_core.support.errors import InputError

FIRST = NewFederation(name="f", classes=("cat", "dog", "fox"), image_size=8).to_spec()
SECOND = ClassChange(add=("owl",), rename={"Dog": "hound"}, remove=("cat",)).applied_to(FIRST)


def test_old_names_and_numbers_still_lead_to_their_class():
    assert SECOND.classes == ("hound", "fox", "owl") and SECOND.blueprint.head.channels == 3
    labels = ("dog", " HOUND", 1, "fox", 2, "owl", 3, "cat", 0)
    assert list(map(SECOND.class_index, labels)) == [0, 0, 0, 1, 1, 2, 2, REMOVED, REMOVED]


def test_a_removed_class_comes_back_and_a_rename_can_be_undone():
    third = ClassChange(add=("Cat",), rename={"hound": "dog"}).applied_to(SECOND)
    assert third.classes == ("Cat", "dog", "fox", "owl") and third.class_index("hound") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "nothing to change"),
        ({"add": ["FOX"]}, "a class 'fox' already"),
        ({"add": ["dog"]}, "former name of 'hound'"),
        ({"add": ["bee", "Bee"]}, "named twice"),
        ({"add": ["bee"], "rename": {"fox": "bee"}}, "named twice"),
        ({"rename": {"fox": "owl", "owl": "fox"}}, "a class 'owl' already"),
        ({"rename": {"fox": "cat"}}, "a removed class 'cat'"),
        ({"rename": {"fox": "vixen"}, "remove": ["fox"]}, "named twice"),
        ({"remove": ["fux"]}, "unknown class 'fux'.*'fox'"),
        ({"remove": ["cat"]}, "removed already"),
        ({"remove": ["fox", "owl"]}, "2 to 10,000 classes, not 1"),
        ({"remove": ["fox", "owl", "dog"], "add": ["a", "b"]}, "no class would stay"),
    ],
)
def test_a_change_that_makes_no_sense_names_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        ClassChange(**change).applied_to(SECOND)


@given(st.sets(st.integers(0, 4), min_size=1), st.integers(1, 3), st.integers(0, 99))
def test_kept_classes_keep_their_logits_and_a_new_one_never_leads(kept, added, seed):
    rng, after = np.random.default_rng(seed), [*sorted(kept), *range(5, 5 + added)]
    old = {"head.weight": rng.normal(size=(5, 6)), "head.bias": rng.normal(size=5)}
    new = ClassRows(range(5), after).carried_model(old, FIRST.blueprint)
    features = 100 * rng.normal(size=(50, 6))
    before, now = (features @ one["head.weight"].T + one["head.bias"] for one in (old, new))
    assert np.allclose(now[:, : len(kept)], before[:, sorted(kept)])
    assert now.argmax(axis=1).max() < len(kept)
