"""A smoke run of each benchmark that times real processes. No figure is asserted."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.benchmarks.conftest import ROOT
from tests.release.test_installs import pip

pytestmark = pytest.mark.release
SCHEMATHESIS = Path(sysconfig.get_path("scripts"), "schemathesis")
RUNS = {
    "aggregation": ((), "Every rung in turn"),
    "api_fuzz": (("--program", SCHEMATHESIS, "--examples", 1), "Test cases"),
    "budgets": ((), "of 3 held"),
    "crashes": (("--kills", 1), "all equal"),
    "dashboard": ((), "Next page of devices"),
    "engines": ((), "Other networks"),
    "families": ((), "Built in, from"),
    "footprint": ((sys.executable,), "Quantises"),
    "fuzz": (("wire", 3), " 0 finds"),
    "load": (("--devices", 16, "--waiting", 8, "--updates", 4, "--rounds", 2), "stored 8"),
    "photos": ((), "with alpha"),
    "pruning": ((), "unseen classes"),
    "resting": ((), "Resting"),
    "secure_round": ((), "Masked"),
    "soak": (("--faults", 24, "--devices", 2, "--rounds", 4, "--no-calm-run"), "No run ended"),
    "speed": (("training", "prediction", "start_up"), "Seconds to start"),
}


@pytest.mark.parametrize("name", RUNS)
def test_it_runs_to_its_end(smoke_run, name):
    if name == "dashboard" and not shutil.which("chromium"):
        pytest.skip("Chromium is not installed; on Debian: apt install chromium")
    arguments, ending = RUNS[name]
    assert ending in smoke_run(name, *arguments)


@pytest.mark.parametrize("kind", ["sound", "motion", "labels", "stored", "groups"])
def test_a_second_of_fuzzing_finds_nothing(smoke_run, kind):
    assert " 0 finds" in smoke_run("fuzz", kind, 1)


def test_both_races_with_flower_run(smoke_run, data):
    """Flower gets an environment of its own, which borrows fedfit and torch from this one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "flower"], check=True)
    python = Path("flower/bin/python").absolute()
    pip(sys.executable, "--python", python, "install", "--no-compile", "flwr==1.42.0")
    (own,) = Path("flower").glob("lib/*/site-packages")
    (own / "zz.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    assert "1 MB" in smoke_run("flower.rounds", python, "fedfit", "in_memory")
    assert "smallest" in smoke_run("flower.race", python, "--data", data, "--models", "smallest")


def test_no_benchmark_is_left_out():
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*.py"))
    helpers = {"app", "fuzz_cases", "engine_jobs", "soak_app", "harness", "measuring", "simulated"}
    names = {file.stem for file in (ROOT / "benchmarks").glob("*.py")} - helpers
    assert {name for name in names if f'"{name}"' not in tests} == set()
