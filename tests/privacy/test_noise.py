"""Differential privacy: its accounting, its bound on one image, its ledger, and an audit."""

import math
import random
import shutil
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from edge_sdk import InputError, PrivacyError
from edge_sdk.channels.privacy_filter import PrivacyRequirements
from edge_sdk.data.examples import Examples
from edge_sdk.state import ledger
from fedfit.simulation.transport import DirectTransport
from fedfit_coordinator.store.database import Database, copy_database
from fedfit_core.class_changes import ClassChange
from fedfit_core.creation import NewFederation
from fedfit_core.formats import wire
from fedfit_core.messages.federation import Privacy
from fedfit_core.methods.directions import CLASS_SUMS, NOISE
from fedfit_core.privacy.noise import DELTA, GRID, deviation_for, epsilon_of, unit_steps
from fedfit_core.support.evidence import wilson_interval
from tests.support.harness import ADMIN
from tests.support.private_fleet import images_of

SMALL = 1 / 32


def uploads(run, number=0):
    sent = [wire.decode(call[2])[0] for call in run.sent[number] if call[0] == "upload_update"]
    return [one.arrays[CLASS_SUMS] for one in sent if one.arrays]


@pytest.mark.parametrize(("epsilon", "deviation"), [(1, 4.045), (3, 1.493), (8, 0.638)])
def test_the_noise_is_what_published_accountants_give_and_is_enough(epsilon, deviation):
    own = deviation_for(epsilon)
    assert own == pytest.approx(deviation, abs=1e-3)
    assert epsilon_of(own) <= epsilon
    # The Gaussian mechanism's exact delta (Balle and Wang, 2018).
    above, below = (NormalDist().cdf(sign / (2 * own) - epsilon * own) for sign in (1, -1))
    assert above - math.exp(epsilon) * below <= DELTA


@given(arrays(np.float32, (3, 7), elements=st.floats(width=32, allow_subnormal=False)))
def test_no_features_make_an_image_longer_than_one(features):
    assert np.square(unit_steps(features)).sum(axis=1).max() <= GRID**2


def test_one_more_image_moves_the_sums_by_at_most_one_and_changes_nothing_else(fleet, monkeypatch):
    monkeypatch.setattr(ledger, "gaussian_steps", lambda _, shape: np.zeros(shape, np.int64))
    run = fleet([SMALL] * 2, epsilon=3)
    run.images = [images_of(40, 0), images_of(41, 0)]
    # All of one scene, and held out: neither may let one image change another's part.
    burst = replace(run.images[1].training, groups=np.zeros(41, np.int64))
    run.images[1] = replace(run.images[1], training=burst[:30], hold_out=burst[30:])
    run.round()
    for number in run.everyone:
        with run.device(number) as (one, _):
            one.personalise(), one.check_in(f"it has {number} images")
    assert 0.9 * GRID < np.linalg.norm(uploads(run, 1)[0] - uploads(run, 0)[0]) <= GRID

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
    [(PrivacyRequirements(), 6 / 4), (PrivacyRequirements(max_epsilon=1), 6)],
)
def test_masks_share_the_noise_out_unless_an_app_trusts_nobody(fleet, required, releases):
    run = fleet([SMALL] * 6, epsilon=1, secure_aggregation=True)
    # Blank images have no direction that could be told from the noise's.
    blank = Examples.of(np.zeros((1, 8, 8, 3), np.uint8), np.zeros(1, np.int64))
    run.images = [replace(one, training=blank) for one in run.images]
    run.required = required
    run.round(), run.round()
    extras = run.state().extras
    assert extras[NOISE].item() == pytest.approx(releases)
    assert extras[CLASS_SUMS].std() == pytest.approx(4.045 * releases**0.5, rel=0.3)
    assert not any(uploads(run, number) for number in run.everyone)
    assert "too few photos for epsilon 1" in run.status().caution


def test_epsilon_implies_head_and_refuses_another_method():
    assert NewFederation(name="f", classes=("a", "b"), epsilon=3).to_spec().method == "head"
    with pytest.raises(InputError, match="only head adds noise"):
        NewFederation(name="f", classes=("a", "b"), epsilon=3, method="fedfit").to_spec()
