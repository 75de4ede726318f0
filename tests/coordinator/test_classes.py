"""What the coordinator holds stays correct when the classes change."""

import numpy as np
import pytest

from fedfit_core.class_changes import ClassChange
from fedfit_core.formats import wire
from fedfit_core.formats.validation_set import ValidationSet
from fedfit_core.messages.protocol import UpdateReport
from fedfit_core.options import ModelRequest
from fedfit_core.support.errors import RefusedError
from fedfit_export import Predictor
from tests.coordinator.test_kept_batches import counts, head, send, sync
from tests.support.harness import ADMIN
from tests.support.protocol import constant_changes


def change(run, **fields):
    return run.coordinator.administration.change_classes(ADMIN, "f", ClassChange(**fields))


def head_biases(run, device):
    return run.served(device, 5)[0].arrays["head.bias"]


def onnx_file(run, **request):
    return run.coordinator.downloads.for_admin("f", ModelRequest(**request), "onnx").content


def test_an_update_that_arrived_counts_and_one_under_way_is_redone(run):
    early, late = run.create(2, method="feddrop", sizes=[1 / 32])
    first, second = run.task(early, 1), run.task(late, 1)
    changes = constant_changes(run.spec.layout, run.spec.ladder[1], 0.01)
    changes.arrays["head.bias"][:] = (0.02, 0.04)

    def upload(device, task, **facts):
        report = UpdateReport(images=10, steps=1, loss=1, seconds=1, **facts)
        run.coordinator.uploads.accept(device, task.id, wire.encode(changes, report))

    upload(early, first)
    assert change(run, remove=["a"], add=["c"]).version == 1
    upload(early, first)  # As if its receipt had been lost.
    with pytest.raises(RefusedError, match="changed the classes"):
        upload(late, second)
    changes.arrays["head.bias"][:] = (0, 0.1)
    roster_id = run.coordinator.registry.spec_for(late).roster_id
    upload(late, run.task(late, 1), base_version=1, roster_id=roster_id)
    assert run.sweep() == 1
    biases = run.served(late, 1)[0].arrays["head.bias"]
    assert biases == pytest.approx([0.04 / 2, -2 + (0.04 + 0.1) / 2])


def test_a_pinned_version_stays_as_it_was_and_a_rollback_takes_todays_classes(run):
    (device,) = run.create(1)
    run.train(device, value=0.01)
    run.coordinator.administration.set_pinned(ADMIN, "f", 1, pinned=True)
    pinned, weights = onnx_file(run, version=1), head(run, device, 5)
    run.train(device, value=0.02)
    change(run, add=["c"], rename={"b": "bee"})
    change(run, remove=["a"])
    assert onnx_file(run, version=1) == pinned
    assert Predictor(onnx_file(run, version=3)).info.classes == ("a", "bee", "c")
    run.coordinator.administration.roll_back(ADMIN, "f", 1)
    assert Predictor(onnx_file(run)).info.classes == ("bee", "c")
    assert np.allclose(head(run, device, 5), weights[[1, 1]], atol=2e-3)


def test_a_validation_set_follows_its_classes(run):
    (device,) = run.create(1)
    change(run, add=["c"])
    images = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
    labels = np.arange(30) % 3
    run.coordinator.validating.replace_set(ADMIN, "f", ValidationSet(images, labels).encode())
    change(run, remove=["a"])
    while run.coordinator.validating.score_next():
        pass
    assert run.status().validation_images == 20
    for version, first in ((0, 0), (1, 0), (2, 1)):
        answers = Predictor(onnx_file(run, version=version, rung=0)).probabilities(images).argmax(1)
        score = run.coordinator.inspection.version("f", version).accuracy[0].validation
        assert score == pytest.approx(np.mean((answers + first == labels)[labels > 0]))
    assert len(head_biases(run, device)) == 2


def test_batches_outlive_the_change_and_can_be_withdrawn(run):
    stays, leaves = run.create(2, method="head", updates_per_round=1)
    send(run, stays, 0)
    before, (_, facts) = head(run, stays), send(run, leaves, 1)
    change(run, add=["c"])
    assert counts(run, stays) == [16, 16, 0]
    sync(run, leaves, facts, forget=range(4))
    assert np.allclose(head(run, stays)[:2], before) and counts(run, stays) == [8, 8, 0]
    change(run, remove=["a"])
    assert counts(run, stays) == [8, 0]


def test_a_dry_run_changes_nothing(run):
    run.create(0)
    planned = change(run, add=["c"], dry_run=True)
    assert (planned.classes, planned.version) == (("a", "b", "c"), None)
    assert run.status().classes == ("a", "b")
    change(run, add=["c"])
    assert run.scalar("SELECT count(*) FROM audit_entries WHERE action = 'change classes'") == 1
