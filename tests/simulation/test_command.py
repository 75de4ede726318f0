"""`fedfit simulate` in real processes, on local workers and on a real Ray."""

import json
import signal
import sqlite3
import subprocess
import sys
import zlib
from contextlib import chdir, closing
from pathlib import Path

import psutil
import pytest
from PIL import Image

from tests.support.scenarios import TIERS, without_cpu_seconds, without_workers, write_scenario
from tests.support.server import FEDFIT, eventually, fedfit, fedfit_json

# This method keeps state on the devices as well as in the coordinator.
SIMULATE = ("simulate", "scenario.toml", "--method", "lgmix", "--seed", "3")
TOP = """rounds = 6
devices_per_round = 3
curve_points = 2
settings = { min_steps = 2, batch_size = 8 }"""

CLUSTER = """
import sys
from fedfit.simulation.ray_backend import connect
ray = connect(None, 2)
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


def write():
    write_scenario(TOP, TIERS.replace('"small"', '"$small_[b]$"') + "dropout = 0.3", "images = 16")


def outcome(report):
    """With the last weights, as accuracies near 1 could hide a difference."""
    (file,) = Path().glob("fedfit-simulation/*/runs/*/round-*/coordinator.db")
    with closing(sqlite3.connect(file)) as database:
        (weights,) = database.execute("SELECT weights FROM version_states ORDER BY id").fetchall()[
            -1
        ]
    return without_cpu_seconds(report) | {"weights": zlib.crc32(weights)}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("straight")):
        write()
        return outcome(fedfit_json(*SIMULATE, "--workers", 1))


def test_a_killed_run_resumes_on_more_cores_to_the_same_result(expected):
    write()
    with subprocess.Popen(
        [*FEDFIT, *SIMULATE, "--workers", "1"], stderr=subprocess.DEVNULL
    ) as killed:
        eventually(lambda: list(Path().glob("fedfit-simulation/*/runs/*/round-*/history.json")))
        workers = psutil.Process(killed.pid).children()
        killed.send_signal(signal.SIGKILL)
    resumed = fedfit(*SIMULATE, "--workers", 2, "--json")
    assert "resuming after round" in resumed.stderr and "after round 6" not in resumed.stderr
    assert outcome(json.loads(resumed.stdout)) == expected
    assert all(
        0 < expected[f"{kind}_accuracy"] <= 1 for kind in ("personal", "generic", "latecomer")
    )
    assert workers and not any(one.is_running() and one.status() != "zombie" for one in workers)


def test_several_methods_share_a_table_and_a_plot():
    write()
    flags = ("--method", "fedfit,local", "--rounds", 1, "--out", "out", "--workers", 1)
    with without_workers():
        table = fedfit("simulate", "scenario.toml", *flags).stdout
    runs = json.loads(Path("out/results.json").read_text())["runs"]
    rows = [line.split()[:2] for line in table.splitlines()]
    for run in runs:
        for name, figures in ((run["name"], run), *run["tiers"].items()):
            assert [name, f"{figures['personal_accuracy']:.1%}"] in rows
    assert "$small_[b]$" in table and f"class scores {runs[0]['guess_accuracy']:.1%}" in table
    assert [(run["name"], run["rounds"]) for run in runs] == [("fedfit", 1), ("local", 1)]
    with Image.open("out/results.png") as plot:
        assert plot.width > 1000
    refusal = fedfit("simulate", "scenario.toml", "--method", "fedfit,typo", check=False).stderr
    assert "unknown method 'typo'" in refusal and not Path("fedfit-simulation").exists()


@pytest.mark.ray
def test_a_ray_cluster_gives_the_same_result_and_a_local_one_keeps_to_loopback(expected):
    write()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        on_ray = (*SIMULATE, "--backend", "ray", "--ray-address", address)
        # Without this, Ray swaps a loopback address for the machine's own.
        result = fedfit_json(*on_ray, env={"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
        processes = psutil.Process(cluster.pid).children(recursive=True)
        hosts = {socket.laddr.ip for one in processes for socket in one.net_connections()}
        commands = " ".join(part for one in processes for part in one.cmdline())
    assert outcome(result) == expected
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "raylet" in commands and "UsageStatsHead" not in commands
    assert f"cannot use the Ray cluster at {address}" in fedfit(*on_ray, check=False).stderr
