import pytest

from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.tables import metadata
from tests.support.harness import Harness
from tests.support.postgres import Postgres, programs


@pytest.fixture(scope="session")
def postgres():
    if programs() is None:
        pytest.skip("PostgreSQL is not installed; on Debian: apt install postgresql")
    with Postgres("-c fsync=off") as server:
        yield server


def _new_location(request, folder):
    if request.param == "sqlite":
        return f"sqlite:///{folder / 'test.db'}"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    return _new_location(request, tmp_path)


@pytest.fixture(scope="session")
def _shared():
    """One database of each kind: migrating it and compiling its queries outweighs most tests."""
    found = {}
    yield found
    for _, database in found.values():
        database.close()


@pytest.fixture(params=["sqlite", "postgres"])
def run(request, _shared, tmp_path_factory):
    if (kind := request.param) not in _shared:
        location = _new_location(request, tmp_path_factory.mktemp(kind))
        _shared[kind] = location, Database(location)
    location, database = _shared[kind]
    yield (harness := Harness(location, database))
    if harness.database is not database:
        harness.database.close()
    with database.write(durable=False) as connection:
        for table in reversed(metadata.sorted_tables):
            connection.execute(table.delete())
