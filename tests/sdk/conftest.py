import pytest

from edge_sdk import Budget, Device
from tests.support.images import write_folder


@pytest.fixture
def photos(tmp_path):
    return write_folder(tmp_path / "photos", 60)


@pytest.fixture
def open_device(server, request):
    """Small by default, so that it has few sizes to measure."""

    def open_(federation=None, *, url=server.url, macs_fraction=1 / 16, budget=None, **options):
        token = federation and federation["join_token"]
        options = {"max_celsius": None, "min_battery_percent": None, "token": token} | options
        device = Device(url, budget=Budget(macs_fraction=macs_fraction, **budget or {}), **options)
        request.addfinalizer(device.close)
        return device

    return open_
