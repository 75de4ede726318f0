"""Pins, rollbacks, downloads and accuracies."""

from contextlib import suppress
from functools import partial
from typing import get_args

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from fedfit_coordinator.learners.base import KEPT_ROUNDS
from fedfit_coordinator.store.listings import DeviceFilter
from fedfit_coordinator.store.paging import Window
from fedfit_core.formats.validation_set import ValidationSet
from fedfit_core.messages.admin import DeviceOrder
from fedfit_core.options import ModelRequest
from fedfit_core.support.errors import FormatError, InputError, RefusedError
from fedfit_export import Predictor
from tests.support.harness import ADMIN
from tests.support.protocol import model_report

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)


def roll_back(run, number):
    return run.coordinator.administration.roll_back(ADMIN, "f", number)


def file(run, kind="onnx", **wanted):
    return run.coordinator.downloads.for_admin("f", ModelRequest(**wanted), kind)


def versions(run, **only):
    return run.coordinator.inspection.versions("f", Window(), **only).items


def test_a_rollback_brings_back_the_weights_without_their_momentum(run):
    (device,) = run.create(1, clip=0, settings={"server_momentum": 0.5})
    run.train(device, value=1), run.train(device, value=50)
    assert roll_back(run, 1) == 3 and run.biases(device).tolist() == [1.5] * 4
    assert run.train(device, value=2) == 3 and run.biases(device).tolist() == [1.5 + 3] * 4
    facts = [(v.number, v.round, v.rollback_of) for v in versions(run)[:2]]
    assert facts == [(4, 3, None), (3, 2, 1)]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_nothing_from_before_a_rollback_counts_after_it(run, asynchronous):
    one, other, slow = run.create(
        3, updates_per_round=2, over_selection=1, asynchronous=asynchronous, clip=0, method="fedavg"
    )
    held = run.task(slow)
    run.train(one), run.train(other)
    tasks = [run.task(device) for device in (one, other)]
    for device, task in zip((one, other), tasks, strict=True):
        run.upload(device, task, value=50)
    (sealed,) = run.coordinator.closing.due_rounds()
    roll_back(run, 0)
    run.coordinator.closing.publish(sealed)
    for device, task in ((slow, held), (one, tasks[0])):
        with pytest.raises(RefusedError, match="called off"):
            run.upload(device, task, value=50)
    refused = run.coordinator.listings.tasks("f", 2, "refused", Window()).items
    assert [task.reason for task in refused] == ["an admin rolled back to version 0"] * 2
    assert (run.train(one), run.train(other)) == (1, 2) and run.biases(one).tolist() == [1] * 4
    assert run.coordinator.leasing.progress(one.federation_id).rollback_version == 2


def test_a_finished_federation_rolls_back_and_stays_finished(run):
    (device,) = run.create(1, rounds=1)
    run.train(device)
    assert roll_back(run, 0) == 2 and run.status().finished and run.task(device) is None
    assert run.served(device, 5)[1]["trained"] is False


def test_a_pinned_version_outlives_retention_until_it_is_unpinned(run):
    (device,) = run.create(1)
    run.train(device)
    before, set_pinned = file(run), run.coordinator.administration.set_pinned
    set_pinned(ADMIN, "f", 1, True)
    for _ in range(KEPT_ROUNDS + 2):
        run.train(device)
    assert [v.number for v in versions(run, kept=True)] == [8, 7, 6, 5, 4, 3, 1]
    assert file(run, version=1) == before and file(run).tag != before.tag
    set_pinned(ADMIN, "f", 1, False)
    for step in (
        lambda: file(run, version=1),
        lambda: roll_back(run, 1),
        lambda: set_pinned(ADMIN, "f", 1, True),
    ):
        with pytest.raises(RefusedError, match="version 1 is no longer kept"):
            step()


def test_a_download_is_the_largest_trained_size_within_each_limit(run):
    (device,) = run.create(1)
    run.train(device, rung=1, value=0)
    ladder = run.status().ladder

    def rung(**wanted):
        return run.spec.ladder.index(Predictor(file(run, **wanted).content).info.widths)

    assert rung() == 1 and rung(rung=0) == 0 and rung(max_macs_fraction=0.3) == 2
    assert not Predictor(file(run, rung=0).content).info.trained
    for key, cost in (
        ("max_macs", ladder[3].macs),
        ("max_parameters", ladder[3].parameters),
        ("max_file_bytes", len(file(run, rung=3).content)),
    ):
        assert (rung(**{key: cost}), rung(**{key: cost - 1})) == (3, 4)
        with pytest.raises(InputError, match=f"no size is within {key}: rung 5 has"):
            file(run, **{key: 1})
    assert len(file(run, "safetensors", max_file_bytes=60_000).content) <= 60_000
    with pytest.raises(InputError, match="rungs 0 to 5"):
        file(run, rung=6)


def test_hold_out_reports_are_weighted_by_images_and_count_once(run):
    one, other, unlabelled = run.create(3)
    accept = run.coordinator.registry.accept_report
    accept(one, model_report(hold_out_images=0, accuracy_before=None, accuracy_after=None))
    for _ in range(2):
        accept(one, model_report(hold_out_images=10, accuracy_before=0.2, accuracy_after=0.6))
    accept(other, model_report(hold_out_images=30, accuracy_before=None, accuracy_after=1))
    accept(unlabelled, model_report(hold_out_images=0, accuracy_before=None, accuracy_after=None))
    (size,) = versions(run)[0].accuracy
    assert (size.devices, size.hold_out_before, size.hold_out_after) == (2, 0.2, 0.9)
    assert run.status().traffic.served_bytes == 5 * model_report().download_bytes
    with pytest.raises(RefusedError, match="no version 1"):
        accept(one, model_report(version=1))


def test_each_kept_version_is_scored_at_each_size_as_its_file_would_score(run):
    (device,) = run.create(1)
    run.train(device, rung=0, value=0.01)
    validating, labels = run.coordinator.validating, (np.arange(40) % 4 == 0).astype(np.int64)
    assert not validating.score_next()
    validating.replace_set(ADMIN, "f", ValidationSet(IMAGES, labels).encode())
    assert validating.score_next(should_stop=lambda: True) and not versions(run)[0].accuracy
    assert [validating.score_next() for _ in range(3)] == [True, True, False]
    for version in versions(run):
        files = (file(run, version=version.number, rung=rung).content for rung in range(6))
        right = [np.mean(Predictor(f).probabilities(IMAGES).argmax(1) == labels) for f in files]
        assert [one.validation for one in version.accuracy] == right
    validating.replace_set(ADMIN, "f", None)
    assert not versions(run)[0].accuracy and run.status().validation_images == 0


def test_scores_from_a_set_that_was_replaced_meanwhile_are_dropped(run):
    run.create(0)
    validating, body = run.coordinator.validating, ValidationSet(IMAGES, np.zeros(40, int)).encode()
    validating.replace_set(ADMIN, "f", body)
    looks = []

    def replace_at_the_last_size():
        looks.append(validating.score_next())
        if len(looks) == 6:
            validating.replace_set(ADMIN, "f", body)

    validating.score_next(replace_at_the_last_size)
    assert looks == [False] * 6 and not versions(run)[0].accuracy


def test_a_method_without_a_shared_model_says_so(run):
    run.create(0, method="local")
    for step in (
        lambda: roll_back(run, 0),
        lambda: file(run),
        lambda: run.coordinator.validating.replace_set(ADMIN, "f", b""),
    ):
        with pytest.raises(InputError, match=r"'local' has no (whole )?shared model"):
            step()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES}, "exactly the tensors x and y"),
        ({"x": IMAGES.astype("f4"), "y": np.zeros(40, int)}, "uint8, N x 8 x 8 x 3, and is F32"),
        ({"x": IMAGES[:0], "y": np.zeros(0, int)}, "1 to 100,000 images"),
        ({"x": IMAGES, "y": np.zeros(39, int)}, "one integer for each image"),
        ({"x": IMAGES, "y": np.arange(40) % 3}, "from 0 to 1"),
        ({"x": IMAGES, "y": -np.ones(40, "i1")}, "from 0 to 1"),
    ],
)
def test_a_bad_validation_set_is_named(arrays, message):
    with pytest.raises(FormatError, match=message):
        ValidationSet.decode(safetensors.numpy.save(arrays), (8, 8, 3), 2)


@given(st.integers(0, 150), st.binary(max_size=4), st.integers(0, 4))
def test_a_damaged_validation_set_is_refused_or_sound(at, new, replaced):
    body = bytearray(ValidationSet(IMAGES[:2], np.arange(2)).encode())
    body[at : at + replaced] = new
    with suppress(FormatError):
        images, labels = ValidationSet.decode(bytes(body), (8, 8, 3), 2)
        assert images.shape == (2, 8, 8, 3) and set(labels) <= {0, 1}


def test_the_confusion_matrix_counts_each_validation_image_once(run):
    run.create(0)
    validating, labels = run.coordinator.validating, np.array([0, 0, 0, 1])
    with pytest.raises(RefusedError, match="no recent version"):
        validating.confusion("f", None, None)
    validating.replace_set(
        ADMIN, "f", ValidationSet(np.zeros((4, 8, 8, 3), np.uint8), labels).encode()
    )
    assert validating.score_next()
    a, b = validating.confusion("f", 0, 5).classes
    # The images are alike, so all get the same answer.
    (answer,) = a.taken_for
    assert (a.images, a.taken_for, b.taken_for) == (3, {answer: 3}, {answer: 1})
    assert (a.accuracy, b.accuracy) == (answer == "a", answer == "b")
    score = run.coordinator.inspection.version("f", 0).accuracy[5].validation
    assert score == (0.75 if answer == "a" else 0.25)


@pytest.mark.parametrize("sort", get_args(DeviceOrder))
def test_devices_sort_by_each_column_with_blanks_last(run, sort):
    _, *others = devices = run.create(3, quorum=3)
    for device, rung in zip(others, (5, 2), strict=True):
        run.now += 1
        run.upload(device, run.task(device, rung))
        report = model_report(used={"macs_fraction": 1 / rung}, version_in_use=5 - rung)
        run.coordinator.registry.accept_report(device, report)
    read = partial(run.coordinator.listings.devices, "f", DeviceFilter(sort=sort, descending=True))
    first = read(Window(limit=2))
    order = [one.id for one in first.items + read(Window(first.next)).items]
    ids = [device.id for device in devices]
    assert order == {"name": ids, "round_seconds": [*ids[1:], ids[0]]}.get(sort, ids[::-1])
