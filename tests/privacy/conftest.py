import pytest

from tests.coordinator.conftest import location, postgres  # noqa: F401
from tests.support.private_fleet import PrivateFleet


@pytest.fixture
def fleet(tmp_path, request):
    def make(shares, database=None, **fields):
        made = PrivateFleet(tmp_path, database or str(tmp_path / "db"), shares, **fields)
        request.addfinalizer(made.close)
        return made

    return make
