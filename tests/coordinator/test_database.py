from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.tables import metadata
from fedfit_core.errors import InputError


def test_the_migrations_build_the_declared_schema(location):
    with closing(Database(location)) as database, database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_sqlite_is_durable_and_checks_foreign_keys():
    with closing(Database("sqlite:///test.db")) as database, database.read() as connection:
        names = ("journal_mode", "synchronous", "foreign_keys", "auto_vacuum")
        values = [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in names]
    assert values == ["wal", 2, 1, 2]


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
