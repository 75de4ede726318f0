"""Hand out a round's work as leases."""

import random
import zlib
from collections.abc import Callable
from dataclasses import replace

from sqlalchemy import Connection

from fedfit_coordinator.rounds.deadlines import hear_from
from fedfit_coordinator.rounds.progress import (
    count_round,
    current_round,
    progress_of,
    read_progress,
    standing_digest,
    wake,
    withdraw_standing_update,
)
from fedfit_coordinator.rounds.rules import RoundCounts, pause_hint, retry_hint
from fedfit_coordinator.store import (
    devices,
    federations,
    groups,
    leases,
    round_counts,
    rounds,
    updates,
)
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import LONGEST_HINT_SECONDS, Device
from fedfit_coordinator.store.federations import Federation, check_rung
from fedfit_coordinator.store.leases import Lease, LeaseState
from fedfit_coordinator.store.rounds import Round, RoundState
from fedfit_core.messages.protocol import (
    GRACE_SECONDS,
    CheckIn,
    Progress,
    Task,
    TaskReply,
    TaskRequest,
)
from fedfit_core.methods import method_named
from fedfit_core.support.errors import Refusal, RefusedError

_MOST_ROUNDS_AHEAD = 50


class Leasing:
    def __init__(
        self, database: Database, clock: Callable[[], float], silence_seconds: float
    ) -> None:
        self._database, self._clock, self._silence_seconds = database, clock, silence_seconds

    def progress(self, federation_id: int) -> Progress:
        with self._database.read() as connection:
            federation = federations.get(connection, federation_id)
            return read_progress(connection, federation, self._clock())

    def openings(self, name: str) -> RoundCounts | None:
        """The open round as it stands, for a caller that calls up devices itself."""
        with self._database.read() as connection:
            round_ = current_round(connection, federation := federations.named(connection, name))
            return count_round(connection, federation, round_, self._clock()) if round_ else None

    def check_in(self, device: Device, request: CheckIn) -> Progress:
        now = self._clock()
        with self._database.write(durable=request.withdraws_update) as connection:
            federation = federations.get(connection, device.federation_id, lock=True)
            if request.withdraws_update:
                federation = withdraw_standing_update(connection, federation, device.id, now)
            if request.will_train:
                hear_from(connection, federation, device.id, now, now + self._silence_seconds)
            devices.record_contact(
                connection,
                device,
                now,
                profile=request.profile.model_dump(mode="json"),
                budget=request.budget.model_dump(exclude_none=True),
                reason=request.reason,
                expected_until=now + GRACE_SECONDS if request.will_train else None,
            )
            if not request.will_train:
                devices.record_contact(connection, device, now, waiting_since=None)
                leases.release(connection, device.id)
            progress = read_progress(connection, federation, now)
            if not method_named(federation.spec.method).keeps_updates:
                return progress
            digest = standing_digest(connection, federation, device.id)
            return progress.model_copy(update={"standing_update": digest})

    def request_task(self, device: Device, request: TaskRequest) -> TaskReply:
        """It does not wait for the disk: a lease that a power cut undoes costs only one round."""
        now, rung = self._clock(), request.rung
        with self._database.write(durable=False) as connection:
            federation = federations.get(connection, device.federation_id, lock=True)
            check_rung(federation, rung)
            devices.record_contact(
                connection, device, now, rung=rung, reason=None, expected_until=now + GRACE_SECONDS
            )
            if not (request.may_rest or federation.finished):
                federation = wake(connection, federation, now)
            is_held = federation.paused or federation.resting
            round_ = None if is_held else current_round(connection, federation)
            heard_until = now + self._silence_seconds
            if round_ and (
                reply := _grant(connection, federation, round_, device, request, now, heard_until)
            ):
                return reply
            if hint := _hint_for(connection, federation, device, now):
                devices.record_contact(connection, device, now, expected_until=None)
            progress = read_progress(connection, federation, now)
            return TaskReply(task=None, progress=progress, retry_after=hint)


def task_seed(federation: Federation, round_: Round, device: Device) -> int:
    """By name, not by id, so that a run repeats whatever the order of enrolment."""
    name = f"{device.name}\n{device.namesake}" if device.namesake else device.name
    return zlib.crc32(f"{federation.spec.seed}/{round_.number}/{name}".encode())


def own_lease(connection: Connection, device: Device, task_id: int) -> Lease:
    if lease := leases.find(connection, device.id, task_id):
        return lease
    raise RefusedError(Refusal.NOT_FOUND, f"this device has no task {task_id}")


def staleness_of(federation: Federation, leased_in: Round) -> int:
    """By how many rounds a lease is late. Raises if its update can no longer count."""
    if leased_in.state == RoundState.VOID or leased_in.base_version < federation.rollback_version:
        raise RefusedError(Refusal.ROUND_CLOSED, "that work has been called off")
    policy, missed = federation.policy, federation.rounds_completed + 1 - leased_in.number
    if policy.asynchronous:
        is_too_late = missed > policy.max_staleness or federation.finished
    else:
        is_too_late = leased_in.state != RoundState.OPEN
    if is_too_late:
        raise RefusedError(Refusal.ROUND_CLOSED, f"round {leased_in.number} has closed")
    return missed


def _hint_for(
    connection: Connection, federation: Federation, device: Device, now: float
) -> float | None:
    if federation.finished or federation.resting:
        return None
    if federation.paused:
        fleet = sum(devices.count_by_rung(connection, federation.id).values())
        return pause_hint(fleet, random.random())
    places, since = federation.policy.places, devices.waiting_since(connection, device)
    last = rounds.find(connection, federation.id, federation.rounds_completed)
    if not (places and since and last and last.closed_at and last.started_at is not None):
        return None
    seen_after, most = now - 2 * LONGEST_HINT_SECONDS, _MOST_ROUNDS_AHEAD * places
    ahead = devices.place_in_queue(connection, federation.id, since, seen_after, most)
    return retry_hint(ahead / places, last.closed_at - last.started_at, random.random())


def _leave_group(connection: Connection, round_: Round, lease: Lease) -> None:
    """A device that asks for work has given up the update that it announced."""
    if (member := groups.member_for(connection, lease.id)) and member.group_id:
        groups.mark_left(connection, member)
    elif member:
        leases.refuse(connection, updates.remove(connection, round_.id, lease.device_id), "it left")
        if not groups.in_round(connection, round_.id):
            rounds.move(connection, round_.id, RoundState.SEALED, RoundState.OPEN)


def _grant(
    connection: Connection,
    federation: Federation,
    round_: Round,
    device: Device,
    request: TaskRequest,
    now: float,
    heard_until: float,
) -> TaskReply | None:
    """None if there is no place, and then the device joins the queue."""
    held, policy = leases.find_in_round(connection, device.id, round_.id), federation.policy
    if held and federation.spec.privacy.secure_aggregation:
        _leave_group(connection, round_, held)
    may_have_sent = held or policy.asynchronous
    if may_have_sent and updates.has_one_from(connection, round_.id, device.id):
        return None
    leases.release(connection, device.id, but_in_round=round_.id)
    counts = count_round(connection, federation, round_, now)
    resuming = held is not None and held.state == LeaseState.WORKING and held.expires_at > now
    waiting_since = devices.waiting_since(connection, device)
    since = waiting_since or now
    has_place = resuming or not policy.places or counts.free_places > 0
    # The queue matters only where the expected devices could take every place.
    if has_place and not resuming and counts.free_places <= counts.expected:
        has_place = counts.free_places > round_counts.expected_before(
            connection, round_, now, since
        )
    if round_.state != RoundState.OPEN or counts.complete or not has_place:
        if waiting_since is None:
            devices.record_contact(connection, device, now, waiting_since=since)
        return None
    if waiting_since is not None:
        devices.record_contact(connection, device, now, waiting_since=None)
    deadline_at = round_.deadline_at
    if deadline_at is None or counts.overdue or not (counts.updates or counts.working):
        # A round that missed its quorum, or that all have left, starts its clock again.
        deadline_at = rounds.start_clock(connection, round_.id, now, policy.deadline_seconds)
    due_at = now + policy.deadline_seconds if policy.asynchronous else deadline_at
    times = {"granted_at": now, "due_at": due_at, "expires_at": min(due_at, heard_until)}
    lease = leases.grant(
        connection, round_.id, device.id, renews=held is not None, rung=request.rung, **times
    )
    task = Task(
        id=lease.id,
        round=round_.number,
        last_round=policy.rounds,
        rung=lease.rung,
        seed=task_seed(federation, round_, device),
        seconds_left=due_at - now,
    )
    counts = replace(
        counts,
        working=counts.working + (not resuming),
        expected=counts.expected - (held is None),
        seconds_left=deadline_at - now,
    )
    return TaskReply(task=task, progress=progress_of(federation, round_, counts))
