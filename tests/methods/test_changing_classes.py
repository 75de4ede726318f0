"""Every method goes on across a change of the classes, with what its devices remember."""

from contextlib import closing
from importlib.metadata import entry_points

import pytest

from edge_sdk.data.examples import LocalSamples
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.database import Database
from fedfit_core.class_changes import ClassChange
from fedfit_export import Predictor
from tests.support.fleet import Fleet
from tests.support.harness import ADMIN
from tests.support.images import CLASSES, accuracy, patterns

TEST = patterns(90, seed=9)


def holding(*labels):
    examples = patterns(48, sum(labels), labels)
    return 1 / 16, LocalSamples(examples[:40], examples[40:], fingerprint=str(labels))


def change(fleet, **fields):
    with closing(Database(str(fleet.folder / "db"))) as database:
        Coordinator(database).administration.change_classes(ADMIN, "f", ClassChange(**fields))


@pytest.mark.parametrize("method", sorted(entry_points(group="fedfit.methods").names))
def test_it_carries_on(tmp_path, method):
    fleet = Fleet(tmp_path, {"a": holding(0, 1)}, method=method, settings={"min_steps": 1})
    fleet.run(1)
    change(fleet, add=["dots", "waves"], remove=["checks"])
    assert Predictor(fleet.run(1)["a"]).info.classes == ("rows", "columns", "dots", "waves")
    assert all(report.accepted for report in fleet.reports)


def test_from_scratch_a_new_class_costs_nothing_and_is_learnt_from_another_device(tmp_path):
    fleet = Fleet(tmp_path, {"a": holding(0, 1), "b": holding(0, 1)}, classes=CLASSES[:2])
    before = accuracy(Predictor(fleet.run(4)["a"]).predict, TEST[TEST.labels < 2])
    change(fleet, add=CLASSES[2:])
    for rounds, noise in ((0, 0), (1, 0.05)):
        model = Predictor(fleet.run(rounds)["a"])
        assert accuracy(model.predict, TEST[TEST.labels < 2]) >= before - noise > 0.85
        assert model.probabilities(TEST.pixels()).argmax(axis=1).max() == 1
    fleet.devices["b"] = holding(0, 1, 2)
    assert accuracy(Predictor(fleet.run(8)["a"]).predict, TEST[TEST.labels == 2]) > 0.6
