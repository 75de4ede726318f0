"""What every group of operations has: the database and the clock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from fedfit_coordinator.store import federations
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.records import Federation

Clock = Callable[[], float]


class Operations:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database, self._clock = database, clock

    @contextmanager
    def _reading(self, name: str) -> Iterator[tuple[Connection, Federation]]:
        with self._database.read() as connection:
            yield connection, federations.named(connection, name)

    @contextmanager
    def _changing(self, name: str) -> Iterator[tuple[Connection, Federation, float]]:
        """One transaction under the federation's lock, and the time at which it got that."""
        with self._database.write() as connection:
            yield connection, federations.named(connection, name, lock=True), self._clock()
