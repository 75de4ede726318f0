"""A smoke run of each benchmark that times real processes.

No speed is asserted. Counts and sizes are, and that the figures agree with each other.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.benchmarks.figures import column, figure, is_ratio, tables_in
from tests.release.test_installs import pip
from tests.support.weights import stand_in_for_the_preset

pytestmark = pytest.mark.release


def test_aggregation_holds_only_a_few_models(smoke_run):
    (table,) = tables_in(smoke_run("aggregation"))
    held = [re.search(r"([\d.]+) models", row["From SQLite, float32"])[1] for row in table]
    assert len(held) == 2 and all(1 < float(models) < 8 for models in held)


def test_api_fuzz(smoke_run):
    program = Path(sysconfig.get_path("scripts"), "schemathesis")
    output = smoke_run("api_fuzz", "--program", program, "--examples", 1)
    counts = re.findall(r"(\d+) generated, (\d+) passed", output)
    assert len(counts) == 3 and all(int(made) == int(passed) > 10 for made, passed in counts)


def test_budgets(smoke_run):
    output = smoke_run("budgets")
    used = column(*tables_in(output), "Used")
    assert len(used) == 3 and f"{sum(share <= 100 for share in used)} of 3 held" in output
    assert 20 < used[0] <= 100  # Of the memory.


def test_crashes(smoke_run):
    output = smoke_run("crashes", "--kills", 1)
    assert re.search(r"^1 kills: [1-9]\d* updates acknowledged, and each stored exactly", output)
    assert re.search(r"[1-9]\d* of \d+ versions recomputed from their updates, all equal", output)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_dashboard(smoke_run):
    opening, paging, searching = map(int, re.findall(r": (\d+) ms", smoke_run("dashboard")))
    assert opening > 0 and paging > 0 and searching >= 200  # It waits that long for more keys.


def test_engines(smoke_run):
    _, fresh, networks = tables_in(smoke_run("engines"))
    for row in (*fresh, *networks):
        onnx, torch, ratio = map(float, re.findall(r"[\d.]+", row["Peak MiB"]))
        assert 30 < onnx < torch and is_ratio(ratio, onnx, torch, step=1)


def test_families(smoke_run):
    (table,) = tables_in(smoke_run("families"))
    differences = column(table, "ONNX against the module")
    differences += column(table, "Quarter size, against torch")
    assert len(differences) == 3 and max(differences) < 1e-4


def test_footprint(smoke_run):
    (table,) = tables_in(smoke_run("footprint", sys.executable))
    for _, *peaks in map(dict.values, table):
        app, worker, both, _ = map(figure, peaks)
        assert min(app, worker) > 30 and max(app, worker) < both <= app + worker + 1


@pytest.mark.parametrize("kind", ["wire", "sound", "motion", "labels", "stored", "groups"])
def test_a_moment_of_fuzzing_finds_nothing(smoke_run, kind):
    output = smoke_run("fuzz", kind, 3 if kind == "wire" else 1)
    assert re.search(r"^[1-9][\d,]* cases, .*; 0 finds", output, re.MULTILINE)


def test_load(smoke_run):
    output = smoke_run("load", "--devices", 16, "--waiting", 8, "--updates", 4, "--rounds", 2)
    assert "Enrolled 16 devices" in output and "Acknowledged 8, stored 8" in output
    assert not re.search(r"HTTP statuses: .*\b5\d\d:", output)


def test_changes(smoke_run, data):
    stand_in_for_the_preset()
    traffic, device, coordinator = tables_in(smoke_run("changes", data / "flowers"))
    assert column(traffic, "48 photos up") > column(traffic, "Five more") > [0]
    assert column(traffic, "A new version down") < [400]
    assert min(column(device, "Files in a folder") + column(coordinator, "An erasure")) > 0


def test_photos(smoke_run):
    (table,) = tables_in(smoke_run("photos"))
    assert len(table) == 5 and all(50 < peak < 1000 for peak in column(table, "Peak MiB"))


def test_pruning(smoke_run):
    (table,) = tables_in(smoke_run("pruning"))
    assert table[-1]["MACs"] == "1/3, unseen classes"
    assert all(0 <= one <= 100 for name in list(table[0])[1:] for one in column(table, name))


def test_resting(smoke_run):
    (table,) = tables_in(smoke_run("resting"))
    assert [row[""] for row in table] == ["Held", "Resting"]
    assert max(column(table, "Share of a core")) < 50 and max(column(table, "Workers")) <= 1


def test_masks_cost_bytes(smoke_run):
    plain, masked = column(*tables_in(smoke_run("secure_round")), "kB up, each")
    assert 0 < plain < masked


def test_soak(smoke_run):
    flags = ("--faults", 24, "--devices", 2, "--rounds", 4, "--no-calm-run")
    ((row,),) = tables_in(smoke_run("soak", *flags))
    assert (row["Lost"], row["Doubled"]) == ("0", "0")
    assert figure(row["Faults"]) > 0 and figure(row["Updates"]) >= 4


def test_speed(smoke_run):
    training, prediction, start = tables_in(
        smoke_run("speed", "training", "prediction", "start_up")
    )
    for _, own, *rivals in map(dict.values, (*training, *prediction)):
        for rival in rivals:
            assert is_ratio(figure(rival.partition("(")[2]), figure(rival), figure(own), step=0.05)
    assert min(map(figure, start[0].values())) > 0


def test_both_races_with_flower_run(smoke_run, data):
    """Flower gets an environment of its own, which borrows fedfit and torch from this one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "flower"], check=True)
    python = Path("flower/bin/python").absolute()
    pip(sys.executable, "--python", python, "install", "--no-compile", "flwr==1.42.0")
    (own,) = Path("flower").glob("lib/*/site-packages")
    (own / "zz.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    (rounds,) = tables_in(smoke_run("flower.rounds", python, "fedfit", "in_memory"))
    for side in ("fedfit", "in_memory"):
        assert re.fullmatch(r"[\d.]+ s, [1-9]\d+ MiB", rounds[0][side])
    ((race,),) = tables_in(smoke_run("flower.race", python, "--data", data, "--models", "smallest"))
    assert race["Flower's model"] == "smallest" and 0 < figure(race["Ends at"]) <= 100
