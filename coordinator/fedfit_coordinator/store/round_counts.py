"""Count who has done, does and will do a round's work. Nearly every request asks for it."""

from typing import Any

from sqlalchemy import Connection, bindparam, func, select

from fedfit_coordinator.store.leases import at_work
from fedfit_coordinator.store.records import Round
from fedfit_coordinator.store.tables import devices, leases, rounds, updates

_UPDATES = select(func.count()).where(updates.c.round_id == bindparam("round"))
_WORKING = (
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
_ALL = select(*(one.scalar_subquery() for one in (_UPDATES, _WORKING, _EXPECTED)))
_EXPECTED_EARLIER = _EXPECTED.where(devices.c.waiting_since < bindparam("since"))
_RUNGS = _WORKING.with_only_columns(leases.c.rung).distinct()


def _terms(round_: Round, earlier: int = 0, **times: float) -> dict[str, Any]:
    span = {"first": round_.number - earlier, "last": round_.number}
    return {"federation": round_.federation_id, "round": round_.id, **span, **times}


def read(
    connection: Connection, round_: Round, now: float, earlier: int, round_time: float
) -> tuple[int, int, int]:
    """Updates, leases with time left, and expected devices. Leases of `earlier` rounds count."""
    terms = _terms(round_, earlier, now=now, round_time=round_time)
    done, working, expected = connection.execute(_ALL, terms).one()
    return done, working, expected


def working_rungs(
    connection: Connection, round_: Round, earlier: int, round_time: float
) -> set[int]:
    return set(connection.scalars(_RUNGS, _terms(round_, earlier, round_time=round_time)))


def expected_before(connection: Connection, round_: Round, now: float, since: float) -> int:
    """Expected devices that have been in the queue for longer."""
    return connection.execute(_EXPECTED_EARLIER, _terms(round_, now=now, since=since)).scalar_one()
