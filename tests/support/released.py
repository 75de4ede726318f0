"""The code of the release that wrote format 1, from this repository's history."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

COMMIT = "7000680"
RELEASED_METHODS = (
    *("fedfit", "local", "fedavg", "feddrop", "heterofl"),
    *("attending", "fedmap", "lgmix", "spafl", "subfedavg"),
)


def install_release(folder):
    """Returns the environment in which Python finds it first."""
    archive = ["git", "archive", "--output", folder / "source.tar", COMMIT]
    if not shutil.which("git") or subprocess.call(archive, cwd=Path(__file__).parents[2]):
        pytest.skip(f"this copy has no git history with commit {COMMIT}")
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    pip = [sys.executable, "-m", "pip", *install, folder / "site", folder / "source.tar"]
    subprocess.run(pip, check=True)
    environment = {"PYTHONPATH": str(folder / "site")}
    # Only that release has this module.
    with run_released(environment, "-c", "import edge_sdk.session") as check:
        assert check.wait() == 0
    return environment


def run_released(environment, *arguments, **options):
    command = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | environment, text=True, **options)
