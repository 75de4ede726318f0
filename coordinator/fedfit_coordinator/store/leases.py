"""The leases that devices hold in rounds, and how many there are."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, and_, bindparam, delete, func, insert, select, update
from sqlalchemy.sql import ColumnElement, Executable, FromClause

from fedfit_coordinator.store.records import Lease, LeaseState, Round
from fedfit_coordinator.store.tables import devices, leases, rounds, update_tensors, updates


def at_work(now: Any, table: FromClause = leases) -> ColumnElement[bool]:
    """Of a lease that has time left. `now` is a time, or a parameter for one."""
    return and_(table.c.state == LeaseState.WORKING, table.c.expires_at > now)


_OWN = leases.c.device_id == bindparam("device")
_IN_ROUND = leases.c.round_id == bindparam("round")
_WORKING = leases.c.state == LeaseState.WORKING
_BY_ID = select(leases).where(_OWN, leases.c.id == bindparam("lease"))
_BY_ROUND = select(leases).where(_OWN, _IN_ROUND)
_AT_WORK = select(leases).where(_OWN, _WORKING)
_LAST = select(leases).where(_OWN).order_by(leases.c.id.desc()).limit(1)
_RENEW = update(leases).where(_OWN, _IN_ROUND).returning(leases)
_ADD = insert(leases).returning(leases)
_END = update(leases).where(leases.c.id == bindparam("lease"), leases.c.state != LeaseState.DONE)
_REFUSE = update(leases).values(state=LeaseState.REFUSED)
_RELEASE = update(leases).where(_OWN, _WORKING, ~_IN_ROUND).values(state=LeaseState.RELEASED)

# Who has done, does and will do a round's work. Nearly every request asks for it.
_UPDATES = select(func.count()).where(updates.c.round_id == bindparam("round"))
_WITH_TIME_LEFT = (
    select(func.count())
    .select_from(leases.join(rounds))
    .where(at_work(bindparam("round_time")))
    .where(rounds.c.federation_id == bindparam("federation"))
    .where(rounds.c.number.between(bindparam("first"), bindparam("last")))
)
# About to ask for work, with no lease in this round.
_EXPECTED = select(func.count()).where(
    devices.c.federation_id == bindparam("federation"),
    devices.c.expected_until > bindparam("now"),
    devices.c.id.not_in(select(leases.c.device_id).where(leases.c.round_id == bindparam("round"))),
)
_COUNTS = select(*(one.scalar_subquery() for one in (_UPDATES, _WITH_TIME_LEFT, _EXPECTED)))
_EXPECTED_EARLIER = _EXPECTED.where(devices.c.waiting_since < bindparam("since"))
_RUNGS = _WITH_TIME_LEFT.with_only_columns(leases.c.rung).distinct()


def grant(
    connection: Connection, round_id: int, device_id: int, *, renews: bool, **terms: Any
) -> Lease:
    """A device has at most one lease a round: asking again renews it."""
    terms["state"] = LeaseState.WORKING
    if renews:
        result = connection.execute(_RENEW, {"round": round_id, "device": device_id, **terms})
    else:
        result = connection.execute(_ADD, {"round_id": round_id, "device_id": device_id, **terms})
    return Lease(**result.one()._asdict())


def find(connection: Connection, device_id: int, lease_id: int) -> Lease | None:
    return _first(connection, _BY_ID, device=device_id, lease=lease_id)


def find_in_round(connection: Connection, device_id: int, round_id: int) -> Lease | None:
    return _first(connection, _BY_ROUND, device=device_id, round=round_id)


def end(
    connection: Connection, lease_id: int, state: LeaseState, refusal: str | None = None
) -> None:
    """Unless it has an update already."""
    reason = {"refusal": refusal} if refusal else {}
    connection.execute(_END, {"lease": lease_id, "state": state, **reason})


def release(connection: Connection, device_id: int, *, but_in_round: int = 0) -> None:
    connection.execute(_RELEASE, {"device": device_id, "round": but_in_round})


def find_working(connection: Connection, device_id: int) -> Lease | None:
    return _first(connection, _AT_WORK, device=device_id)


def find_last(connection: Connection, device_id: int) -> Lease | None:
    return _first(connection, _LAST, device=device_id)


def working_in(connection: Connection, federation_id: int, from_round: int) -> list[Lease]:
    """Whether or not they have time left."""
    query = select(leases).join(rounds).where(_WORKING, rounds.c.federation_id == federation_id)
    rows = connection.execute(query.where(rounds.c.number >= from_round))
    return [Lease(*row) for row in rows]


def move(connection: Connection, lease: Lease, due_at: float, heard_until: float) -> None:
    """It ends at the earlier of the two."""
    times = {"expires_at": min(due_at, heard_until), "due_at": due_at}
    connection.execute(_END, {"lease": lease.id, **times})


def remove_before(connection: Connection, federation_id: int, round_number: int) -> None:
    """With their updates. Those that still have tensors stay, and so does each device's last."""
    old = select(rounds.c.id).where(rounds.c.federation_id == federation_id)
    other = leases.alias()
    latest = select(func.max(other.c.id)).join(updates, updates.c.lease_id == other.c.id)
    connection.execute(
        delete(leases).where(
            leases.c.round_id.in_(old.where(rounds.c.number < round_number)),
            leases.c.id.not_in(latest.where(other.c.round_id.in_(old)).group_by(other.c.device_id)),
            leases.c.id.not_in(select(updates.c.lease_id).join(update_tensors)),
        )
    )


def refuse_working(connection: Connection, federation_id: int, reason: str) -> None:
    own_rounds = select(rounds.c.id).where(rounds.c.federation_id == federation_id)
    statement = _REFUSE.where(_WORKING, leases.c.round_id.in_(own_rounds))
    connection.execute(statement, {"refusal": reason})


def refuse(connection: Connection, lease_ids: Collection[int], reason: str) -> None:
    if each := [{"lease": lease_id, "refusal": reason} for lease_id in lease_ids]:
        connection.execute(_REFUSE.where(leases.c.id == bindparam("lease")), each)


def _first(connection: Connection, statement: Executable, **values: Any) -> Lease | None:
    row = connection.execute(statement, values).first()
    return Lease(*row) if row else None


def _terms(round_: Round, earlier: int = 0, **times: float) -> dict[str, Any]:
    span = {"first": round_.number - earlier, "last": round_.number}
    return {"federation": round_.federation_id, "round": round_.id, **span, **times}


def count(
    connection: Connection, round_: Round, now: float, earlier: int, round_time: float
) -> tuple[int, int, int]:
    """Updates, leases with time left, and expected devices. Leases of `earlier` rounds count."""
    terms = _terms(round_, earlier, now=now, round_time=round_time)
    done, working, expected = connection.execute(_COUNTS, terms).one()
    return done, working, expected


def working_rungs(
    connection: Connection, round_: Round, earlier: int, round_time: float
) -> set[int]:
    return set(connection.scalars(_RUNGS, _terms(round_, earlier, round_time=round_time)))


def expected_before(connection: Connection, round_: Round, now: float, since: float) -> int:
    """Expected devices that have been in the queue for longer."""
    return connection.execute(_EXPECTED_EARLIER, _terms(round_, now=now, since=since)).scalar_one()
