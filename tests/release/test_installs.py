"""Real installs into empty environments outside the checkout. They need a package index."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.images import write_folder
from tests.support.server import RunningCoordinator

pytestmark = pytest.mark.release

ROOT = Path(__file__).parents[2]
# Taken before each test gets a home of its own, so that pip finds the user's settings and cache.
USERS_ENVIRONMENT = dict(os.environ)


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(python, *arguments):
    return output_of(python, "-m", "pip", *arguments, env=USERS_ENVIRONMENT)


def environment(name):
    output_of(sys.executable, "-m", "venv", name)
    return Path(name, "bin/python").absolute()


def installed(python):
    return {one["name"].lower() for one in json.loads(pip(python, "list", "--format", "json"))}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_base_install_joins_a_coordinator_installed_from_git_and_neither_has_torch(wheel):
    device, coordinator = environment("device"), environment("coordinator")
    pip(device, "install", "--no-compile", wheel)
    pip(coordinator, "install", "--no-compile", f"git+{ROOT.as_uri()}")
    refusal = subprocess.run([coordinator.with_name("fedfit"), "serve"], capture_output=True)
    advice = shlex.split(refusal.stderr.decode().partition("'coordinator' extra: pip")[2])
    assert advice[1].startswith("fedfit[coordinator] @ git+file:")
    pip(coordinator, *advice, "--no-compile")
    assert not {"torch", "fastapi"} & installed(device) and "torch" not in installed(coordinator)

    fedfit, photos = device.with_name("fedfit"), write_folder(Path("photos"), 60)
    with RunningCoordinator(Path.cwd(), python=coordinator) as server:
        join = ["join", server.url, "--token", server.create()["join_token"], "--rounds", 0]
        joined = json.loads(output_of(fedfit, *join, "--data", photos, "--out", "m.onnx", "--json"))
    assert joined["personalised"] and joined["images"] == 60
    assert "%)" in output_of(fedfit, "predict", "m.onnx", next(photos.rglob("*.png")))


def test_the_whole_install_is_healthy(wheel):
    python = environment("whole")
    attempts = runpy.run_path(str(ROOT / "scripts/setup_venv.py"))["torch_attempts"]
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    system = "Linux" if sys.platform == "linux" else ""
    assert any(
        not subprocess.call(install + one, env=USERS_ENVIRONMENT) for one in attempts(system)
    )
    pip(python, "install", "--no-compile", f"{wheel}[all]")
    report = json.loads(output_of(python.with_name("fedfit"), "doctor", "--json"))
    assert report["healthy"] and {"torch", "fastapi"} <= installed(python)
