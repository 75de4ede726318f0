"""Random sequences of all that changes a federation's photos, against what should remain."""

import os
import random
import shutil
import zlib
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sqlalchemy import select

from edge_sdk.learning.batching import LARGEST_SHARE
from edge_sdk.state.batch_ledger import tags_in, tags_of
from fedfit_coordinator.admin.restoring import restore
from fedfit_coordinator.store import federations, versions
from fedfit_coordinator.store.database import Database, copy_database
from fedfit_coordinator.store.tables import batch_means, batches
from fedfit_core.class_changes import ClassChange
from tests.support.harness import ADMIN
from tests.support.images import CLASSES, SIDE, patterns
from tests.support.scripted import Stage

PHOTOS = patterns(600, seed=3).pixels()
SEEDS = range(int(os.environ.get("SEQUENCES", 3)))


class Member:
    def __init__(self, name):
        self.state, self.folder = Path(f"{name}-state"), Path(name)
        self.labels, self.backup, self.id = {}, None, None

    def file(self, photo):
        return self.folder / self.labels[photo] / f"{photo}.png"

    def put(self, photo, label):
        self.labels[photo] = label
        self.file(photo).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PHOTOS[photo]).save(self.file(photo))

    def take(self, photo):
        self.file(photo).unlink()
        del self.labels[photo]


class World(Stage):
    def __init__(self, seed):
        super().__init__("db", classes=CLASSES, image_size=SIDE, method="head", updates_per_round=1)
        self.rng, self.members = random.Random(seed), [Member("one"), Member("other")]
        self.classes, self.admin = set(CLASSES), self.coordinator.administration
        self.unused = [list(range(label, len(PHOTOS), 3)) for label in range(3)]
        self.photo_of, self.ever_sent, self.counted_in = {}, set(), {}
        self.forgotten, self.rolled_back, self.backup = set(), set(), None
        for member in self.members:
            for _ in range(3):
                self.add(member)
            self.run(member)

    def add(self, member):
        label = self.rng.randrange(3)
        for _ in range(self.rng.choice([1, 4, 5, 9])):
            member.put(self.unused[label].pop(), CLASSES[label])

    def forget(self, member):
        member.take(photo := self.rng.choice(sorted(member.labels)))
        if any(photo in batch for batch in self.ever_sent):
            self.forgotten.add(photo)

    def relabel(self, member):
        member.take(photo := self.rng.choice(sorted(member.labels)))
        member.put(photo, self.rng.choice(CLASSES))

    def back_up_or_restore_state(self, member):
        if member.backup is None:
            member.backup = dict(member.labels)
            shutil.copytree(member.state, f"{member.state}.backup")
            return
        shutil.rmtree(member.state)
        Path(f"{member.state}.backup").rename(member.state)
        for photo in member.backup.keys() - member.labels.keys():
            member.put(photo, member.backup[photo])
        member.backup = None

    def back_up_or_restore_coordinator(self, _):
        with closing(Database("backup.db")) as backup:
            if self.backup is None:
                copy_database(self.database, backup, replace=True)
                self.backup = set(self.classes), dict(self.counted_in)
                return
            restore(backup, self.database, replace=True)
        (self.classes, self.counted_in), self.backup = self.backup, None
        self.open(self.database)
        self.admin = self.coordinator.administration
        for federation_id in self.coordinator.settling.left_over():
            self.coordinator.settling.settle(federation_id)
        assert not self.forgotten & self.read()[1]

    def remove_or_return_a_class(self, _):
        change = {"remove" if "checks" in self.classes else "add": ["checks"]}
        self.admin.change_classes(ADMIN, "f", ClassChange(**change))
        self.classes ^= {"checks"}

    def roll_back(self, _):
        version = self.rng.choice(sorted(self.counted_in)[-3:])
        if version > self.status().version - 5:
            self.admin.roll_back(ADMIN, "f", version)
            counted, stored = self.read()
            assert counted.keys() <= self.counted_in[version] - self.forgotten
            self.rolled_back |= stored - counted.keys()

    def shut_out(self, member):
        """Last of all, as the device cannot come back."""
        everything = self.read()[0].keys()
        for keep in (False, True):
            self.coordinator.access.revoke_device(ADMIN, "f", member.id, keep=keep)
            assert self.read()[0].keys() == everything - (() if keep else member.labels.keys())
        self.coordinator.access.erase_device(ADMIN, "f", member.id)
        assert not self.read()[1] & member.labels.keys()
        if self.backup:
            self.back_up_or_restore_coordinator(member)
            assert not self.read()[1] & member.labels.keys()

    def run(self, member):
        with self.device(state_dir=member.state) as device:
            member.waiting = device.train(member.folder, rounds=1).waiting
            saved = device._state.saved
        token = f"{saved.enrolment.device_token}.{saved.run.key}"
        checksums = [zlib.crc32(photo.data) for photo in PHOTOS]
        self.photo_of |= zip(tags_of(saved.secret, checksums), range(len(PHOTOS)), strict=True)
        member.id = self.coordinator.registry.device_for(token).id

    def read(self):
        """The class of each photo in the latest version, and all whose batch has its means."""
        with self.database.read() as connection:
            federation = federations.named(connection, "f")
            state = versions.load(connection, versions.latest(connection, federation))
            rows = connection.execute(select(batches).join(batch_means)).all()
        counted, stored, roster = {}, set(), federation.spec.class_index.roster
        for row in rows:
            photos = {self.photo_of[tag] for tag in tags_in([row.members])}
            assert len(photos) >= 4 and not photos & stored
            stored |= photos
            self.ever_sent.add(frozenset(photos))
            if state.batches and row.id in state.batches.ids:
                counted |= dict.fromkeys(photos, roster[row.label].name)
        counts = state.extras.get("rung1/counts", np.zeros(len(self.classes)))
        assert counts.tolist() == [[*counted.values()].count(c) for c in federation.spec.classes]
        self.counted_in[federation.version] = counted.keys()
        return counted, stored

    def check(self):
        counted, stored = self.read()
        held = {photo: label for one in self.members for photo, label in one.labels.items()}
        assert not stored & self.forgotten and counted.items() <= held.items()
        for member in self.members:
            absent = member.labels.keys() - counted.keys() - self.forgotten - self.rolled_back
            lacking = Counter(held[photo] for photo in absent if held[photo] in self.classes)
            assert lacking <= Counter(member.waiting)
            # Only those that have been in a batch with one that went may need more than four.
            new = absent.difference(*self.ever_sent)
            for label in self.classes - {held[photo] for photo in absent - new}:
                assert lacking[label] < 4
        sent = np.array([np.isin(range(len(PHOTOS)), list(one)) for one in self.ever_sent], float)
        assert (np.linalg.pinv(sent) @ sent).diagonal().max() <= LARGEST_SHARE + 1e-6


OPERATIONS = [
    *2 * [World.add, World.forget],
    *2 * [World.back_up_or_restore_state, World.back_up_or_restore_coordinator],
    World.relabel,
    World.remove_or_return_a_class,
    World.roll_back,
]


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_forgotten_stays_forgotten_and_all_else_counts(seed):
    with closing((world := World(seed)).database):
        world.check()
        for _ in range(16):
            operation, member = world.rng.choice(OPERATIONS), world.rng.choice(world.members)
            operation(world, member)
            for one in world.members:
                world.run(one)
            world.check()
        world.shut_out(world.members[0])
