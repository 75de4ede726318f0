"""No blend of the batches that a device has ever sent describes one photo."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edge_sdk.data.examples import Examples
from edge_sdk.learning.batching import LARGEST_SHARE, History, form_batches
from edge_sdk.state.batch_ledger import tags_in, tags_of

PHOTOS = 60
# Each photo is a feature of its own, so a batch's mean shows how much of each it holds.
FEATURES = np.eye(PHOTOS, dtype=np.float32)


class Sender:
    def __init__(self):
        self.labels, self.sent, self.kept, self.means = {}, [], [], []

    def examples(self, groups=None):
        rows = np.array(sorted(self.labels), np.int64)
        labels = np.array([self.labels[row] for row in rows], np.int64)
        return Examples(FEATURES, rows, labels, rows if groups is None else groups[rows])

    def send(self, groups=None):
        examples = self.examples(groups)
        labels = dict(zip(tags_of("", examples.checksums), examples.labels, strict=True))
        self.kept = [
            one
            for one in self.kept
            if all(labels.get(tag) == one.label for tag in tags_in([one.members]))
        ]
        history = History("", self.sent, (), tags_in(one.members for one in self.kept))
        new = list(form_batches(examples, history, 100, lambda at: examples[at].pixels()))
        self.sent, self.kept = self.sent + [one.members for one in new], self.kept + new
        self.means += [one.mean for one in new]
        return new


photos = st.lists(st.integers(0, PHOTOS - 1), min_size=1, max_size=12)
changes = st.lists(st.tuples(photos, st.sampled_from([0, 0, 0, 1, None])), max_size=25)


@given(changes)
def test_no_sequence_of_adding_relabelling_and_forgetting_isolates_a_photo(changes):
    sender = Sender()
    for rows, label in changes:
        for row in rows[: 1 if label is None else None]:
            sender.labels[row] = label
        sender.labels = {row: one for row, one in sender.labels.items() if one is not None}
        for batch in sender.send():
            members = np.flatnonzero(batch.mean)
            assert len(members) >= 4 and {sender.labels[row] for row in members} == {batch.label}
        counted = sum((one.mean > 0 for one in sender.kept), np.zeros(PHOTOS))
        assert counted.max() <= 1 and set(np.flatnonzero(counted)) <= sender.labels.keys()
    if sender.means:
        means = np.array(sender.means, float)
        assert (np.linalg.pinv(means, 1e-5) @ means).diagonal().max() <= LARGEST_SHARE + 1e-4


def test_fewer_than_four_wait_and_then_go_together():
    sender, sizes = Sender(), []
    for row in range(9):
        sender.labels[row] = 0
        sizes.append([len(batch.samples) for batch in sender.send()])
    assert sizes == [[], [], [], [4], [], [], [], [4], []]


def test_near_copies_count_as_one_photo():
    sender, groups = Sender(), np.arange(PHOTOS) // 5
    sender.labels = dict.fromkeys(range(15), 0)
    assert not sender.send(groups)
    sender.labels[15] = 0
    (batch,) = sender.send(groups)
    np.testing.assert_allclose(np.bincount(groups, batch.mean)[:4], 0.25, rtol=1e-6)


def test_the_companions_of_a_forgotten_photo_go_again_among_others():
    sender = Sender()
    sender.labels = dict.fromkeys(range(4), 0)
    sender.send()
    del sender.labels[0]
    sender.labels[4] = 0
    assert not sender.send()
    sender.labels |= dict.fromkeys(range(5, 14), 0)
    assert sum(len(batch.samples) for batch in sender.send()) >= 12


def test_a_batch_that_was_lost_goes_again_as_it_was():
    sender = Sender()
    sender.labels = dict.fromkeys(range(10), 0)
    first, sender.kept = sender.send(), []
    sender.labels |= dict.fromkeys(range(10, 14), 0)
    assert {one.members for one in first} < {one.members for one in sender.send()}
