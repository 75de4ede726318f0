"""Differential privacy: its accounting, its bound on one image, its ledger, and an audit."""

import json
import math
import random
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from edge_sdk import Device, InputError, Predictor, PrivacyError
from edge_sdk.channels.privacy_filter import PrivacyRequirements
from edge_sdk.data.duplicates import linked_groups
from edge_sdk.data.examples import Examples
from edge_sdk.state import ledger
from fedfit import Admin
from fedfit.simulation.transport import DirectTransport
from fedfit_coordinator.methods import head
from fedfit_coordinator.store.database import Database, copy_database
from fedfit_core.class_changes import ClassChange
from fedfit_core.creation import NewFederation
from fedfit_core.formats import wire
from fedfit_core.messages.federation import Privacy
from fedfit_core.methods.directions import CLASS_SUMS, COUNT_SHARE, NOISE
from fedfit_core.options import ModelRequest
from fedfit_core.privacy.noise import DELTA, GRID, deviation_for, unit_steps
from fedfit_core.support.evidence import wilson_interval
from tests.examples.support import ROOT
from tests.support.harness import ADMIN
from tests.support.images import patterns
from tests.support.private_fleet import images_of

SMALL = 1 / 32


def uploads(run, number=0):
    sent = [wire.decode(call[2])[0] for call in run.sent[number] if call[0] == "upload_update"]
    return [one.arrays[CLASS_SUMS] for one in sent if one.arrays]


@pytest.mark.parametrize(("epsilon", "deviation"), [(1, 3.731), (3, 1.391), (8, 0.600)])
def test_the_noise_is_what_published_accountants_give_and_is_enough(epsilon, deviation):
    own = deviation_for(epsilon)
    assert own == pytest.approx(deviation, abs=1e-3)
    # The Gaussian mechanism's exact delta (Balle and Wang, 2018).
    above, below = (NormalDist().cdf(sign / (2 * own) - epsilon * own) for sign in (1, -1))
    assert above - math.exp(epsilon) * below == pytest.approx(DELTA, rel=1e-4)


@given(arrays(np.float32, (3, 7), elements=st.floats(width=32, allow_subnormal=False)))
def test_no_features_make_an_image_longer_than_one(features):
    assert np.square(unit_steps(features)).sum(axis=1).max() <= GRID**2


def test_one_more_burst_moves_the_sums_by_at_most_one_and_changes_nothing_else(fleet, monkeypatch):
    monkeypatch.setattr(ledger, "gaussian_steps", lambda _, shape: np.zeros(shape, np.int64))
    run = fleet([SMALL] * 2, epsilon=3)
    # The one more is a burst, partly held out, and in both classes.
    more = images_of(70, 0).training
    burst = replace(more, groups=np.minimum(more.groups, 40))
    run.images[0] = replace(run.images[0], training=more[:40])
    run.images[1] = replace(run.images[1], training=burst[:50], hold_out=burst[50:])
    run.round()
    for number in run.everyone:
        with run.device(number) as (one, _):
            one.personalise(), one.check_in(f"it has {number} images")
    assert 0.3 * GRID < np.linalg.norm(uploads(run, 1)[0] - uploads(run, 0)[0]) <= GRID

    def visible(name, *arguments):
        if name == "upload_update":
            return len(arguments[1]), wire.facts_in(arguments[1])
        return name if name in ("enrol", "start_run", "download_task_model") else arguments

    assert [visible(*call) for call in run.sent[0]] == [visible(*call) for call in run.sent[1]]
    assert "report_model" not in {call[0] for call in run.sent[0]}


def audited_epsilon(run, monkeypatch, trials=2000):
    """A lower bound, from how well a threshold tells releases with an image from those without."""
    rng = np.random.default_rng(0)
    # The system's generator cannot be seeded.
    monkeypatch.setattr(random, "SystemRandom", lambda: random.Random(rng.random()))
    monkeypatch.setattr(ledger.Ledger, "_write", lambda *_: None)
    canary = unit_steps(np.ones((1, 2)))[0]
    with run.device(0) as (_, state):
        scores = [
            [
                state.ledger.release(state.saved.enrolment, 1, np.outer((present, 0), canary))[0][0]
                @ canary
                for _ in range(trials)
            ]
            for present in (0, 1)
        ]
    threshold = canary @ canary / 2
    false, true = (wilson_interval(np.mean(np.array(one) > threshold), trials) for one in scores)
    # Those two rates fix a Gaussian's trade-off curve, and that its epsilon (Nasr et al., 2023).
    apart = NormalDist().inv_cdf(true[0]) - NormalDist().inv_cdf(false[1])
    return max(
        epsilon
        for epsilon in np.arange(0, 12, 0.05)
        if NormalDist().cdf(apart / 2 - epsilon / apart)
        - math.exp(epsilon) * NormalDist().cdf(-apart / 2 - epsilon / apart)
        > DELTA
    )


@pytest.mark.parametrize("noise", [1, 0.5])
def test_a_canary_audit_passes_and_fails_with_the_noise_halved(fleet, monkeypatch, noise):
    monkeypatch.setattr(ledger, "deviation_for", lambda epsilon: noise * deviation_for(epsilon))
    found = audited_epsilon(fleet([SMALL], epsilon=3), monkeypatch)
    assert 1.5 < found <= 3 if noise == 1 else found > 3


def test_new_photos_new_classes_and_a_restored_coordinator_cost_nothing_more(fleet, tmp_path):
    run = fleet([SMALL], epsilon=3)
    with run.device(0):
        copy_database(run.database, backup := Database(str(tmp_path / "backup")), replace=False)
    run.train_all()
    run.now += 301
    run.round()
    run.images[0] = images_of(30, 5)
    run.round()
    copy_database(backup, run.database, replace=True), backup.close()
    run.coordinator.administration.change_classes(
        ADMIN, "f", ClassChange(add=("c",), remove=("a",))
    )
    run.round()
    first, again = uploads(run)
    assert np.array_equal(again, [first[1], 0 * first[1]])
    with run.device(0) as (_, state):
        assert state.ledger.epsilon_spent == run.status().epsilon_spent == 3


@pytest.mark.parametrize("loss", ["a restored folder", "a damaged ledger", "another federation"])
def test_a_device_that_has_spent_does_not_spend_again(fleet, tmp_path, loss):
    run, folder = fleet([SMALL], epsilon=3), tmp_path / "device0"
    with run.device(0):
        shutil.copytree(folder, tmp_path / "earlier")
    run.round()
    if loss == "a restored folder":
        shutil.rmtree(folder), shutil.copytree(tmp_path / "earlier", folder)
    elif loss == "a damaged ledger":
        (folder / "privacy-ledger.json").write_text("{")
    else:
        run.coordinator.administration.delete(ADMIN, "f")
        run.create(0, epsilon=8)
        (folder / "state.json").unlink(), (folder / "identity.json").unlink()
    with pytest.raises(PrivacyError, match="spent"):
        run.round()
    assert len(uploads(run)) == 1


@pytest.mark.parametrize("fields", [{"epsilon": 3}, {"method": "head"}])
def test_the_apps_limit_holds_whatever_the_federation_asks(fleet, fields):
    run = fleet([SMALL], **fields)
    run.required = PrivacyRequirements(max_epsilon=2)
    with pytest.raises(PrivacyError, match="more than epsilon 2"):
        run.round()
    assert not uploads(run)


def test_a_coordinator_cannot_weaken_what_a_device_joined_under(fleet, monkeypatch):
    run = fleet([SMALL], epsilon=1)
    with run.device(0):
        run.coordinator.administration.change_classes(ADMIN, "f", ClassChange(add=("c",)))
    weaker = run.spec.model_copy(update={"privacy": Privacy(), "roster_id": "x"})
    monkeypatch.setattr(DirectTransport, "read_spec", lambda *_: weaker)
    with pytest.raises(PrivacyError, match="changed the federation's protection"):
        run.round()


@pytest.mark.parametrize(
    ("required", "releases"),
    [(PrivacyRequirements(), 6 / 3), (PrivacyRequirements(max_epsilon=1), 6)],
)
def test_masks_share_the_noise_out_unless_an_app_trusts_nobody(
    fleet, monkeypatch, required, releases
):
    monkeypatch.setattr(head, "_SURE_DEVIATIONS", -math.inf)
    run = fleet([SMALL] * 6, epsilon=1, secure_aggregation=True)
    # Blank images have no direction that could be told from the noise's.
    blank = Examples.of(np.zeros((1, 8, 8, 3), np.uint8), np.zeros(1, np.int64))
    run.images = [replace(one, training=blank) for one in run.images]
    run.required = required
    run.round(), run.round()
    extras = run.state().extras
    assert extras[NOISE].item() == pytest.approx(releases, rel=0.01)
    assert extras[CLASS_SUMS].std() == pytest.approx(3.731 * releases**0.5, rel=0.3)
    assert not any(uploads(run, number) for number in run.everyone)
    assert "too few photos for epsilon 1" in run.status().caution


def test_epsilon_implies_head_and_refuses_another_method():
    assert NewFederation(name="f", classes=("a", "b"), epsilon=3).to_spec().method == "head"
    with pytest.raises(InputError, match="only head adds noise"):
        NewFederation(name="f", classes=("a", "b"), epsilon=3, method="fedfit").to_spec()


@pytest.mark.parametrize("count_share", [COUNT_SHARE, 0])
def test_noise_wins_no_answer_but_a_device_knows_its_own_rare_class(
    fleet, monkeypatch, count_share
):
    """Federations of format 2 have no count."""
    monkeypatch.setattr(random, "SystemRandom", lambda rng=random.Random(2): rng)  # noqa: B008
    monkeypatch.setattr("fedfit_core.creation.COUNT_SHARE", count_share)
    run = fleet([SMALL] * 2, epsilon=3, classes=tuple("abcdefgh"))
    rare = patterns(4, 7, labels=(2,), side=8)
    run.images = [images_of(80, 0), replace(run.images[1], training=rare)]
    run.round()
    assert run.state().extras[CLASS_SUMS].any(axis=1).tolist() == [True] * 2 + [False] * 6
    assert "never answers 'c', 'd', 'e', 'f' and 2 more" in run.status().caution
    shared = run.coordinator.downloads.for_admin("f", ModelRequest(), "onnx").content
    answers = Predictor(shared).probabilities(patterns(60, 9, side=8).pixels()).argmax(axis=1)
    assert set(answers) <= {0, 1}
    with run.device(1) as (one, state):
        one.personalise()
        own = Predictor(state.read_model()).probabilities(patterns(60, 9, side=8).pixels())
    assert 2 in own.argmax(axis=1) and own.argmax(axis=1).max() == 2


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 60), st.integers(0, 1)), min_size=1))
def test_taking_a_group_away_leaves_the_others_as_they_were(samples):
    scenes = np.random.default_rng(0).integers(0, 190, (4, 108))
    thumbnails = [(scenes[at] + light).astype(np.uint8).tobytes() for at, light, _ in samples]
    labels = np.array([label for *_, label in samples])
    groups = linked_groups(thumbnails, labels)
    rest = np.flatnonzero(groups != groups[-1])
    assert rest[linked_groups([thumbnails[at] for at in rest], labels[rest])].tolist() == [
        *groups[rest]
    ]
    for (one, first), (other, second) in combinations(zip(samples, groups, strict=True), 2):
        if one[0] != other[0]:
            assert first != second
        elif one[1] == other[1] or (one[2] == other[2] and abs(one[1] - other[1]) < 20):
            assert first == second


@pytest.mark.parametrize("kind", ["a burst", "a recording"])
def test_a_real_device_releases_it_as_one_sample(server, monkeypatch, kind):
    monkeypatch.setattr(ledger, "gaussian_steps", lambda _, shape: np.zeros(shape, np.int64))
    (folder := Path("data/rows")).mkdir(parents=True)
    if kind == "a burst":
        fields = {"image_size": 16}
        with Image.open(next((ROOT / "examples/flowers/test/roses").iterdir())) as photo:
            for step in range(12):
                photo.crop((step, step, 150 + step, 150 + step)).save(folder / f"{step}.jpg")
    else:
        fields = {"input": "motion", "channels": 3}
        np.save(folder / "walk.npy", np.random.default_rng(0).normal(size=(3000, 3)))
    admin = Admin(server.url, token=server.admin_token)
    token = admin.create(kind[2:], classes=["rows", "other"], epsilon=3, **fields).join_token
    with Device(server.url, token=token, state_dir="state") as device:
        assert device.train("data", rounds=1).images >= 12
    sums = json.loads(Path("state/privacy-ledger.json").read_text())["release"]["sums"]
    assert 0.5 * GRID <= np.linalg.norm(sums) <= GRID
