"""What every group of operations has: the database, the clock and the audit log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import JsonValue
from sqlalchemy import Connection, insert

from fedfit_coordinator.store import federations
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.records import Federation
from fedfit_coordinator.store.tables import audit_entries

Clock = Callable[[], float]


@dataclass
class Operations:
    """A federation is given by its name, as admins do, or by its id."""

    _database: Database
    _clock: Clock

    @contextmanager
    def _reading(self, which: str | int) -> Iterator[tuple[Connection, Federation]]:
        with self._database.read() as connection:
            yield connection, federations.get(connection, which)

    @contextmanager
    def _changing(
        self, which: str | int, *, durable: bool = True
    ) -> Iterator[tuple[Connection, Federation, float]]:
        """One transaction under the federation's lock, and the time at which it got that."""
        with self._database.write(durable=durable) as connection:
            yield connection, federations.get(connection, which, lock=True), self._clock()


class Actor(NamedTuple):
    name: str
    request_id: str | None = None
    role: str = "admin"


def audit(
    connection: Connection,
    by: Actor,
    now: float,
    action: str,
    federation: str | None,
    /,
    **detail: JsonValue,
) -> None:
    """Log what an admin did, in the action's own transaction."""
    who = {"actor": by.name, "request_id": by.request_id}
    what = {"action": action, "federation": federation, "detail": detail}
    connection.execute(insert(audit_entries).values(at=now, **who, **what))
