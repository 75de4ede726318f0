"""The commands that copy a coordinator's database."""

import argparse
import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from edge_sdk.state.files import writing
from fedfit.terminal import format_bytes, say, say_json
from fedfit_core.support.errors import InputError, StateError
from fedfit_core.support.extras import require_extra
from fedfit_core.support.files import expanded

if TYPE_CHECKING:
    from fedfit_coordinator.store.database import Database


def run_backup(arguments: argparse.Namespace) -> None:
    file = expanded(arguments.file)
    if file.exists():
        raise InputError(f"{file} exists already; a backup never replaces a file")
    partial = file.with_name(f".{secrets.token_hex(6)}.partial")
    with closing(open_existing(arguments.db, migrate=False)) as source:
        from fedfit_coordinator.store.backups import copy_database
        from fedfit_coordinator.store.database import Database

        try:
            with writing(file):
                partial.touch(0o600)
            with copying(), closing(Database(str(partial))) as target:
                rows = copy_database(source, target, replace=False)
            with writing(file):
                partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    if arguments.json:
        say_json({"file": str(file), "rows": rows})
    else:
        size = format_bytes(file.stat().st_size)
        say(f"Wrote {file} ({size}): {rows['federations']} federations, {rows['devices']} devices")


def run_restore(arguments: argparse.Namespace) -> None:
    file = expanded(arguments.file)
    require_database_file(file)
    with tempfile.TemporaryDirectory() as folder:
        # Opening an older backup migrates it, and the user's own file must stay as it is.
        with writing(Path(folder)):
            for suffix in ("", "-wal"):
                if (part := file.with_name(file.name + suffix)).exists():
                    shutil.copyfile(part, Path(folder) / part.name)
        with closing(open_existing(str(Path(folder) / file.name), migrate=True)) as source:
            from fedfit_coordinator.store.backups import copy_database
            from fedfit_coordinator.store.database import Database

            with copying(), closing(Database(arguments.db)) as target:
                rows = copy_database(source, target, replace=arguments.replace)
    if arguments.json:
        say_json({"database": target.label, "rows": rows})
    else:
        say(f"{target.label} now has {rows['federations']} federations, {rows['devices']} devices")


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
