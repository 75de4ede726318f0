import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from fedfit import Admin
from fedfit.demo.dataset import share_out
from fedfit_export import Predictor
from tests.release.outputs import assert_output_is_pinned
from tests.support.server import FEDFIT, eventually, fedfit, is_gone, workers_of


def allow_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_the_demo_beats_training_alone_and_leaves_a_model_for_each_device_and_the_dashboard():
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*FEDFIT, "demo", "--out", "out", "--json", "--keep-open"]
    with subprocess.Popen(command, preexec_fn=allow_interrupts, **options) as demo:
        line = next(line for line in demo.stderr if "dashboard stays" in line)
        url, token = re.search(r"(http\S+)/#/fashion\?token=(\w+)", line).groups()
        try:
            (latest,) = Admin(url, token=token).versions("fashion", limit=1)
        finally:
            demo.send_signal(signal.SIGINT)
        result = json.loads(demo.communicate()[0])
    assert demo.returncode == 0 and latest.accuracy[0].validation > 0.5
    assert_output_is_pinned("demo", result)
    assert result["personal_accuracy"] > max(0.85, result["alone_accuracy"])
    assert result["alone_accuracy"] > 0.6
    assert result["absent_accuracy"] > 0.3 > result["absent_alone_accuracy"]
    assert len({row["parameters"] for row in result["devices"]}) == 5
    for row in result["devices"]:
        assert Predictor(row["file"]).info.widths == row["widths"]
    samples = list(Path("out/samples").iterdir())
    assert len(fedfit("predict", "out/latecomer.onnx", *samples).stdout.splitlines()) == 3


@pytest.mark.parametrize("how", ["Ctrl-C", "kill -9"])
def test_an_interrupted_demo_leaves_no_process(tmp_path, how):
    with subprocess.Popen(
        [*FEDFIT, "demo"],
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        env={**os.environ, "TMPDIR": str(tmp_path), "FEDFIT_LOG_LEVEL": "error"},
        preexec_fn=allow_interrupts,
    ) as demo:
        eventually(lambda: len(workers_of(demo.pid)) >= 2)
        family = psutil.Process(demo.pid).children(recursive=True)
        os.killpg(demo.pid, signal.SIGINT) if how == "Ctrl-C" else demo.kill()
        errors = demo.communicate()[1]
    assert len(family) >= 7 and "Traceback" not in errors
    eventually(lambda: all(is_gone(process.pid) for process in family), seconds=20)
    if how == "Ctrl-C":
        assert demo.returncode == 130 and not list(tmp_path.glob("fedfit-demo-*"))


def test_no_image_is_dealt_twice():
    shares, test = share_out([300, 900, 100], seed=1)
    rows = [*test.rows, *(row for share in shares for row in share.training.rows)]
    assert len(rows) == len(set(rows)) == 2000 + 1300
