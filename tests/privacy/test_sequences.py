"""Random sequences of operations under the privacy settings, against all that was ever sent."""

import os
import random
import shutil
from collections import Counter
from contextlib import closing, suppress

import numpy as np
import pytest
from sqlalchemy import select

from edge_sdk import PrivacyError, RefusedError
from edge_sdk.channels.plain import Channel
from edge_sdk.data.examples import Examples, LocalSamples
from edge_sdk.state.batch_ledger import tags_in, tags_of
from fedfit.simulation.transport import DirectTransport
from fedfit_coordinator.admin.restoring import restore
from fedfit_coordinator.store import tables
from fedfit_coordinator.store.database import Database, copy_database
from fedfit_core.class_changes import ClassChange
from fedfit_core.formats import wire
from fedfit_core.messages.groups import Phase
from fedfit_core.methods.directions import CLASS_SUMS
from fedfit_core.options import NewToken
from tests.support.harness import ADMIN
from tests.support.images import patterns
from tests.support.private_fleet import PrivateFleet

SEEDS = range(int(os.environ.get("SEQUENCES", 2)))
PHOTOS = patterns(2000, seed=3, side=8).pixels()
CHECKSUMS = Examples.of(PHOTOS, np.zeros(len(PHOTOS), int)).checksums
MASKS, NOISE = {"secure_aggregation": True}, {"epsilon": 3}


class World(PrivateFleet):
    """It listens on the wire, and so knows all that a curious coordinator could have kept."""

    def __init__(self, folder, monkeypatch, seed=0, count=5, **fields):
        fields = {"method": "head"} | fields
        super().__init__(folder, str(folder / "db"), [1 / 32] * count, **fields)
        self.rng, self.unused = random.Random(seed), list(range(len(PHOTOS)))
        self.labels, self.active = [{} for _ in self.everyone], list(self.everyone)
        self.photos_in, self.opened, self.has_backup, self.folders = {}, set(), False, set()
        put, answer = Channel.put, DirectTransport.answer_group

        def noting_put(channel, task_id, trained, *rest):
            put(channel, task_id, trained, *rest)
            state = channel._state
            photo_of = dict(zip(tags_of(state.saved.secret, CHECKSUMS), self.all, strict=True))
            keys = wire.facts_in(state.read_blob(state.saved.pending.file)).get("keys")
            number = int(state.path.name.removeprefix("device"))
            photos = {photo_of[tag] for tag in tags_in(trained.batches)}
            self.photos_in[keys] = {f"all of {number}"} if self.spec.privacy.epsilon else photos

        def noting_answer(line, token, task_id, phase, *rest):
            if phase == Phase.UNMASK and (view := line.read_group(token, task_id, 0)).plan:
                self.opened.add(frozenset(view.plan.members[at].keys for at in view.survivors))
            return answer(line, token, task_id, phase, *rest)

        monkeypatch.setattr(Channel, "put", noting_put)
        monkeypatch.setattr(DirectTransport, "answer_group", noting_answer)
        self.all = range(len(PHOTOS))
        self.add_everywhere()

    def show(self, number):
        photos, labels = map(np.array, zip(*self.labels[number].items(), strict=True))
        examples = Examples.of(PHOTOS[photos], labels)
        fingerprint = repr(self.labels[number])
        self.images[number] = LocalSamples(examples, examples[:0], fingerprint=fingerprint)

    def add_everywhere(self, label=None):
        for number in self.everyone:
            own = self.rng.randrange(2) if label is None else label
            self.labels[number] |= {self.unused.pop(): own for _ in range(self.rng.choice([4, 5]))}
            self.show(number)

    def relabel(self):
        own = self.labels[number := self.rng.choice(self.active)]
        own[self.rng.choice(list(own))] ^= 1
        self.show(number)

    def tick(self, numbers=None):
        """Each takes its next step, and the others fall silent."""
        self.now += 31
        for number in self.active if numbers is None else numbers:
            with suppress(PrivacyError), self.device(number) as (one, state):
                one.sync()
                if not state.saved.pending and (task := one.request_task(300).task):
                    one.train(task)
                one.upload()
        self.sweep()

    def tick_some(self):
        self.tick(self.rng.sample(self.active, self.rng.randint(2, len(self.active))))

    def settle(self, ticks=7):
        for _ in range(ticks):
            self.tick()

    def back_up_or_restore(self, *, knows_the_past=None):
        with closing(Database(str(self.folder / "backup"))) as backup:
            if not self.has_backup:
                copy_database(self.database, backup, replace=True)
            else:
                # A state folder that is restored too has nobody left to remind it.
                if knows_the_past is False or (not self.folders and self.rng.random() < 0.5):
                    with closing(Database(str(self.folder / "empty"))) as empty:
                        copy_database(empty, self.database, replace=True)
                    self.has_lost_past = True
                restore(backup, self.database, replace=True)
                self.restart()
                for federation_id in self.coordinator.settling.left_over():
                    self.coordinator.settling.settle(federation_id)
        self.has_backup ^= True

    def back_up_or_restore_a_folder(self):
        if getattr(self, "has_lost_past", False):
            return
        folder, copy = self.folder / "device0", self.folder / "copy"
        if 0 in self.folders and copy.exists():
            shutil.rmtree(folder), copy.rename(folder)
        else:
            shutil.copytree(folder, copy)
            self.folders.add(0)

    def revoke(self):
        if len(self.active) > 4 and not self.has_backup:
            self.coordinator.access.revoke_device(ADMIN, "f", self.active.pop() + 1)
            self.join_token = self.new_join_token()

    def new_join_token(self):
        request = NewToken(role="join", federation="f")
        return self.coordinator.access.create_token(ADMIN, request).token

    def change_classes(self):
        change = ClassChange(add=[f"new {self.rng.random()}"])
        with suppress(RefusedError):
            self.coordinator.administration.change_classes(ADMIN, "f", change)

    def counted(self):
        with self.database.read() as connection:
            query = select(tables.batches.c.images).where(tables.batches.c.counts)
            return sum(connection.scalars(query))

    def told(self, number):
        """The notice for the app, and the photos that it says wait."""
        with self.device(number) as (one, state):
            one.sync()
            return state.batches.book.set_aside or "", sum(state.saved.waiting.values())

    def check_exposure(self):
        entered = Counter(
            photo for group in self.opened for keys in group for photo in self.photos_in[keys]
        )
        assert max(entered.values(), default=1) == 1
        for sent in self.sent:
            payloads = [wire.decode(call[2])[0] for call in sent if call[0] == "upload_update"]
            releases = {one.arrays[CLASS_SUMS][:2].tobytes() for one in payloads if one.arrays}
            assert len(releases) <= (not self.spec.privacy.secure_aggregation)


@pytest.fixture
def world(tmp_path, monkeypatch, request):
    def make(**options):
        request.addfinalizer((made := World(tmp_path, monkeypatch, **options)).close)
        return made

    return make


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fields", [MASKS, NOISE, MASKS | NOISE], ids=["masks", "noise", "both"])
def test_no_photo_is_ever_in_two_sums(world, fields, seed):
    run = world(seed=seed, **fields)
    run.tick()
    operations = [run.relabel, run.revoke, run.change_classes]
    operations += [run.add_everywhere, run.back_up_or_restore_a_folder, run.tick_some] * 2
    operations += [run.back_up_or_restore] * 4 + [run.tick] * 12
    for operation in run.rng.sample(operations, len(operations)):
        operation()
        run.check_exposure()
    run.settle()
    run.check_exposure()
    assert bool(run.opened) == ("secure_aggregation" in fields)
    if fields == MASKS and len(run.active) == len(run.everyone):
        notices, waiting = zip(*map(run.told, run.everyone), strict=True)
        lost = sum(int(one.split()[0]) for one in notices if "model lacks" in one)
        assert run.counted() + sum(waiting) + lost == sum(map(len, run.labels))
        assert not lost or "has lost" in run.status().caution


@pytest.mark.parametrize("fields", [MASKS, MASKS | NOISE], ids=["masks", "both"])
@pytest.mark.parametrize("knows_the_past", [True, False])
def test_after_a_restore_three_of_four_send_nothing_again_and_all_are_told(
    world, fields, knows_the_past
):
    run = world(count=4, updates_per_round=4, **fields)
    run.folders = {None}
    [run.told(number) for number in run.everyone]
    run.back_up_or_restore()
    run.settle()
    assert len(run.opened) == 1 and "has lost" not in (run.status().caution or "")
    run.back_up_or_restore(knows_the_past=knows_the_past)
    run.active = [0, 1, 2]
    run.settle()
    assert len(run.opened) == 1 and "went into a masked sum that the model lacks" in run.told(0)[0]
    assert f"photos of {3 + knows_the_past} devices were in a masked sum" in run.status().caution


@pytest.mark.parametrize(("ticks", "is_lost"), [(1, False), (2, False), (3, True)])
def test_a_group_that_fails_before_it_is_opened_costs_no_photo(world, ticks, is_lost):
    run = world(count=3, **MASKS)
    run.settle(ticks)
    run.tick([0, 1]), run.tick([0, 1])
    run.settle()
    run.check_exposure()
    assert run.counted() == (0 if is_lost else sum(map(len, run.labels)))
    assert bool(run.told(2)[0]) == bool(run.status().caution) == is_lost


def test_an_admins_act_does_not_spoil_a_sum_that_is_being_opened(world):
    run = world(count=5, quorum=5, **MASKS)
    run.settle(3)
    with pytest.raises(RefusedError, match="try again in a moment"):
        run.coordinator.administration.change_classes(ADMIN, "f", ClassChange(add=["c"]))
    run.revoke()
    run.settle()
    assert run.counted() == sum(map(len, run.labels)) and not run.status().caution


def test_photos_that_move_to_a_new_class_are_named_and_a_restored_folder_sends_none_twice(world):
    run = world(count=3, **MASKS)
    run.told(0)
    run.back_up_or_restore_a_folder()
    run.settle()
    run.coordinator.administration.change_classes(ADMIN, "f", ClassChange(add=["c"]))
    run.labels[0] = dict.fromkeys(run.labels[0], 2)
    run.show(0)
    assert "of 'c' changed class after they were sent" in run.told(0)[0]
    assert "1 device have changed class" in run.status().caution
    run.back_up_or_restore_a_folder()
    assert "of 'c' changed class" in run.told(0)[0] and "changed class" in run.status().caution
    run.add_everywhere()
    run.settle()
    run.check_exposure()
    assert len(run.opened) == 2 and run.counted() == sum(map(len, run.labels))


def test_under_epsilon_later_photos_are_named(world):
    run = world(count=1, **NOISE)
    run.settle(2)
    assert not run.told(0)[0]
    run.add_everywhere(label=1)
    assert "of 'b' came after its one release" in run.told(0)[0]


def test_a_round_of_gradients_that_is_run_again_gives_other_updates(fleet):
    run = fleet([1 / 32] * 3, settings={"batch_size": 4}, **MASKS)
    with run.device(0) as (one, state):
        task, updates = one.request_task(300).task, set()
        for _ in range(2):
            one.train(task)
            payload = wire.decode(state.read_blob(state.saved.pending.masking.update_file))[0]
            updates.add(wire.tensor_hash(payload.arrays))
    assert len(updates) == 2


@pytest.mark.parametrize("has_same_photos", [True, False])
def test_copies_of_a_folder_send_each_photo_once_and_their_own_photos_too(world, has_same_photos):
    run = world(count=6, quorum=6, **MASKS)
    run.told(0)
    for number in (1, 2):
        shutil.copytree(run.folder / "device0", run.folder / f"device{number}")
        if has_same_photos:
            run.labels[number] = run.labels[0]
            run.show(number)
    # All train before any is heard of.
    run.train_all()
    run.settle(14)
    run.check_exposure()
    assert run.counted() == len(set().union(*run.labels))
