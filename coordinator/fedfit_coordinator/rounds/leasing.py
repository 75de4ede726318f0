"""Hand out a round's work as leases."""

import random
import zlib
from dataclasses import replace

from sqlalchemy import Connection

from fedfit_coordinator.channels import channel_of
from fedfit_coordinator.learners import learner_of, learner_to_run
from fedfit_coordinator.operations import Clock, Operations
from fedfit_coordinator.rounds.deadlines import hear_from
from fedfit_coordinator.rounds.progress import (
    count_round,
    progress_of,
    read_progress,
    wake,
    withdraw_kept_update,
)
from fedfit_coordinator.rounds.rules import RoundCounts, pause_hint, retry_hint
from fedfit_coordinator.store import devices, federations, leases, round_counts, rounds, updates
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import LONGEST_HINT_SECONDS
from fedfit_coordinator.store.federations import check_rung
from fedfit_coordinator.store.live_round import current_round
from fedfit_coordinator.store.records import (
    Device,
    Federation,
    Lease,
    LeaseState,
    Round,
    RoundState,
)
from fedfit_core.messages.protocol import (
    GRACE_SECONDS,
    CheckIn,
    Progress,
    Task,
    TaskReply,
    TaskRequest,
)
from fedfit_core.support.errors import Refusal, RefusedError

_MOST_ROUNDS_AHEAD = 50


class Leasing(Operations):
    def __init__(self, database: Database, clock: Clock, silence_seconds: float) -> None:
        super().__init__(database, clock)
        self._silence_seconds = silence_seconds

    def progress(self, federation_id: int) -> Progress:
        with self._database.read() as connection:
            federation = federations.get(connection, federation_id)
            return read_progress(connection, federation, self._clock())

    def openings(self, name: str) -> RoundCounts | None:
        """The open round as it stands, for a caller that calls up devices itself."""
        with self._reading(name) as (connection, federation):
            round_ = current_round(connection, federation)
            return count_round(connection, federation, round_, self._clock()) if round_ else None

    def check_in(self, device: Device, request: CheckIn) -> Progress:
        now = self._clock()
        with self._database.write(durable=request.withdraws_update) as connection:
            federation = federations.get(connection, device.federation_id, lock=True)
            if request.withdraws_update:
                federation = withdraw_kept_update(connection, federation, device.id, now)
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
            digest = learner_of(federation.spec).kept_digest(connection, device)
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


def _takes_place(
    connection: Connection,
    round_: Round,
    counts: RoundCounts,
    device: Device,
    now: float,
    *,
    resuming: bool,
) -> bool:
    """If there is none for it, the device joins the queue."""
    waiting_since = devices.waiting_since(connection, device)
    since = waiting_since or now
    has_place = resuming or counts.free_places > 0
    # The queue matters only where the expected devices could take every place.
    if has_place and not resuming and counts.free_places <= counts.expected:
        ahead = round_counts.expected_before(connection, round_, now, since)
        has_place = counts.free_places > ahead
    has_place &= round_.state == RoundState.OPEN and not counts.complete
    if (place_in_queue := None if has_place else since) != waiting_since:
        devices.record_contact(connection, device, now, waiting_since=place_in_queue)
    return has_place


def _grant(
    connection: Connection,
    federation: Federation,
    round_: Round,
    device: Device,
    request: TaskRequest,
    now: float,
    heard_until: float,
) -> TaskReply | None:
    held, policy = leases.find_in_round(connection, device.id, round_.id), federation.policy
    if held:
        channel_of(federation.spec).leave(connection, round_, held)
    may_have_sent = held or policy.asynchronous
    if may_have_sent and updates.has_one_from(connection, round_.id, device.id):
        return None
    leases.release(connection, device.id, but_in_round=round_.id)
    counts = count_round(connection, federation, round_, now)
    resuming = held is not None and held.state == LeaseState.WORKING and held.expires_at > now
    if not _takes_place(connection, round_, counts, device, now, resuming=resuming):
        return None
    deadline_at = round_.deadline_at
    if deadline_at is None or counts.overdue or not (counts.updates or counts.working):
        # A round that missed its quorum, or that all have left, starts its clock again.
        deadline_at = rounds.start_clock(connection, round_.id, now, policy.deadline_seconds)
    due_at = now + policy.deadline_seconds if policy.asynchronous else deadline_at
    learner = learner_to_run(federation, round_, request.learners)
    terms = {"rung": request.rung, "learner": learner, "granted_at": now, "due_at": due_at}
    terms["expires_at"] = min(due_at, heard_until)
    lease = leases.grant(connection, round_.id, device.id, renews=held is not None, **terms)
    task = Task(
        id=lease.id,
        round=round_.number,
        last_round=policy.rounds,
        rung=lease.rung,
        seed=task_seed(federation, round_, device),
        seconds_left=due_at - now,
        learner=learner,
    )
    counts = replace(
        counts,
        working=counts.working + (not resuming),
        expected=counts.expected - (held is None),
        seconds_left=deadline_at - now,
    )
    return TaskReply(task=task, progress=progress_of(federation, round_, counts))
