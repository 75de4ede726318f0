"""A base install on an emulated Cortex-A72. Emulation shows that it works, and never how fast."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.images import write_folder
from tests.support.server import fedfit_json

pytestmark = pytest.mark.arm


def on_arm(*arguments):
    command = [os.environ["ARM_PYTHON"], "-P", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_it_trains_personalises_and_predicts_as_this_machine_does(server):
    facts = "[platform.machine(), bool(importlib.util.find_spec('torch'))]"
    script = f"import importlib.util, json, platform; print(json.dumps({facts}))"
    assert on_arm("-c", script) == ["aarch64", False]
    photos, test = write_folder(Path("photos"), 60), write_folder(Path("test"), 30, seed=9)

    def join(run, state):
        token = server.create(rounds=3, deadline_seconds=3600)["join_token"]
        flags = ("--data", photos, "--state", state, "--out", f"{state}.onnx", "--name", "same")
        return run("join", server.url, "--token", token, "--max-macs-fraction", "1/16", *flags)

    def emulated(*arguments):
        return on_arm("-m", "fedfit", *arguments, "--json")

    there, here = join(emulated, "arm"), join(fedfit_json, "host")
    assert (there["engine"], there["rounds_trained"], there["personalised"]) == ("onnx", 3, True)
    assert there["rounds"][0]["loss"] == pytest.approx(here["rounds"][0]["loss"], rel=0.02)
    assert emulated("evaluate", "arm.onnx", test)["accuracy"] > 0.8
    answers = [
        [row["probabilities"] for row in run("predict", "arm.onnx", test)]
        for run in (emulated, fedfit_json)
    ]
    assert np.allclose(*answers, atol=1e-4)
