"""The pieces of bodies that are still on their way."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select

from fedfit_coordinator.store.tables import upload_pieces as pieces


class Body(NamedTuple):
    sender: str
    digest: str
    device_id: int | None = None


def _of(body: Body) -> ColumnElement[bool]:
    return (pieces.c.sender == body.sender) & (pieces.c.digest == body.digest)


def received(connection: Connection, body: Body) -> int:
    return int(connection.scalar(select(func.sum(pieces.c.size_bytes)).where(_of(body))) or 0)


def add(connection: Connection, body: Body, first_byte: int, data: bytes, now: float) -> None:
    row = {"first_byte": first_byte, "size_bytes": len(data), "received_at": now, "data": data}
    connection.execute(insert(pieces), body._asdict() | row)


def stream(connection: Connection, body: Body) -> Iterator[bytes]:
    ids = select(pieces.c.id).where(_of(body)).order_by(pieces.c.first_byte)
    for id_ in connection.scalars(ids).all():
        yield connection.execute(select(pieces.c.data).where(pieces.c.id == id_)).scalar_one()


def remove(connection: Connection, body: Body) -> None:
    connection.execute(delete(pieces).where(_of(body)))


def keep_latest(connection: Connection, sender: str, bodies: int) -> None:
    own = pieces.c.sender == sender
    digests = select(pieces.c.digest).where(own).group_by(pieces.c.digest)
    latest = connection.scalars(digests.order_by(func.max(pieces.c.id).desc()).limit(bodies)).all()
    connection.execute(delete(pieces).where(own, pieces.c.digest.not_in(latest)))


def remove_abandoned(connection: Connection, before: float) -> None:
    digests = select(pieces.c.digest).group_by(pieces.c.digest)
    idle = digests.having(func.max(pieces.c.received_at) < before)
    connection.execute(delete(pieces).where(pieces.c.digest.in_(idle)))
