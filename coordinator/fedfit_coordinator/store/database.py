"""Connections, transactions and migrations: the one home of differences between databases."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from fedfit_core.errors import InputError

_SQLITE_PRAGMAS = (
    "busy_timeout = 30000",
    "auto_vacuum = INCREMENTAL",  # Ignored unless it comes before the switch to WAL.
    "journal_mode = WAL",
    "synchronous = FULL",  # NORMAL can lose an acknowledged update at a power cut.
    "foreign_keys = ON",
)


class Database:
    """Opens a database by URL, or a SQLite file by path, and brings its schema up to date."""

    def __init__(self, location: str) -> None:
        url = _parse(location)
        self.label = url.render_as_string(hide_password=True)
        self._writer_turn: AbstractContextManager[Any] = nullcontext()
        try:
            self._engine = create_engine(url, pool_size=16, max_overflow=32, hide_parameters=True)
        except (ArgumentError, ImportError) as error:
            raise InputError(f"cannot use the database {self.label}: {error}") from error
        if url.get_backend_name() == "sqlite":
            _configure_sqlite(self._engine)
            # SQLite's own wait for the write lock sleeps and retries, which wastes milliseconds.
            self._writer_turn = threading.Lock()
        try:
            self._migrate()
        except (DBAPIError, CommandError) as error:
            self.close()
            reason = getattr(error, "orig", "it was made by a later release or another program")
            raise InputError(f"cannot open the database {self.label}: {reason}") from error

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self._engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """One transaction, committed when the block ends."""
        with (
            self._writer_turn,
            self._engine.connect() as connection,
            connection.execution_options(writes=True).begin(),
        ):
            yield connection

    def close(self) -> None:
        self._engine.dispose()

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", "fedfit_coordinator.store:migrations")
        with self.write() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")


def _parse(location: str) -> URL:
    try:
        url = make_url(location) if "://" in location else URL.create("sqlite", database=location)
    except (ArgumentError, ValueError) as error:
        raise InputError("the database is a file path or a URL like sqlite:///fedfit.db") from error
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InputError("the coordinator needs a database file: it keeps nothing in memory")
        folder = Path(str(url.database)).parent
        if not folder.is_dir():
            raise InputError(f"cannot open the database: there is no folder {folder}")
    return url


def _configure_sqlite(engine: Engine) -> None:
    @event.listens_for(engine, "connect")
    def set_pragmas(connection: Any, _record: Any) -> None:
        # Python's driver would begin transactions late, and not at all for reads or DDL.
        connection.isolation_level = None
        for pragma in _SQLITE_PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that reads first cannot wait for the write lock later.
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
