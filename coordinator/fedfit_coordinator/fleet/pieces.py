"""Take in a large body piece by piece, so that a broken link or a proxy's limit loses little."""

from contextlib import suppress
from typing import IO

from sqlalchemy.exc import IntegrityError

from fedfit_coordinator.operations import Operations
from fedfit_coordinator.store import pieces
from fedfit_coordinator.store.pieces import Body
from fedfit_core.formats import wire
from fedfit_core.support.errors import Refusal, RefusedError

KEPT_SECONDS = 86_400
# Several people may share an admin token.
_BODIES_OF_AN_ADMIN = 4


class Pieces(Operations):
    def add(self, body: Body, first_byte: int, data: bytes) -> int:
        """Returns the bytes that are here. A piece that does not follow them is not stored."""
        if first_byte + len(data) > wire.length_in(body.digest):
            raise RefusedError(Refusal.INVALID, "the piece ends after the body that it is part of")
        # Another replica may be storing the same piece.
        with suppress(IntegrityError), self._database.write(durable=False) as connection:
            if data and first_byte == pieces.received(connection, body):
                pieces.add(connection, body, first_byte, data, self._clock())
                if not first_byte:
                    most = 1 if body.device_id else _BODIES_OF_AN_ADMIN
                    pieces.keep_latest(connection, body.sender, most)
        with self._database.read() as connection:
            return pieces.received(connection, body)

    def copy(self, body: Body, file: IO[bytes], size: int) -> None:
        """Its first `size` bytes, or as many as are here."""
        with self._database.read() as connection:
            for data in pieces.stream(connection, body):
                file.write(data[: size - file.tell()])

    def remove(self, body: Body) -> None:
        with self._database.write(durable=False) as connection:
            pieces.remove(connection, body)

    def remove_abandoned(self) -> None:
        with self._database.write(durable=False) as connection:
            pieces.remove_abandoned(connection, self._clock() - KEPT_SECONDS)
