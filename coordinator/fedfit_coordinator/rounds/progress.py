"""Where a federation stands, and how it moves on. Whoever moves it holds its lock."""

from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from fedfit_coordinator.channels import channel_of
from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.learners.base import KEPT_ROUNDS
from fedfit_coordinator.rounds.rules import RoundCounts, has_improved
from fedfit_coordinator.store import devices, federations, leases, rounds, updates, versions
from fedfit_coordinator.store.records import Federation, Round, RoundState, SharedState
from fedfit_core.messages.protocol import Progress

RESTING = "the model has stopped improving, so the federation rests until photos or devices change"
_PRUNING_INTERVAL = 10


def count_round(
    connection: Connection, federation: Federation, round_: Round, now: float
) -> RoundCounts:
    policy, round_time = federation.policy, federation.round_time(now)
    span = (policy.allowed_staleness, round_time)
    wants_several = policy.quorum > 1 or policy.updates_per_round
    counts = RoundCounts(
        *leases.count(connection, round_, now, *span),
        policy=policy,
        resting=learner_of(federation.spec).count_resting(connection, round_, now)
        if wants_several
        else 0,
        seconds_left=None if round_.deadline_at is None else round_.deadline_at - round_time,
    )
    if not (counts.complete and policy.over_selection) or policy.asynchronous:
        return counts
    # Spare places favour fast devices, and those tend to be of one size.
    before = rounds.find(connection, federation.id, round_.number - 1)
    heard = {rung for one in (round_, before) if one for rung in updates.rungs(connection, one.id)}
    working = leases.working_rungs(connection, round_, *span)
    return replace(counts, starves_a_size=bool(working - heard))


def read_progress(connection: Connection, federation: Federation, now: float) -> Progress:
    round_ = rounds.current(connection, federation)
    counts = count_round(connection, federation, round_, now) if round_ else None
    step = channel_of(federation.spec).step(connection, round_) if round_ else 0
    return progress_of(federation, round_, counts, step)


def progress_of(
    federation: Federation, round_: Round | None, counts: RoundCounts | None, group_step: int = 0
) -> Progress:
    if round_ is None or counts is None:
        waiting_for, closing_soon = "the federation has finished", False
    elif round_.state == RoundState.OPEN:
        waiting_for = f"round {round_.number} {counts.describe()}"
        closing_soon = counts.closing_soon
        if federation.paused and not counts.complete:
            waiting_for, closing_soon = "an admin has paused the federation", False
            if counts.working:
                waiting_for += f"; round {round_.number} is finishing, {counts.working} in training"
        elif federation.resting:
            waiting_for, closing_soon = RESTING, False
    else:
        waiting_for, closing_soon = f"round {round_.number} is being aggregated", True
    return Progress(
        version=federation.version,
        rounds_completed=federation.rounds_completed,
        finished=federation.finished,
        deadline_seconds=federation.policy.deadline_seconds,
        waiting_for=waiting_for,
        closing_soon=closing_soon,
        rollback_version=federation.rollback_version,
        rollback_id=federation.rollback_id,
        caution=federation.caution,
        resting=federation.resting,
        last_round=federation.policy.rounds,
        roster_id=federation.spec.roster_id,
        group_step=group_step,
    )


def add_version(
    connection: Connection,
    federation: Federation,
    state: versions.EncodedState,
    now: float,
    *,
    round: int,
    caution: str | None = None,
    **facts: Any,
) -> Federation:
    number = federation.version + 1
    identity = {"federation_id": federation.id, "number": number, "round": round}
    versions.add(connection, state, created_at=now, **identity, **facts)
    federation = federations.change(
        connection, federation.id, version=number, rounds_completed=round, caution=caution
    )
    if under_way := rounds.current(connection, federation):
        rounds.change(connection, under_way.id, base_version=number)
    else:
        rounds.open_next(connection, federation, now)
    drop_old_payloads(connection, federation)
    if (policy := federation.policy).keep_rounds and round % _PRUNING_INTERVAL == 0:
        # A late update has to find its lease.
        kept = max(policy.keep_rounds, policy.max_staleness + 1)
        leases.remove_before(connection, federation.id, round + 1 - kept)
    return federation


def publish_at_once(
    connection: Connection, federation: Federation, state: SharedState, now: float, **facts: Any
) -> Federation:
    """A version that no round has made. Unless it is called off, the round under way carries on."""
    encoded = versions.EncodedState.of(federation.spec.layout, state)
    return add_version(
        connection, federation, encoded, now, round=federation.rounds_completed, **facts
    )


def rest_if_learnt(connection: Connection, federation: Federation) -> None:
    policy = federation.policy
    if policy.rounds is None and (patience := policy.patience):
        losses = rounds.last_losses(connection, federation.id, federation.awake_from, 2 * patience)
        if len(losses) == 2 * patience and not has_improved(losses[patience:], losses[:patience]):
            federations.change(connection, federation.id, resting=True)


def wake(connection: Connection, federation: Federation, now: float) -> Federation:
    """Something has changed. The devices that rest must not miss the first round after it."""
    if federation.resting or federation.finished:
        devices.expect_resting(connection, federation.id, now)
    if not federation.resting and federation.awake_from == federation.rounds_completed:
        return federation
    awake = {"resting": False, "awake_from": federation.rounds_completed}
    return federations.change(connection, federation.id, **awake)


def withdraw_update(
    connection: Connection, federation: Federation, device_id: int, now: float
) -> None:
    """From the round under way, which without it may lack its quorum again."""
    round_ = rounds.current(connection, federation)
    if round_ and channel_of(federation.spec).is_opening(connection, round_):
        return
    if round_ and (withdrawn := updates.remove(connection, round_.id, device_id)):
        channel_of(federation.spec).remove_device(connection, federation, now)
        leases.refuse(connection, withdrawn, "an admin revoked the device")
        rounds.move(connection, round_.id, RoundState.SEALED, RoundState.OPEN)


def drop_old_payloads(connection: Connection, federation: Federation) -> None:
    # First, as it says how thoroughly things are deleted.
    learner_of(federation.spec).drop_old_payloads(connection, federation)
    versions.drop_states(connection, federation, before=federation.version - KEPT_ROUNDS)
