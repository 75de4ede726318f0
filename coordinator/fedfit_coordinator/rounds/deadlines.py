"""Move deadlines, so that no device pays for an outage, a pause or a jump of the clock."""

import time
from collections.abc import Callable

from sqlalchemy import Connection

from fedfit_coordinator.channels import channel_of
from fedfit_coordinator.store import devices, federations, leases, rounds
from fedfit_coordinator.store.records import Federation, LeaseState
from fedfit_core.messages.protocol import GRACE_SECONDS

RETURN_SECONDS = 45
"""Above the longest wait between a device's tries."""
JUMP_SECONDS = 5
"""More than replicas' clocks should differ by."""


class SteadyClock:
    """The time of day, but it takes a jump only when told to, once deadlines are ready for it."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        return time.monotonic() + self._offset

    def lag(self) -> float:
        return time.time() - self()

    def move(self, seconds: float) -> None:
        self._offset += seconds


def allow_for_outage(connection: Connection, federation: Federation, now: float) -> None:
    """Devices that could not get through are backing off, and nothing must beat them to it."""
    seconds = min(RETURN_SECONDS, federation.policy.deadline_seconds)
    earliest = federation.round_time(now) + seconds
    _move(connection, federation, now, lambda deadline: max(deadline, earliest))
    devices.expect_again(connection, federation.id, now, now + seconds)


def restart(connection: Connection, federation: Federation, now: float) -> None:
    """After the clock has jumped. It does not add the jump, so every replica may do this."""
    seconds = federation.policy.deadline_seconds
    if (federation.paused_at or 0) > now:
        federation = federations.change(connection, federation.id, paused_at=now)
    if (round_ := rounds.current(connection, federation)) and round_.deadline_at is not None:
        rounds.start_clock(connection, round_.id, now, seconds)
    _move(connection, federation, now, lambda _: federation.round_time(now) + seconds)
    devices.expect_again(connection, federation.id, now, now + GRACE_SECONDS)


def resume(connection: Connection, federation: Federation, now: float) -> None:
    paused_for = now - federation.round_time(now)
    _move(connection, federation, now, lambda deadline: deadline + paused_for)


def hear_from(
    connection: Connection, federation: Federation, device_id: int, now: float, until: float
) -> None:
    """A device that was given up and is still at work shows that the network was down."""
    if lease := leases.find_working(connection, device_id):
        if rounds.get(connection, lease.round_id).number < _earliest_round(federation):
            leases.end(connection, lease.id, LeaseState.RELEASED)
        # One that merely ran past its deadline was heard to the end.
        elif lease.expires_at <= min(now, lease.due_at - 1e-3):
            allow_for_outage(connection, federation, now)
        else:
            leases.move(connection, lease, lease.due_at, until)


def _earliest_round(federation: Federation) -> int:
    """Whose updates can still count."""
    return federation.rounds_completed + 1 - federation.policy.allowed_staleness


def _move(
    connection: Connection, federation: Federation, now: float, moved: Callable[[float], float]
) -> None:
    if (round_ := rounds.current(connection, federation)) is None:
        return
    if round_.deadline_at is not None:
        rounds.change(connection, round_.id, deadline_at=moved(round_.deadline_at))
    channel_of(federation.spec).move_deadlines(connection, round_, moved)
    for lease in leases.working_in(connection, federation.id, _earliest_round(federation)):
        leases.move(connection, lease, moved(lease.due_at), now + RETURN_SECONDS)
