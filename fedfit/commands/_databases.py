"""What `backup` and `restore` share."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fedfit_core.errors import InputError, StateError
from fedfit_core.extras import require_extra

if TYPE_CHECKING:
    from fedfit_coordinator.store.database import Database


def open_existing(location: str, *, migrate: bool) -> "Database":
    require_extra("coordinator", "a coordinator's database")
    from fedfit_coordinator.store.database import Database, sqlite_file

    if file := sqlite_file(location):
        require_database_file(file)
    return Database(location, migrate=migrate)


def require_database_file(file: Path) -> None:
    """Opening a missing or empty file would make a new database, with nothing to copy."""
    if not file.is_file():
        raise InputError(f"there is no database file {file}")
    try:
        with closing(sqlite3.connect(file)) as connection:
            connection.execute("SELECT version_num FROM alembic_version, federations LIMIT 1")
    except sqlite3.Error as error:
        raise InputError(f"{file} is not a whole fedfit database: {error}") from error


@contextmanager
def copying() -> Iterator[None]:
    from sqlalchemy.exc import DBAPIError

    from fedfit_coordinator.store.database import first_line

    try:
        yield
    except DBAPIError as error:
        raise StateError(f"nothing was copied: {first_line(error.orig)}") from error
