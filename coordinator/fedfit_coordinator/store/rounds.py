"""Rounds, and the leases that devices hold in them."""

from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import ColumnElement, Connection, func, insert, select, update

from fedfit_coordinator.store.tables import leases, rounds


class RoundState(StrEnum):
    OPEN = "open"
    SEALED = "sealed"
    """It takes no more updates, and waits to be aggregated."""
    CLOSED = "closed"


class LeaseState(StrEnum):
    WORKING = "working"
    DONE = "done"
    RELEASED = "released"
    REFUSED = "refused"


@dataclass(frozen=True)
class Round:
    id: int
    federation_id: int
    number: int
    base_version: int
    state: str
    opened_at: float
    deadline_at: float | None
    closed_at: float | None
    clipped: int | None
    flaw: str | None


@dataclass(frozen=True)
class Lease:
    id: int
    round_id: int
    device_id: int
    rung: int
    state: str
    granted_at: float
    expires_at: float
    refusal: str | None


def open_round(
    connection: Connection, federation_id: int, number: int, base_version: int, now: float
) -> None:
    connection.execute(
        insert(rounds).values(
            federation_id=federation_id,
            number=number,
            base_version=base_version,
            state=RoundState.OPEN,
            opened_at=now,
        )
    )


def get(connection: Connection, round_id: int) -> Round:
    return Round(
        **connection.execute(select(rounds).where(rounds.c.id == round_id)).one()._asdict()
    )


def find(connection: Connection, federation_id: int, number: int) -> Round | None:
    query = select(rounds).where(rounds.c.federation_id == federation_id, rounds.c.number == number)
    row = connection.execute(query).first()
    return Round(**row._asdict()) if row else None


def list_under_way(connection: Connection) -> list[Round]:
    """The rounds of all federations that have given out work and are not closed."""
    query = select(rounds).where(
        rounds.c.state.in_([RoundState.OPEN, RoundState.SEALED]), rounds.c.deadline_at.is_not(None)
    )
    return [
        Round(**row._asdict()) for row in connection.execute(query.order_by(rounds.c.federation_id))
    ]


def set_deadline(connection: Connection, round_id: int, deadline_at: float) -> None:
    connection.execute(
        update(rounds).where(rounds.c.id == round_id).values(deadline_at=deadline_at)
    )


def seal(connection: Connection, round_id: int) -> None:
    still_open = (rounds.c.id == round_id) & (rounds.c.state == RoundState.OPEN)
    connection.execute(update(rounds).where(still_open).values(state=RoundState.SEALED))


def close(
    connection: Connection, round_id: int, now: float, clipped: int, flaw: str | None
) -> bool:
    """Compare and swap: of all who aggregate a round, this is true for exactly one."""
    sealed = (rounds.c.id == round_id) & (rounds.c.state == RoundState.SEALED)
    statement = (
        update(rounds)
        .where(sealed)
        .values(state=RoundState.CLOSED, closed_at=now, clipped=clipped, flaw=flaw)
    )
    return connection.execute(statement).rowcount == 1


def grant_lease(
    connection: Connection, round_id: int, device_id: int, rung: int, now: float, expires_at: float
) -> Lease:
    """A device has at most one lease a round: asking again renews it."""
    terms = {"rung": rung, "state": LeaseState.WORKING, "granted_at": now, "expires_at": expires_at}
    same = (leases.c.round_id == round_id) & (leases.c.device_id == device_id)
    row = connection.execute(update(leases).where(same).values(terms).returning(leases)).first()
    if row is None:
        new = insert(leases).values(round_id=round_id, device_id=device_id, **terms)
        row = connection.execute(new.returning(leases)).one()
    return Lease(**row._asdict())


def find_lease(connection: Connection, device_id: int, lease_id: int) -> Lease | None:
    return _lease_where(connection, device_id, leases.c.id == lease_id)


def find_lease_in_round(connection: Connection, device_id: int, round_id: int) -> Lease | None:
    return _lease_where(connection, device_id, leases.c.round_id == round_id)


def end_lease(
    connection: Connection, lease_id: int, state: LeaseState, refusal: str | None = None
) -> None:
    unfinished = (leases.c.id == lease_id) & (leases.c.state != LeaseState.DONE)
    connection.execute(update(leases).where(unfinished).values(state=state, refusal=refusal))


def release_leases(connection: Connection, device_id: int, *, but_in_round: int = 0) -> None:
    working = (leases.c.device_id == device_id) & (leases.c.state == LeaseState.WORKING)
    statement = update(leases).where(working, leases.c.round_id != but_in_round)
    connection.execute(statement.values(state=LeaseState.RELEASED))


def working_by_rung(
    connection: Connection, round_: Round, earlier: int, now: float
) -> dict[int, int]:
    """Leases with time left, in this round and in so many before it."""
    query = (
        select(leases.c.rung, func.count())
        .join(rounds)
        .where(leases.c.state == LeaseState.WORKING, leases.c.expires_at > now)
        .where(rounds.c.federation_id == round_.federation_id)
        .where(rounds.c.number.between(round_.number - earlier, round_.number))
    )
    return dict(connection.execute(query.group_by(leases.c.rung)).all())


def _lease_where(
    connection: Connection, device_id: int, condition: ColumnElement[bool]
) -> Lease | None:
    row = connection.execute(
        select(leases).where(leases.c.device_id == device_id, condition)
    ).first()
    return Lease(**row._asdict()) if row else None
