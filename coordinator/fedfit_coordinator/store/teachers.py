"""The parts of a federation's teacher, by their hashes."""

from collections.abc import Iterable

from sqlalchemy import Connection, insert, select

from fedfit_coordinator.store.tables import teacher_parts as parts
from fedfit_core.support.errors import Refusal, RefusedError


def add(connection: Connection, federation_id: int, new: Iterable[tuple[str, bytes]]) -> None:
    query = select(parts.c.hash).where(parts.c.federation_id == federation_id)
    known = set(connection.scalars(query))
    for name, payload in new:
        if name not in known:
            row = {"federation_id": federation_id, "hash": name, "payload": payload}
            connection.execute(insert(parts), row)
            known.add(name)


def load(connection: Connection, federation_id: int, name: str) -> bytes:
    is_wanted = (parts.c.federation_id == federation_id) & (parts.c.hash == name)
    if (payload := connection.scalar(select(parts.c.payload).where(is_wanted))) is None:
        raise RefusedError(Refusal.NOT_FOUND, "that teacher is no longer in use")
    return bytes(payload)
