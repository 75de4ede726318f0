"""The real code of the last release, from git's history, meets this release's coordinator."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edge_sdk import Device
from tests.support.images import write_folder
from tests.support.server import RunningCoordinator, fedfit_process

pytestmark = pytest.mark.release

COMMIT = "0d924dd"
APP = """
import sys
from edge_sdk import Device, RefusedError
with Device(sys.argv[1], state_dir="state") as device:
    try:
        device.train("photos", rounds=1)
    except RefusedError as refusal:
        print(refusal.code, device.predict(sys.argv[2]).label)
"""


@pytest.fixture
def last_release(tmp_path):
    """The folder in which it is installed."""
    archive = ["git", "archive", "--output", tmp_path / "source.tar", COMMIT]
    if not shutil.which("git") or subprocess.call(archive, cwd=Path(__file__).parents[2]):
        pytest.skip(f"this copy has no git history with commit {COMMIT}")
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, "./source.tar"], check=True)
    return str(tmp_path / "site")


def test_it_is_told_to_upgrade_keeps_predicting_and_then_carries_on(last_release, monkeypatch):
    photos, server = write_folder(Path("photos"), 60), RunningCoordinator(Path.cwd())
    with monkeypatch.context() as old:
        old.setenv("PYTHONPATH", last_release)
        with server:
            federation = server.create(sizes=["1/32"], settings={"min_steps": 60})
            join = ["join", server.url, "--token", federation["join_token"], "--rounds", 1]
            fedfit_process(
                *join, "--data", photos, "--state", "state", "--max-macs-fraction", "1/32"
            )

    with server:
        with monkeypatch.context() as old:
            old.setenv("PYTHONPATH", last_release)
            app = [sys.executable, "-P", "-c", APP, server.url, next(photos.glob("checks/*"))]
            assert subprocess.check_output(app, text=True) == "upgrade_required checks\n"
            refusal = fedfit_process(*join, "--state", "newcomer", check=False).stderr
        assert "upgrade fedfit on this device" in refusal
        status = server.status(federation)
        assert (status["devices"], status["updates"]) == (1, 1)

        with Device(server.url, state_dir="state") as upgraded:
            assert upgraded.train(photos, rounds=1).images == 60
            assert upgraded.status.rounds_trained == 2
        assert server.status(federation)["devices"] == 1
