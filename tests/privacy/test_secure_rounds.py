"""Secure aggregation between real devices and a real database."""

import numpy as np
import pytest
from sqlalchemy import select

from edge_sdk import InputError, PrivacyError
from edge_sdk.channels.privacy_filter import PrivacyRequirements
from fedfit.simulation.transport import DirectTransport
from fedfit_coordinator.store import groups, tables
from fedfit_core.class_changes import ClassChange
from fedfit_core.creation import NewFederation
from fedfit_core.messages.groups import GroupPlan, Phase
from fedfit_core.model.slicing import tensor_index
from fedfit_core.options import PolicyChange
from fedfit_core.privacy import masking, shamir
from fedfit_core.privacy.mask_layout import MaskLayout
from tests.support.harness import ADMIN
from tests.support.private_fleet import images_of

SMALL, LARGER = 1 / 32, 1 / 16
# So that a version moves by exactly the mean.
PLAIN_MEAN = {"server_momentum": 0, "filter_rate": 0, "rare_channel_floor": 1}
SECURE = {"secure_aggregation": True, "settings": PLAIN_MEAN}
NAME = "conv4.weight"


def change_at(run, rung):
    layout = run.spec.layout
    part = tensor_index(layout.tensors[NAME], run.spec.ladder[rung], layout.widths)
    return (run.state().weights[NAME] - run.state(0).weights[NAME])[part]


def mean_of(plain, numbers, like):
    part = tuple(map(slice, like.shape))
    return np.mean([plain[number].arrays[NAME][part] for number in numbers], axis=0)


@pytest.mark.parametrize("vanishes_before", ["nothing", "ready", "share", "upload", "unmask"])
def test_a_round_outlasts_a_restart_in_every_phase_and_a_device_that_vanishes(
    fleet, location, vanishes_before
):
    run, present = fleet([LARGER] * 3 + [SMALL] * 2, location, **SECURE), [0, 1, 2, 3, 4]
    plain = run.train_all()
    for phase in ("ready", "share", "upload", "unmask"):
        if phase == vanishes_before:
            present = present[1:]
        run.step(present)
        if phase == vanishes_before == "ready":
            run.now += 300
            run.step(present)
        run.restart()
    counted = range(vanishes_before in ("ready", "share", "upload"), 5)
    assert {number for number, one in run.step().items() if one.accepted} == set(counted)
    inner, outer = change_at(run, 5), change_at(run, 4)
    outer[tuple(map(slice, inner.shape))] = 0
    np.testing.assert_allclose(inner, mean_of(plain, counted, inner), atol=2e-4)
    # Two holders are too few for the larger size's own channels.
    assert outer.any() == (0 in counted)
    assert run.status().loss > 0.1 and not run.scalar("SELECT count(*) FROM secure_answers")


def test_a_group_that_loses_too_many_is_discarded_and_the_round_begins_again(fleet):
    run = fleet([SMALL] * 4, **SECURE)
    run.train_all(), run.step(), run.step(), run.step([0, 1])
    assert not any(one.accepted for one in run.step().values()) and run.status().version == 0
    run.round()
    assert run.status().version == 1


@pytest.mark.parametrize("act", ["erase", "add a class"])
def test_an_admins_act_discards_a_group_that_is_under_way(fleet, act):
    run = fleet([SMALL] * 4, **SECURE)
    run.train_all(), run.step(), run.step(), run.step()
    if act == "erase":
        run.coordinator.access.erase_device(ADMIN, "f", 4)
    else:
        run.coordinator.administration.change_classes(ADMIN, "f", ClassChange(add=("c",)))
    assert not any(one.accepted for one in run.step([0, 1, 2]).values())
    assert run.status().rounds_completed == 0
    run.round([0, 1, 2])
    assert run.status().rounds_completed == 1


def strongest_trace(run):
    """Of any update in the database, once every mask that can be has been removed."""
    plain = run.train_all()
    run.step(), run.step(), run.step()
    run.sweep = lambda: None
    run.step()
    assert not run.scalar("SELECT count(*) FROM update_tensors")
    stored = b"".join(file.read_bytes() for file in run.folder.glob("db*"))
    assert not any(one.arrays[NAME].tobytes()[:64] in stored for one in plain.values())
    with run.database.read() as connection:
        group = groups.find(connection, connection.scalar(select(tables.groups.c.id)))
        uploads, revealed = (
            dict(groups.read_answers(connection, group, phase, group.survivors))
            for phase in (Phase.UPLOAD, Phase.UNMASK)
        )
    shells, traces = MaskLayout(run.spec, GroupPlan.model_validate_json(group.plan)), []
    for place, upload in uploads.items():
        seed = shamir.combine(revealed)[16 * place :][:16]
        seeds = masking._chain(seed, len(shells.sizes))
        words = shells.encode(place, plain[place], 0, np.random.default_rng(0))
        for shell, masked in shells.split(upload, place, group.sharers).items():
            bare = masked - masking._mask(shells, seeds[shell], shell)
            traces.append(abs(np.corrcoef(bare.view("i2"), words[shell].view("i2"))[0, 1]))
    return max(traces)


@pytest.mark.parametrize("has_masks", [True, False])
def test_the_database_shows_no_single_update_unless_masks_are_off(fleet, monkeypatch, has_masks):
    if not has_masks:
        monkeypatch.setattr(masking, "_add_pair_masks", lambda *_: None)
    trace = strongest_trace(fleet([LARGER] * 3 + [SMALL], **SECURE))
    assert trace < 0.1 if has_masks else trace > 0.9


def test_a_device_answers_for_one_list_of_survivors_only(fleet, monkeypatch, caplog):
    run = fleet([SMALL] * 4, **SECURE)
    run.train_all(), run.step(), run.step(), run.step()
    with run.device(0) as (one, state):
        view = one._transport.read_group(one._token, state.saved.pending.task_id, 0)
        one.upload()
    second = view.model_copy(update={"survivors": (0, 1, 2)})
    monkeypatch.setattr(DirectTransport, "read_group", lambda *_: second)
    assert not run.step([0])[0].accepted and "changed its list" in caplog.text
    assert [call[2] for call in run.sent[0] if call[0] == "answer_group"].count("unmask") == 1


def test_under_head_each_image_enters_one_sum_and_the_means_are_the_plain_ones(fleet, tmp_path):
    shares = [LARGER] * 3 + [SMALL] * 3
    run = fleet(shares, method="head", secure_aggregation=True)
    run.round()
    # One device alone has something new, and two more must have before it counts.
    for numbers, images in (([0], 96), ([1, 2], 96 + 3 * 8)):
        for number in numbers:
            run.images[number] = images_of(24, number)
        run.round()
        assert run.state().extras["rung5/counts"].sum() == images
    (other := tmp_path / "plain").mkdir()
    plain = type(run)(other, str(other / "db"), shares, method="head")
    plain.images = run.images
    plain.round(), plain.close()
    for name in ("rung5/means", "rung4/means"):
        ours, theirs = (one.state().extras[name] for one in (run, plain))
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def test_an_app_that_insists_sends_nothing_in_the_clear(fleet):
    run = fleet([SMALL])
    run.required = PrivacyRequirements(secure_aggregation=True)
    with pytest.raises(PrivacyError, match="no secure aggregation"):
        run.round()
    assert {call[0] for call in run.sent[0]} == {"enrol", "start_run", "check_in"}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"asynchronous": True, "updates_per_round": 3}, "asynchronous rounds"),
        ({"average": "median"}, "single updates"),
        ({"clip": 5}, "clip"),
        ({"discard": 2}, "discard"),
        ({"quorum": 2}, "at least 3"),
        ({"settings": {"upload_bits": 4, "upload_fraction": 0.5}}, "upload_fraction"),
        ({"method": "attending"}, "chooses each device's channels"),
    ],
)
def test_what_cannot_go_with_it_is_refused_with_the_reason(fields, reason):
    with pytest.raises(InputError, match=f"secure aggregation cannot go with.*{reason}"):
        NewFederation(name="f", classes=("a", "b"), secure_aggregation=True, **fields).to_spec()


def test_it_is_refused_later_too(fleet):
    with pytest.raises(InputError, match="clip"):
        fleet([], **SECURE).coordinator.administration.change(ADMIN, "f", PolicyChange(clip=5))
