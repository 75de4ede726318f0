import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fedfit import Admin
from fedfit.demo.dataset import share_out
from fedfit_export import Predictor
from tests.release.outputs import assert_output_is_pinned
from tests.support.server import FEDFIT, eventually, fedfit, is_gone, workers_of

_SHRINK = """
import sys
from fedfit import cli
from fedfit.demo import dataset, federation as demo
demo.FLEET = [device for device in demo.FLEET if device.name == "small"]
demo.EVERYONE = (*demo.FLEET, demo.LATECOMER)
demo._VALIDATION_IMAGES, dataset._TEST_IMAGES_A_CLASS = 60, 30
sys.exit(cli.main())
"""
SMALL_DEMO = [sys.executable, "-P", "-c", _SHRINK, "demo"]
"""The real demo, with one device, the latecomer and few images to test on."""


def allow_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def watched(*command):
    """The demo's result, once its dashboard and its files have been checked."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    flags = ["--out", "out", "--json", "--keep-open"]
    with subprocess.Popen([*command, *flags], preexec_fn=allow_interrupts, **options) as demo:
        line = next(line for line in demo.stderr if "dashboard stays" in line)
        url, token = re.search(r"(http\S+)/#/fashion\?token=(\w+)", line).groups()
        try:
            (latest,) = Admin(url, token=token).versions("fashion", limit=1)
        finally:
            demo.send_signal(signal.SIGINT)
        result = json.loads(demo.communicate()[0])
    assert demo.returncode == 0
    assert_output_is_pinned("demo", result)
    for row in result["devices"]:
        assert Predictor(row["file"]).info.widths == row["widths"]
    samples = list(Path("out/samples").iterdir())
    assert len(fedfit("predict", "out/latecomer.onnx", *samples).stdout.splitlines()) == 3
    return result, latest.accuracy[0].validation


def test_a_small_demo_serves_a_latecomer_and_leaves_its_models_and_the_dashboard():
    result, validation = watched(*SMALL_DEMO, "--rounds", "2")
    assert len({row["parameters"] for row in result["devices"]}) == 2
    assert min(min(row["accuracy"], row["alone"]) for row in result["devices"]) > 0.6
    assert validation > 0.3


@pytest.mark.release
def test_the_whole_demo_beats_training_alone():
    result, validation = watched(*FEDFIT, "demo")
    assert result["personal_accuracy"] > max(0.85, result["alone_accuracy"])
    assert result["alone_accuracy"] > 0.6 and validation > 0.5
    assert result["absent_accuracy"] > 0.3 > result["absent_alone_accuracy"]
    assert len({row["parameters"] for row in result["devices"]}) == 5


@pytest.mark.parametrize("how", ["Ctrl-C", "kill -9"])
def test_an_interrupted_demo_leaves_no_process(tmp_path, how):
    with subprocess.Popen(
        SMALL_DEMO,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        env={**os.environ, "TMPDIR": str(tmp_path), "FEDFIT_LOG_LEVEL": "error"},
        preexec_fn=allow_interrupts,
    ) as demo:
        eventually(lambda: workers_of(demo.pid))
        family = psutil.Process(demo.pid).children(recursive=True)
        os.killpg(demo.pid, signal.SIGINT) if how == "Ctrl-C" else demo.kill()
        errors = demo.communicate()[1]
    # The coordinator, two devices or three, and a worker.
    assert len(family) >= 4 and "Traceback" not in errors
    eventually(lambda: all(is_gone(process.pid) for process in family), seconds=20)
    if how == "Ctrl-C":
        assert demo.returncode == 130 and not list(tmp_path.glob("fedfit-demo-*"))


def test_no_image_is_dealt_twice():
    shares, test = share_out([300, 900, 100], seed=1)
    rows = [*test.rows, *(row for share in shares for row in share.training.rows)]
    assert len(rows) == len(set(rows)) == 2000 + 1300
