"""Rounds. Whoever opens one or calls it off holds the federation's lock."""

from typing import Any

from sqlalchemy import Connection, bindparam, insert, select, update

from fedfit_coordinator.store import groups, leases, updates
from fedfit_coordinator.store.records import Federation, Round, RoundState
from fedfit_coordinator.store.tables import rounds

_BY_ID = select(rounds).where(rounds.c.id == bindparam("round"))
_BY_NUMBER = select(rounds).where(
    rounds.c.federation_id == bindparam("federation"),
    rounds.c.number == bindparam("number"),
    rounds.c.state != RoundState.VOID,
)
_UNDER_WAY = (
    select(rounds)
    .where(rounds.c.state.in_([RoundState.OPEN, RoundState.SEALED]))
    .where(rounds.c.deadline_at.is_not(None))
    .order_by(rounds.c.federation_id)
)
_ADD = insert(rounds).values(state=RoundState.OPEN)
_CHANGE = update(rounds).where(rounds.c.id == bindparam("round"))
_MOVE = _CHANGE.where(rounds.c.state == bindparam("before"))


def get(connection: Connection, round_id: int) -> Round:
    return Round(*connection.execute(_BY_ID, {"round": round_id}).one())


def find(connection: Connection, federation_id: int, number: int) -> Round | None:
    row = connection.execute(_BY_NUMBER, {"federation": federation_id, "number": number}).first()
    return Round(*row) if row else None


def list_under_way(connection: Connection) -> list[Round]:
    """The rounds of all federations that have given out work and are not closed."""
    return [Round(*row) for row in connection.execute(_UNDER_WAY)]


def last_losses(connection: Connection, federation_id: int, after: int, most: int) -> list[float]:
    """Of the rounds after that one, the latest first."""
    query = select(rounds.c.loss).where(rounds.c.federation_id == federation_id)
    query = query.where(rounds.c.number > after, rounds.c.loss.is_not(None))
    return list(connection.scalars(query.order_by(rounds.c.number.desc()).limit(most)))


def change(connection: Connection, round_id: int, **values: Any) -> None:
    connection.execute(_CHANGE, {"round": round_id, **values})


def start_clock(connection: Connection, round_id: int, now: float, seconds: float) -> float:
    """Returns the deadline."""
    change(connection, round_id, started_at=now, deadline_at=now + seconds)
    return now + seconds


def move(
    connection: Connection, round_id: int, before: str, after: RoundState, **values: Any
) -> bool:
    """Compare and swap: of all who try at once, this is true for exactly one."""
    changes = {"round": round_id, "before": before, "state": after, **values}
    return connection.execute(_MOVE, changes).rowcount == 1


def current(connection: Connection, federation: Federation) -> Round | None:
    """None once the federation has finished."""
    return find(connection, federation.id, federation.rounds_completed + 1)


def open_next(connection: Connection, federation: Federation, now: float) -> None:
    if not federation.finished:
        identity = {"federation_id": federation.id, "number": federation.rounds_completed + 1}
        connection.execute(_ADD, {**identity, "base_version": federation.version, "opened_at": now})


def call_off(connection: Connection, federation: Federation, reason: str) -> None:
    """Nothing under way will count. A replica that is aggregating the round loses its swap."""
    if round_ := current(connection, federation):
        move(connection, round_.id, round_.state, RoundState.VOID)
        leases.refuse(connection, updates.remove(connection, round_.id), reason)
        groups.remove_in(connection, round_.id)
    leases.refuse_working(connection, federation.id, reason)


def begin_again(connection: Connection, federation: Federation, reason: str, now: float) -> None:
    call_off(connection, federation, reason)
    open_next(connection, federation, now)
