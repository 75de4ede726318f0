"""The round under way. Whoever opens it or calls it off holds the federation's lock."""

from sqlalchemy import Connection

from fedfit_coordinator.store import groups, leases, rounds, updates
from fedfit_coordinator.store.records import Federation, Round, RoundState


def current_round(connection: Connection, federation: Federation) -> Round | None:
    """None once the federation has finished."""
    return rounds.find(connection, federation.id, federation.rounds_completed + 1)


def open_next_round(connection: Connection, federation: Federation, now: float) -> None:
    if not federation.finished:
        number = federation.rounds_completed + 1
        rounds.open_round(connection, federation.id, number, federation.version, now)


def call_off_round(connection: Connection, federation: Federation, reason: str) -> None:
    """Nothing under way will count. A replica that is aggregating the round loses its swap."""
    if round_ := current_round(connection, federation):
        rounds.move(connection, round_.id, round_.state, RoundState.VOID)
        leases.refuse(connection, updates.remove(connection, round_.id), reason)
        groups.remove_in(connection, round_.id)
    leases.refuse_working(connection, federation.id, reason)


def begin_round_again(
    connection: Connection, federation: Federation, reason: str, now: float
) -> None:
    call_off_round(connection, federation, reason)
    open_next_round(connection, federation, now)
