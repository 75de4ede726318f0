import pytest

from tests.support.harness import Harness
from tests.support.postgres import Postgres, programs


@pytest.fixture(scope="session")
def postgres():
    if programs() is None:
        pytest.skip("PostgreSQL is not installed; on Debian: apt install postgresql")
    with Postgres("-c fsync=off") as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'test.db'}"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def run(location):
    harness = Harness(location)
    yield harness
    harness.database.close()
