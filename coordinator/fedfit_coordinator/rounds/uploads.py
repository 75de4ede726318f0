"""Check each update on arrival, and store it exactly once."""

from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import Connection

from fedfit_coordinator.aggregation.checks import require_roster
from fedfit_coordinator.learners import all_learners, learner_of
from fedfit_coordinator.learners.base import ServerLearner
from fedfit_coordinator.operations import Clock, Operations
from fedfit_coordinator.rounds.deadlines import hear_from
from fedfit_coordinator.rounds.leasing import own_lease, staleness_of
from fedfit_coordinator.rounds.progress import count_round
from fedfit_coordinator.store import devices, federations, leases, rounds, updates
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.live_round import current_round
from fedfit_coordinator.store.records import (
    Arrival,
    CheckedUpdate,
    Device,
    Federation,
    Lease,
    LeaseState,
    Round,
    RoundState,
)
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import GRACE_SECONDS
from fedfit_core.support.errors import InputError, Refusal, RefusedError


class RoundSealedError(RefusedError):
    """An asynchronous update came between two rounds. It will count once `version` is replaced."""

    def __init__(self, version: int) -> None:
        super().__init__(
            Refusal.UNAVAILABLE, "the round is being aggregated; send the update again"
        )
        self.version = version


class Expected(NamedTuple):
    """What is known of an update before it is read."""

    lease: Lease
    learner: ServerLearner
    leased_in: Round

    @property
    def size_limit(self) -> int:
        return self.learner.size_limit(self.learner.spec.ladder[self.lease.rung])


class Uploads(Operations):
    def __init__(self, database: Database, clock: Clock, silence_seconds: float) -> None:
        super().__init__(database, clock)
        self._silence_seconds = silence_seconds

    def expect(self, device: Device, task_id: int) -> Expected:
        with self._database.read() as connection:
            lease = own_lease(connection, device, task_id)
            spec = federations.get(connection, device.federation_id).spec
            leased_in = rounds.get(connection, lease.round_id)
        return Expected(lease, learner_of(spec, lease.learner), leased_in)

    def largest_bytes(self, device: Device) -> int:
        with self._database.read() as connection:
            spec = federations.get(connection, device.federation_id).spec
        return max(learner.size_limit(spec.ladder[0]) for learner in all_learners(spec))

    def accept(self, device: Device, task_id: int, body: bytes) -> str:
        return self.accept_as(device, self.expect(device, task_id), body, lambda: None)

    def accept_as(
        self, device: Device, expected: Expected, body: bytes, on_complete: Callable[[], object]
    ) -> str:
        """Returns its digest once it is durable. Sending the same bytes again changes nothing.

        A lease that has run out is still honoured while its update can count.
        """
        lease, learner, leased_in = expected
        try:
            checked = learner.check(lease.rung, leased_in.base_version, body)
        except RefusedError:
            # The classes may have changed since it was stored, and its receipt was lost.
            with self._database.read() as connection:
                stored = updates.digest_for_lease(connection, lease.id)
            if stored == wire.digest_of(body):
                return stored
            raise
        except InputError as error:
            self.note_refusal(lease.id, str(error))
            raise RefusedError(Refusal.INVALID, f"the update was refused: {error}") from error
        try:
            self._store(device, expected, checked, on_complete)
        except RefusedError as error:
            if error.code == Refusal.ROUND_CLOSED and lease.state != LeaseState.REFUSED:
                self.note_refusal(lease.id, f"it came too late: {error}")
            raise
        return checked.digest

    def note_refusal(self, task_id: int, reason: str) -> None:
        """For a task whose owner has been checked. Its round then stops waiting for it."""
        with self._database.write(durable=False) as connection:
            leases.end(connection, task_id, LeaseState.REFUSED, ascii(reason)[1:-1])

    def _store(
        self,
        device: Device,
        expected: Expected,
        checked: CheckedUpdate,
        on_complete: Callable[[], object],
    ) -> None:
        now, lease, complete = self._clock(), expected.lease, False

        def announce() -> None:
            if complete:
                on_complete()

        with self._database.write_together(announce) as connection:
            federation = federations.get(connection, device.federation_id, lock=True)
            hear_from(connection, federation, device.id, now, now + self._silence_seconds)
            devices.record_contact(connection, device, now, expected_until=now + GRACE_SECONDS)
            if (stored := updates.digest_for_lease(connection, lease.id)) == checked.digest:
                return
            if stored is not None:
                raise RefusedError(Refusal.CONFLICT, f"task {lease.id} has another update already")
            require_roster(federation.spec, checked.report)
            staleness = staleness_of(federation, round_ := rounds.get(connection, lease.round_id))
            if federation.policy.asynchronous:
                round_ = _round_to_count_in(connection, federation, now)
                # It can hold the leases of several rounds.
                if updates.has_one_from(connection, round_.id, device.id):
                    raise RefusedError(Refusal.ROUND_CLOSED, "a device counts once in a round")
            expected.learner.keep(
                connection, Arrival(device, lease.id, round_.id, staleness, checked)
            )
            leases.end(connection, lease.id, LeaseState.DONE)
            if complete := count_round(connection, federation, round_, now).complete:
                rounds.move(connection, round_.id, RoundState.OPEN, RoundState.SEALED)


def _round_to_count_in(connection: Connection, federation: Federation, now: float) -> Round:
    round_ = current_round(connection, federation)
    if round_ is None or round_.state != RoundState.OPEN:
        raise RoundSealedError(federation.version)
    if round_.deadline_at is None:
        rounds.start_clock(connection, round_.id, now, federation.policy.deadline_seconds)
    return round_
