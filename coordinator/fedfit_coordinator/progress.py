"""Read where a federation stands, as devices are told it."""

from dataclasses import replace

from sqlalchemy import Connection

from fedfit_coordinator.round_rules import Tally
from fedfit_coordinator.store import devices, leases, rounds, updates
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.rounds import Round, RoundState
from fedfit_core.protocol import Progress


def current_round(connection: Connection, federation: Federation) -> Round | None:
    """None once the federation has finished."""
    return rounds.find(connection, federation.id, federation.rounds_completed + 1)


def tally(connection: Connection, federation: Federation, round_: Round, now: float) -> Tally:
    policy = federation.policy
    earlier = policy.max_staleness if policy.asynchronous else 0
    working = leases.working_by_rung(connection, round_, earlier, now)
    counts = Tally(
        updates=updates.count_in(connection, round_.id),
        working=sum(working.values()),
        expected=devices.count_expected(connection, federation.id, round_.id, now),
        policy=policy,
        seconds_left=None if round_.deadline_at is None else round_.deadline_at - now,
    )
    if not (counts.complete and policy.over_selection) or policy.asynchronous:
        return counts
    # Spare places favour fast devices, and those tend to be of one size.
    before = rounds.find(connection, federation.id, round_.number - 1)
    heard = {rung for one in (round_, before) if one for rung in updates.rungs(connection, one.id)}
    return replace(counts, starves_a_size=bool(working.keys() - heard))


def read_progress(connection: Connection, federation: Federation, now: float) -> Progress:
    round_ = current_round(connection, federation)
    counts = tally(connection, federation, round_, now) if round_ else None
    return progress_of(federation, round_, counts)


def progress_of(federation: Federation, round_: Round | None, counts: Tally | None) -> Progress:
    if round_ is None or counts is None:
        waiting_for, closing_soon = "the federation has finished", False
    elif round_.state == RoundState.OPEN:
        waiting_for = f"round {round_.number} {counts.describe()}"
        closing_soon = counts.closing_soon
        if federation.paused and not counts.complete:
            waiting_for, closing_soon = "an admin has paused the federation", False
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
    )
