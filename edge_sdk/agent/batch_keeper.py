"""Keep the coordinator's batches true to the device's samples, through any restore of either."""

import hashlib
import logging
from dataclasses import replace

from edge_sdk.connection.transport import Transport
from edge_sdk.learners.base import TrainedRound
from edge_sdk.learning.batching import History, free_samples
from edge_sdk.local.dataset import Dataset
from edge_sdk.state.batch_ledger import tags_in, tags_of
from edge_sdk.state.folder import StateFolder
from fedfit_core.messages.batches import (
    EARLIER,
    LEAST_SAMPLES,
    BatchSync,
    ListedBatch,
    Members,
    Standing,
    Withdrawal,
    key_of,
)
from fedfit_core.messages.entries import SealedEntry
from fedfit_core.messages.protocol import Enrolment

logger = logging.getLogger(__name__)

_MOST_AT_ONCE = 200


class BatchRecorder:
    """For batches that cannot be taken back. It only remembers how they were formed."""

    def __init__(self, enrolment: Enrolment, state: StateFolder, dataset: Dataset) -> None:
        self._spec, self._state, self._dataset = enrolment.spec, state, dataset
        self._ledger, self._secret = state.batches, state.saved.secret
        self.family = hashlib.sha256(
            f"{enrolment.federation_id}{self._spec.network_id}/{self._secret}".encode()
        ).hexdigest()[:32]

    @property
    def is_due(self) -> bool:
        """Whether it has something to tell the coordinator, or to ask it."""
        return False

    @property
    def fingerprint(self) -> str:
        """Changes with whatever there is to send."""
        return self._dataset.fingerprint

    @property
    def has_spent(self) -> bool:
        """Whether it may send nothing more, whatever samples it has."""
        return False

    def history(self, rung: int | None = None, scope: str = "") -> History:
        sent = self._ledger.book.sent
        batches = [members for key, members in sent.items() if not key.startswith(EARLIER)]
        whole = [members for key, members in sent.items() if key.startswith(EARLIER)]
        return History(self._secret, batches, whole, self.covered(scope))

    def covered(self, scope: str = "") -> set[int]:
        """The tags that are not to be sent again, with the backbone that `scope` names."""
        return set()

    def record(self, trained: TrainedRound, scope: str) -> SealedEntry | None:
        """Returns what the coordinator is to keep of a masked update."""
        book = self._ledger.book
        sent = book.sent | {key_of(members): members for members in trained.batches}
        self._ledger.change(sent=sent, held=book.held | tags_in(trained.batches))
        return None

    def may_enter(self, key: str) -> bool:
        """Whether that entry's masked numbers may leave."""
        return True

    def hear(self, stamp: str | None) -> None:
        """What a check-in says is kept."""

    def sync(self) -> None:
        """Raises if the coordinator cannot be reached."""

    def counted(self) -> dict[int, int]:
        """From the checksum of each sample that the shared head may hold to its batch's number."""
        images, batches = self._dataset.images, enumerate(self._counted_batches())
        numbers = {tag: number for number, members in batches for tag in tags_in([members])}
        checksums = images.labelled().checksums if images and numbers else []
        pairs = zip(checksums, tags_of(self._secret, checksums), strict=True)
        return {checksum: numbers[tag] for checksum, tag in pairs if tag in numbers}

    def _counted_batches(self) -> list[Members]:
        return list(self._ledger.book.sent.values())

    def waiting(self) -> dict[str, int]:
        """For each class, the samples that are in no batch."""
        images, history = self._dataset.images, History(self._secret, covered=self.covered())
        free = free_samples(images.labelled(), history) if images else {}
        return {self._spec.classes[label]: len(free[label]) for label in sorted(free)}


class BatchKeeper(BatchRecorder):
    def __init__(
        self, enrolment: Enrolment, state: StateFolder, dataset: Dataset, transport: Transport
    ) -> None:
        super().__init__(enrolment, state, dataset)
        self._transport, self._token = transport, enrolment.device_token
        self._stamp, self._synced_with = "", ""
        self._fingerprint: tuple[object, object, str] = (None, None, "")

    @property
    def is_due(self) -> bool:
        return self._synced_with != self._contents

    @property
    def _contents(self) -> str:
        return f"{self._dataset.fingerprint}/{len(self._ledger.book.forgotten)}"

    @property
    def fingerprint(self) -> str:
        """Empty unless some class has enough samples that are in no batch."""
        images, book = self._dataset.images, self._ledger.book
        if self._fingerprint[0] is not images or self._fingerprint[1] is not book:
            free = free_samples(images.labelled(), self.history()) if images else {}
            ready = {
                label: [sample.tags for sample in samples]
                for label, samples in sorted(free.items())
                if len(samples) >= LEAST_SAMPLES
            }
            digest = hashlib.sha256(repr(ready).encode()).hexdigest()[:16]
            self._fingerprint = (images, book, digest if ready else "")
        return self._fingerprint[2]

    def history(self, rung: int | None = None, scope: str = "") -> History:
        """A batch goes again once the device can run a larger rung."""
        return replace(super().history(), covered=self._covered(rung))

    def covered(self, scope: str = "") -> set[int]:
        return self._covered()

    def _covered(self, rung: int | None = None) -> set[int]:
        return tags_in(
            one.members
            for one in self._ledger.book.listed
            if one.standing != Standing.WITHDRAWN and (rung is None or one.rung <= rung)
        )

    def record(self, trained: TrainedRound, scope: str) -> None:
        super().record(trained, scope)
        self._synced_with = ""

    def hear(self, stamp: str | None) -> None:
        if stamp != self._stamp:
            self._synced_with = ""

    def sync(self) -> None:
        asked = None
        while True:
            request = self._request()
            wishes = (request.withdrawals, request.claims)
            if asked is not None and (wishes == asked or not any(wishes)):
                break
            reply, asked = self._transport.sync_batches(self._token, request), wishes
            if reply.batches is not None:
                self._learn(reply.batches, reply.set_aside)
            self._stamp = reply.stamp
        self._synced_with = self._contents

    def _counted_batches(self) -> list[Members]:
        listed = self._ledger.book.listed
        return [self._members(one) for one in listed if one.standing == Standing.COUNTS]

    def _request(self) -> BatchSync:
        book, images, labels = self._ledger.book, self._dataset.images, dict[int, set[int]]()
        examples, numbers = images.labelled() if images else None, self._spec.class_index.numbers
        if examples:
            tags = tags_of(self._secret, examples.checksums)
            for tag, label in zip(tags, examples.labels.tolist(), strict=True):
                labels.setdefault(tag, set()).add(numbers[label])
        others = {*images.all.checksums, *images.left_out} if images is not None else ()
        unlabelled = set(tags_of(self._secret, others)).difference(labels)
        withdrawals, claims = [], []
        # Before the first list has come, the ledger's may be another coordinator's.
        for one in book.listed if self._stamp else ():
            own = tags_in([self._members(one)])
            gone = own & book.forgotten
            is_wrong = any(one.label not in labels.get(tag, [one.label]) for tag in own)
            is_wrong |= one.label in numbers and not own.isdisjoint(unlabelled)
            if one.standing == Standing.ELSEWHERE:
                continue
            if gone.difference(one.forgotten) or (is_wrong and one.standing != Standing.WITHDRAWN):
                withdrawals.append(Withdrawal(key=one.key, forgotten=tuple(sorted(gone))))
            elif one.standing == Standing.CLAIMABLE and not own.isdisjoint(labels):
                claims.append(one.key)
        return BatchSync(
            family=self.family,
            stamp="" if withdrawals else self._stamp,
            withdrawals=tuple(withdrawals[:_MOST_AT_ONCE]),
            claims=tuple(claims[:_MOST_AT_ONCE]),
            forgets_earlier=book.forgets_earlier,
        )

    def _learn(self, listed: tuple[ListedBatch, ...], set_aside: str | None) -> None:
        """A folder that was restored hears what it has sent since, and what it has forgotten."""
        book, images = self._ledger.book, self._dataset.images
        withdrawn = [one for one in listed if one.standing == Standing.WITHDRAWN]
        standing = tags_in(one.members for one in listed if one.standing != Standing.WITHDRAWN)
        news = {tag for one in withdrawn for tag in one.forgotten} - standing - book.forgotten
        news -= {tag for one in book.listed for tag in one.forgotten}
        checksums = images.all.checksums if images else []
        held = dict(zip(tags_of(self._secret, checksums), checksums, strict=True))
        sent = book.sent | {one.key: one.members for one in listed if one.members}
        if set_aside and set_aside != book.set_aside:
            logger.warning("%s", set_aside)
        self._ledger.change(
            sent=sent,
            listed=listed,
            set_aside=set_aside,
            held=book.held | tags_in(sent.values()).intersection(held),
            barred=book.barred | {held[tag] for tag in news if tag in held},
        )
        if self._ledger.book.barred != book.barred:
            with self._state.changing:
                self._state.commit(model=self._state.saved.withdrawn_model)
            self._dataset.reload()

    def _members(self, batch: ListedBatch) -> Members:
        return batch.members or self._ledger.book.sent.get(f"{EARLIER}-{batch.label}", ())
