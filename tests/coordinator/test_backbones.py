"""A task names its learner, and a backbone travels apart from its head."""

from dataclasses import replace

import numpy as np
import pytest

from edge_sdk.connection.http import HttpClient
from edge_sdk.connection.transport import HttpTransport
from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.rounds import downloads
from fedfit_core.class_changes import ClassChange
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import Learner, TaskRequest
from fedfit_core.support.errors import RefusedError
from tests.coordinator.test_kept_batches import send
from tests.support.harness import ADMIN
from tests.support.protocol import RUNG, RawDevice, batches_of, check_in, encoded, upload
from tests.support.proxy import BreakingLink

HEAD = {"head.weight", "head.bias"}
FINE_TUNING = {"rounds": 3, "settings": {"solved_head": True}}


def task_model(run, device, task):
    return wire.decode(run.coordinator.downloads.for_task(device, task.id))


def backbone(run, device, hash):
    payload, facts = wire.decode(run.coordinator.downloads.backbone(device, hash))
    assert facts == {"hash": hash, "checksum": wire.tensor_hash(payload.arrays)}
    return payload


@pytest.mark.parametrize("fields", [{"method": "head"}, FINE_TUNING], ids=["frozen", "fine-tuned"])
def test_a_head_and_its_backbones_make_up_each_rung_exactly(run, fields):
    (device,) = run.create(1, **fields)
    head, facts = task_model(run, device, run.task(device, 3))
    assert head.arrays.keys() == HEAD and head.selection == run.spec.ladder[3]
    half = learner_of(run.spec).half
    for widths, hash in zip(run.spec.ladder[3:], facts["backbones"], strict=True):
        whole = half.sliced(half.initial_state(), widths)
        got = backbone(run, device, hash)
        assert got.selection == widths
        np.testing.assert_equal(got.arrays, whole.only(whole.arrays.keys() - HEAD).arrays)


def test_a_frozen_backbone_is_encoded_once_and_outlasts_versions_classes_and_restarts(
    run, monkeypatch
):
    (device,) = run.create(1, method="head")
    first = task_model(run, device, run.task(device, RUNG))[1]["backbones"]
    before = backbone(run, device, first[0])
    with monkeypatch.context() as patch:
        patch.delattr(downloads, "BackboneFacts")
        send(run, device, 0)
        assert run.sweep() == 1
        run.coordinator.administration.change_classes(ADMIN, "f", ClassChange(add=["c"]))
        served, facts = run.served(device, RUNG)
        assert task_model(run, device, run.task(device, RUNG))[1]["backbones"] == first
        np.testing.assert_equal(backbone(run, device, first[0]).arrays, before.arrays)
    assert (facts["version"], facts["backbones"]) == (2, first[:1])
    assert served.arrays.keys() == HEAD | {"means", "counts", "constants", "squares"}
    run.database.close()
    run.open()
    np.testing.assert_equal(backbone(run, device, first[0]).arrays, before.arrays)


def test_a_replica_that_rounds_otherwise_gives_the_backbone_that_another_named(run, monkeypatch):
    (device,) = run.create(1, method="head")
    (hash,) = run.served(device, RUNG)[1]["backbones"]
    before, sliced = backbone(run, device, hash), ServerHalf.sliced

    def one_bit_off(*arguments):
        payload = sliced(*arguments)
        return replace(payload, arrays={k: np.nextafter(v, 9) for k, v in payload.arrays.items()})

    monkeypatch.setattr(ServerHalf, "sliced", one_bit_off)
    run.database.close()
    run.open()
    assert run.served(device, RUNG)[1]["backbones"] == [hash]
    assert wire.tensor_hash(backbone(run, device, hash).arrays) != wire.tensor_hash(before.arrays)


def test_under_epsilon_a_task_has_one_backbone_and_a_projection(run):
    (device,) = run.create(1, epsilon=3)
    head, facts = task_model(run, device, run.task(device, 3))
    assert head.arrays.keys() == HEAD | {"projection"}
    assert facts["backbones"] == run.served(device, 3)[1]["backbones"] != []


def test_fine_tuning_is_a_schedule_and_its_backbones_are_only_its_tasks(run):
    device, onlooker = run.create(2, **FINE_TUNING)
    first = task_model(run, device, task := run.task(device, RUNG))[1]["backbones"][0]
    assert task.learner == Learner.STATISTICS and run.served(device, RUNG)[1]["backbones"] == []
    with pytest.raises(RefusedError, match="no longer") as refusal:
        backbone(run, onlooker, first)
    assert refusal.value.code == "not_found"
    send(run, device, 0)
    assert run.sweep() == 1
    whole, facts = task_model(run, device, task := run.task(device, RUNG))
    assert (task.learner, facts["backbones"]) == (Learner.GRADIENTS, [])
    assert whole.arrays.keys() == run.spec.layout.tensors.keys()
    assert run.train(device, RUNG, value=0.01) == 2
    last = task_model(run, device, task := run.task(device, RUNG))[1]["backbones"][0]
    assert task.learner == Learner.STATISTICS and last != first
    with pytest.raises(RefusedError, match="no longer"):
        backbone(run, device, first)


@pytest.mark.parametrize(
    ("fields", "learner"),
    [
        (FINE_TUNING, Learner.GRADIENTS),
        (FINE_TUNING | {"secure_aggregation": True}, Learner.STATISTICS),
        ({"method": "head"}, Learner.STATISTICS),
    ],
    ids=["fine-tuned", "masked", "frozen"],
)
def test_a_device_that_cannot_afford_statistics_takes_gradients_where_they_count(
    run, fields, learner
):
    (device,) = run.create(1, **fields)
    assert run.task(device, learners=[Learner.GRADIENTS]).learner == learner


def test_an_upload_is_checked_by_its_lease_and_steps_count_only_if_no_head_is_solved(run):
    sums, steps = run.create(2, **FINE_TUNING)
    before, task = run.biases(steps), run.task(steps, learners=[Learner.GRADIENTS])
    with pytest.raises(RefusedError, match="statistics are 1 to"):
        run.upload(sums, run.task(sums))
    with pytest.raises(RefusedError, match="unexpected tensor 'counts"):
        run.coordinator.uploads.accept(steps, task.id, encoded(batches_of(run.spec, 0, 5)[0]))
    task = run.task(steps, learners=[Learner.GRADIENTS])
    upload(run, sums, *batches_of(run.spec, 0))
    run.upload(steps, task)
    assert run.sweep() == 1 and np.array_equal(run.biases(steps), before)
    run.coordinator.leasing.check_in(sums, check_in(will_train=False))
    run.train(steps)
    before = run.biases(steps)
    run.upload(steps, run.task(steps, learners=[Learner.GRADIENTS]))
    assert run.sweep() == 3 and (run.biases(steps) > before).all()


def test_a_backbone_comes_over_a_link_that_breaks_and_only_to_its_own_federation(server):
    own, other = (RawDevice(server, server.create(method="head", seed=seed), 0) for seed in (0, 1))
    model = own.request("GET", f"/tasks/{own.task['id']}/model").content
    hash = wire.facts_in(model)["backbones"][0]
    with BreakingLink(server.port, 50_000) as link, HttpClient(link.url) as client:
        content = HttpTransport(client).download_backbone(own.token, hash, 2**22)
    assert wire.decode(content)[1]["hash"] == hash
    assert 100_000 < len(content) < link.carried["down"] < 1.1 * len(content)
    assert other.request("GET", f"/backbones/{hash}").json()["code"] == "not_found"
    assert own.request("GET", "/backbones/abc").json()["code"] == "invalid"


def test_the_task_that_comes_with_a_receipt_heeds_the_devices_learners(server, monkeypatch):
    monkeypatch.setattr("edge_sdk.connection.transport._NEXT_ROUND_SECONDS", 30)
    device = RawDevice(server, server.create(rounds=2, settings={"solved_head": True}))
    request = TaskRequest(rung=RUNG, learners=[Learner.GRADIENTS])
    with HttpClient(server.url) as client:
        transport = HttpTransport(client)
        task = transport.request_task(device.token, request).reply.task
        uploaded = transport.upload_update(
            device.token, task.id, encoded(device.changes), request, 2**22
        )
    assert (uploaded.next.reply.task.round, uploaded.next.reply.task.learner) == (2, "gradients")
