"""Check each update on arrival, and store it exactly once."""

from collections.abc import Callable

from sqlalchemy import Connection

from fedfit_coordinator.aggregation.checks import check_update, require_roster
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.rounds.deadlines import hear_from
from fedfit_coordinator.rounds.leasing import own_lease, staleness_of
from fedfit_coordinator.rounds.progress import count_round, current_round
from fedfit_coordinator.store import devices, federations, leases, rounds, updates
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import Device
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.leases import Lease, LeaseState
from fedfit_coordinator.store.rounds import Round, RoundState
from fedfit_coordinator.store.updates import CheckedUpdate
from fedfit_core.messages.protocol import GRACE_SECONDS
from fedfit_core.support.errors import InputError, Refusal, RefusedError


class RoundSealedError(RefusedError):
    """An asynchronous update came between two rounds. It will count once `version` is replaced."""

    def __init__(self, version: int) -> None:
        super().__init__(
            Refusal.UNAVAILABLE, "the round is being aggregated; send the update again"
        )
        self.version = version


class Uploads:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    def size_limit(self, device: Device, task_id: int) -> int:
        with self._database.read() as connection:
            lease = own_lease(connection, device, task_id)
            spec = federations.get(connection, device.federation_id).spec
        return server_half(spec).size_limit(spec.ladder[lease.rung])

    def accept(self, device: Device, task_id: int, body: bytes) -> bool:
        """Returns once the update is durable, with whether it has completed its round.

        Sending the same bytes again changes nothing. A lease that has run out is still honoured
        while its update can count.
        """
        with self._database.read() as connection:
            lease = own_lease(connection, device, task_id)
            spec = federations.get(connection, device.federation_id).spec
            base_version = rounds.get(connection, lease.round_id).base_version
        try:
            checked = check_update(spec, lease.rung, base_version, body)
        except InputError as error:
            self.note_refusal(task_id, str(error))
            raise RefusedError(Refusal.INVALID, f"the update was refused: {error}") from error
        try:
            return self._store(device, lease, checked)
        except RefusedError as error:
            if error.code == Refusal.ROUND_CLOSED and lease.state != LeaseState.REFUSED:
                self.note_refusal(task_id, f"it came too late: {error}")
            raise

    def note_refusal(self, task_id: int, reason: str) -> None:
        """For a task whose owner has been checked. Its round then stops waiting for it."""
        with self._database.write(durable=False) as connection:
            leases.end(connection, task_id, LeaseState.REFUSED, ascii(reason)[1:-1])

    def _store(self, device: Device, lease: Lease, checked: CheckedUpdate) -> bool:
        now = self._clock()
        with self._database.write() as connection:
            federation = federations.get(connection, device.federation_id, lock=True)
            hear_from(connection, federation, device.id, now)
            devices.record_contact(connection, device, now, expected_until=now + GRACE_SECONDS)
            if (stored := updates.digest_for_lease(connection, lease.id)) == checked.digest:
                return False
            if stored is not None:
                raise RefusedError(Refusal.CONFLICT, f"task {lease.id} has another update already")
            require_roster(federation.spec, checked.report)
            staleness = staleness_of(federation, rounds.get(connection, lease.round_id))
            if (repeated := checked.report.repeats) is not None and repeated != (
                updates.standing_digest(connection, federation.id, device.id)
            ):
                raise RefusedError(Refusal.CONFLICT, "the update that it repeats is not here")
            round_ = _round_to_count_in(connection, federation, now)
            # In asynchronous rounds it can hold the leases of several.
            if updates.has_one_from(connection, round_.id, device.id):
                raise RefusedError(Refusal.ROUND_CLOSED, "a device counts once in a round")
            updates.add(connection, lease, round_.id, checked, staleness, now)
            leases.end(connection, lease.id, LeaseState.DONE)
            if complete := count_round(connection, federation, round_, now).complete:
                rounds.move(connection, round_.id, RoundState.OPEN, RoundState.SEALED)
            return complete


def _round_to_count_in(connection: Connection, federation: Federation, now: float) -> Round:
    round_ = current_round(connection, federation)
    if round_ is None or round_.state != RoundState.OPEN:
        raise RoundSealedError(federation.version)
    if round_.deadline_at is None:
        rounds.start_clock(connection, round_.id, now, federation.policy.deadline_seconds)
    return round_
