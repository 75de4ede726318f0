"""Take in a large body piece by piece, so that a broken link or a proxy's limit loses little."""

from contextlib import suppress
from typing import IO, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select
from sqlalchemy.exc import IntegrityError

from fedfit_coordinator.store.operations import Operations
from fedfit_coordinator.store.tables import upload_pieces as pieces
from fedfit_core.formats import wire
from fedfit_core.support.errors import Refusal, RefusedError

KEPT_SECONDS = 86_400
# Several people may share an admin token.
_BODIES_OF_AN_ADMIN = 4


class Body(NamedTuple):
    sender: str
    digest: str
    device_id: int | None = None


class Pieces(Operations):
    def add(self, body: Body, first_byte: int, data: bytes) -> int:
        """Returns the bytes that are here. A piece that does not follow them is not stored."""
        if first_byte + len(data) > wire.length_in(body.digest):
            raise RefusedError(Refusal.INVALID, "the piece ends after the body that it is part of")
        now, most = self._clock(), 1 if body.device_id else _BODIES_OF_AN_ADMIN
        # Another replica may be storing the same piece.
        with suppress(IntegrityError), self._database.write(durable=False) as connection:
            if data and first_byte == _received(connection, body):
                row = {"first_byte": first_byte, "size_bytes": len(data), "data": data}
                connection.execute(insert(pieces).values(**body._asdict(), **row, received_at=now))
                if not first_byte:
                    _keep_latest(connection, body.sender, most)
        with self._database.read() as connection:
            return _received(connection, body)

    def copy(self, body: Body, file: IO[bytes], size: int) -> None:
        """Its first `size` bytes, or as many as are here."""
        ids = select(pieces.c.id).where(_of(body)).order_by(pieces.c.first_byte)
        with self._database.read() as connection:
            for id_ in connection.scalars(ids).all():
                piece = select(pieces.c.data).where(pieces.c.id == id_)
                file.write(connection.execute(piece).scalar_one()[: size - file.tell()])

    def remove(self, body: Body) -> None:
        with self._database.write(durable=False) as connection:
            connection.execute(delete(pieces).where(_of(body)))

    def remove_abandoned(self) -> None:
        digests = select(pieces.c.digest).group_by(pieces.c.digest)
        idle = digests.having(func.max(pieces.c.received_at) < self._clock() - KEPT_SECONDS)
        with self._database.write(durable=False) as connection:
            connection.execute(delete(pieces).where(pieces.c.digest.in_(idle)))


def _of(body: Body) -> ColumnElement[bool]:
    return (pieces.c.sender == body.sender) & (pieces.c.digest == body.digest)


def _received(connection: Connection, body: Body) -> int:
    return int(connection.scalar(select(func.sum(pieces.c.size_bytes)).where(_of(body))) or 0)


def _keep_latest(connection: Connection, sender: str, bodies: int) -> None:
    own = pieces.c.sender == sender
    digests = select(pieces.c.digest).where(own).group_by(pieces.c.digest)
    latest = connection.scalars(digests.order_by(func.max(pieces.c.id).desc()).limit(bodies)).all()
    connection.execute(delete(pieces).where(own, pieces.c.digest.not_in(latest)))
