"""The commands that copy a coordinator's database."""

import secrets
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from pydantic import Field
from pydantic_settings import CliPositionalArg

from edge_sdk.state.files import writing
from fedfit.commands._command import ReportingCommand
from fedfit.commands.serve import DatabaseSettings
from fedfit.terminal import format_bytes
from fedfit_core.support.errors import InputError, StateError
from fedfit_core.support.extras import require_extra
from fedfit_core.support.files import expanded


class _Copying(ReportingCommand):
    file: CliPositionalArg[Path] = Field(description="The backup, which is a SQLite file")
    db: str = Field(
        default_factory=lambda: DatabaseSettings().db,
        description="A SQLite file, or postgresql://... (FEDFIT_DB, or fedfit.db)",
    )


class Backup(_Copying):
    def run(self) -> None:
        file = expanded(self.file)
        if file.exists():
            raise InputError(f"{file} exists already; a backup never replaces a file")
        partial = file.with_name(f".{secrets.token_hex(6)}.partial")
        try:
            with writing(file):
                partial.touch(0o600)
            _, rows = _copy(self.db, str(partial), migrate=False, replace=False)
            with writing(file):
                partial.replace(file)
        finally:
            with suppress(OSError):
                partial.unlink()
        text = f"Wrote {file} ({format_bytes(file.stat().st_size)}): {_describe(rows)}"
        self.report({"file": file, "rows": rows}, text)


class Restore(_Copying):
    replace: bool = Field(False, description="Overwrite a database that is in use")

    def run(self) -> None:
        _require_database_file(file := expanded(self.file))
        with tempfile.TemporaryDirectory() as folder:
            # Opening an older backup migrates it, and the user's own file must stay as it is.
            with writing(Path(folder)):
                for suffix in ("", "-wal"):
                    if (part := file.with_name(file.name + suffix)).exists():
                        shutil.copyfile(part, Path(folder, part.name))
            source = str(Path(folder, file.name))
            label, rows = _copy(source, self.db, migrate=True, replace=self.replace)
        self.report({"database": label, "rows": rows}, f"{label} now has {_describe(rows)}")


def _copy(source: str, target: str, *, migrate: bool, replace: bool) -> tuple[str, dict[str, int]]:
    """Returns the target's label, and the rows of each table."""
    require_extra("coordinator", "a coordinator's database")
    from sqlalchemy.exc import DBAPIError

    from fedfit_coordinator.store.database import Database, copy_database, first_line, sqlite_file

    if file := sqlite_file(source):
        _require_database_file(file)
    try:
        with closing(Database(source, migrate=migrate)) as old, closing(Database(target)) as new:
            return new.label, copy_database(old, new, replace=replace)
    except DBAPIError as error:
        raise StateError(f"nothing was copied: {first_line(error.orig)}") from error


def _require_database_file(file: Path) -> None:
    """Opening a missing or empty file would make a new database, with nothing to copy."""
    if not file.is_file():
        raise InputError(f"there is no database file {file}")
    try:
        with closing(sqlite3.connect(file)) as connection:
            connection.execute("SELECT version_num FROM alembic_version, federations LIMIT 1")
    except sqlite3.Error as error:
        raise InputError(f"{file} is not a whole fedfit database: {error}") from error


def _describe(rows: dict[str, int]) -> str:
    return f"{rows['federations']} federations, {rows['devices']} devices"
