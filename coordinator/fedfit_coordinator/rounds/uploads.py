"""Check each update on arrival, and store it exactly once."""

from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import Connection

from fedfit_coordinator.aggregation.checks import check_update, require_roster
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.rounds.deadlines import hear_from
from fedfit_coordinator.rounds.leasing import own_lease, staleness_of
from fedfit_coordinator.rounds.progress import count_round, current_round, standing_digest
from fedfit_coordinator.store import devices, federations, groups, leases, rounds, updates
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import Device
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.leases import Lease, LeaseState
from fedfit_coordinator.store.rounds import Round, RoundState
from fedfit_coordinator.store.updates import CheckedUpdate
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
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
    spec: FederationSpec
    leased_in: Round

    @property
    def size_limit(self) -> int:
        return server_half(self.spec).size_limit(self.spec.ladder[self.lease.rung])


class Uploads:
    def __init__(
        self, database: Database, clock: Callable[[], float], silence_seconds: float
    ) -> None:
        self._database, self._clock, self._silence_seconds = database, clock, silence_seconds

    def expect(self, device: Device, task_id: int) -> Expected:
        with self._database.read() as connection:
            lease = own_lease(connection, device, task_id)
            spec = federations.get(connection, device.federation_id).spec
            return Expected(lease, spec, rounds.get(connection, lease.round_id))

    def largest_bytes(self, device: Device) -> int:
        with self._database.read() as connection:
            spec = federations.get(connection, device.federation_id).spec
        return server_half(spec).size_limit(spec.ladder[0])

    def accept(self, device: Device, task_id: int, body: bytes) -> str:
        return self.accept_as(device, self.expect(device, task_id), body, lambda: None)

    def accept_as(
        self, device: Device, expected: Expected, body: bytes, on_complete: Callable[[], object]
    ) -> str:
        """Returns its digest once it is durable. Sending the same bytes again changes nothing.

        A lease that has run out is still honoured while its update can count.
        """
        lease, spec, leased_in = expected
        try:
            checked = check_update(spec, lease.rung, leased_in.base_version, body)
        except RefusedError:
            # The classes may have changed since it was stored, and its receipt was lost.
            with self._database.read() as connection:
                if (digest := wire.digest_of(body)) == updates.digest_for_lease(
                    connection, lease.id
                ):
                    return digest
            raise
        except InputError as error:
            self.note_refusal(lease.id, str(error))
            raise RefusedError(Refusal.INVALID, f"the update was refused: {error}") from error
        try:
            self._store(device, lease, checked, on_complete)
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
        lease: Lease,
        checked: CheckedUpdate,
        on_complete: Callable[[], object],
    ) -> None:
        now, complete = self._clock(), False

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
            _require_repeated(connection, federation, device, checked.report.repeats)
            if federation.policy.asynchronous:
                round_ = _round_to_count_in(connection, federation, now)
                # It can hold the leases of several rounds.
                if updates.has_one_from(connection, round_.id, device.id):
                    raise RefusedError(Refusal.ROUND_CLOSED, "a device counts once in a round")
            update_id = updates.add(connection, lease, round_.id, checked, staleness)
            privacy, report = federation.spec.privacy, checked.report
            if privacy.secure_aggregation and report.keys and not report.repeats:
                groups.add_member(connection, update_id, report.keys)
            if privacy.epsilon:
                devices.record_contact(connection, device, now, epsilon_spent=privacy.epsilon)
            leases.end(connection, lease.id, LeaseState.DONE)
            if complete := count_round(connection, federation, round_, now).complete:
                rounds.move(connection, round_.id, RoundState.OPEN, RoundState.SEALED)


def _require_repeated(
    connection: Connection, federation: Federation, device: Device, repeats: str | None
) -> None:
    if repeats is not None:
        digest = standing_digest(connection, federation, device.id)
        if not digest or (digest != repeats and not federation.spec.privacy.secure_aggregation):
            raise RefusedError(Refusal.CONFLICT, "the update that it repeats is not here")


def _round_to_count_in(connection: Connection, federation: Federation, now: float) -> Round:
    round_ = current_round(connection, federation)
    if round_ is None or round_.state != RoundState.OPEN:
        raise RoundSealedError(federation.version)
    if round_.deadline_at is None:
        rounds.start_clock(connection, round_.id, now, federation.policy.deadline_seconds)
    return round_
