import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from xdist.scheduler import LoadFileScheduling

from edge_sdk import Device
from fedfit import Admin
from tests.support.host import ProcessHost, QuickHost
from tests.support.server import ADMIN_TOKEN, RunningCoordinator
from tests.support.weights import small_network_for_the_preset

RunningCoordinator.may_fork = True

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


# Started last, one of these would leave the other cores idle at the end.
_LONGEST_FIRST = ("tests/dashboard/", "tests/examples/", "tests/cli/", "tests/sdk/")


class _Scheduling(LoadFileScheduling):
    """A file's tests share a process, and so do all that need the browsers."""

    def _split_scope(self, nodeid):
        return "browsers" if nodeid.startswith("tests/dashboard/") else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return _Scheduling(config, log)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(one) for one in _LONGEST_FIRST])


@pytest.fixture(autouse=True)
def _isolated_environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("FEDFIT_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _quick_devices(monkeypatch, request):
    real = request.node.get_closest_marker("real_worker")
    monkeypatch.setattr(Device, "_host", ProcessHost(**real.kwargs) if real else QuickHost())
    # A device's name seeds its tasks.
    monkeypatch.setattr("edge_sdk.agent.enrolment.made_up_name", lambda _: "steady-wombat")


@pytest.fixture(scope="session")
def _shared_coordinator(tmp_path_factory):
    with RunningCoordinator(tmp_path_factory.mktemp("coordinator")) as running:
        yield running


@pytest.fixture(scope="module")
def server(_shared_coordinator):
    """A coordinator process that tests share. Each makes its own federations.

    Those of earlier files are deleted, as they would push a test's own off a list's first page.
    """
    admin = Admin(_shared_coordinator.url, token=ADMIN_TOKEN)
    for federation in admin.federations():
        admin.delete(federation.name)
    return _shared_coordinator


@pytest.fixture
def server_with_weights(tmp_path):
    """A coordinator of its own, which finds small networks where it would ask the hub."""
    small_network_for_the_preset()
    with RunningCoordinator(tmp_path) as running:
        yield running


@pytest.fixture
def state_here(_isolated_environment):
    """A device takes this folder if it is there."""
    Path("fedfit-state").mkdir(0o700)
