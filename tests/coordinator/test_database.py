import sqlite3
from contextlib import closing, suppress

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.tables import metadata
from fedfit_core.support.errors import InputError


def test_the_migrations_build_the_declared_schema(location):
    with closing(Database(location)) as database, database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_sqlite_is_durable_and_checks_foreign_keys():
    with closing(Database("sqlite:///test.db")) as database, database.read() as connection:
        names = ("journal_mode", "synchronous", "foreign_keys", "auto_vacuum")
        values = [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in names]
    assert values == ["wal", 2, 1, 2]


def test_a_read_sees_one_moment_and_a_failed_write_leaves_nothing(location):
    revision = "SELECT version_num FROM alembic_version"
    with closing(Database(location)) as database:
        with database.read() as reading:
            before = reading.exec_driver_sql(revision).scalar()
            with database.write() as writing:
                writing.exec_driver_sql("UPDATE alembic_version SET version_num = 'kept'")
            assert reading.exec_driver_sql(revision).scalar() == before
        with suppress(LookupError), database.write() as writing:
            writing.exec_driver_sql("UPDATE alembic_version SET version_num = 'undone'")
            raise LookupError
        with database.read() as reading:
            assert reading.exec_driver_sql(revision).scalar() == "kept"


def test_catching_up_starts_the_log_afresh_and_does_not_wait_out_a_reader():
    def log_pages_after(statement):
        with database.write() as connection:
            connection.exec_driver_sql(statement)
        with closing(sqlite3.connect("test.db")) as own:
            return own.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()[1]

    with closing(Database("test.db")) as database:
        with database.read() as reading:
            reading.exec_driver_sql("SELECT * FROM alembic_version").all()
            assert log_pages_after("CREATE TABLE large AS SELECT zeroblob(4000000)") > 100
            database.catch_up()
        database.catch_up()
        assert log_pages_after("CREATE TABLE small (x)") < 10
        with database.read() as one, database.read() as other:
            waits = {c.exec_driver_sql("PRAGMA busy_timeout").scalar() for c in (one, other)}
        assert waits == {30000}


def test_a_database_from_a_later_release_is_refused_untouched(location):
    with closing(Database(location)) as database:
        with database.write() as connection:
            connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
        with pytest.raises(InputError, match="later release"):
            Database(location)
        with database.read() as connection:
            assert connection.exec_driver_sql("SELECT * FROM alembic_version").all() == [("9999",)]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("sqlite://", "needs a database file"),
        ("nowhere/test.db", "no folder nowhere"),
        ("notes.txt", "not a database"),
        ("paper://user:secret@host/db", r"cannot use the database paper://user:\*\*\*@host"),
        (
            "postgres://u:secret@127.0.0.1:1/db?password=secret",
            r"^(?!.*secret).*Connection refused",
        ),
    ],
)
def test_a_bad_location_is_named(tmp_path, location, message):
    (tmp_path / "notes.txt").write_text("These are somebody's notes. " * 20)
    with pytest.raises(InputError, match=message):
        Database(location)
