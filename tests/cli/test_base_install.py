"""What works when torch and the server libraries cannot be imported, in any process."""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest

from edge_sdk.worker.process import ChildWorker
from fedfit.commands import diagnosis
from tests.cli.inline import run_inline
from tests.support.images import write_folder
from tests.support.server import fedfit

HIDDEN = "torch fastapi uvicorn sqlalchemy alembic matplotlib sympy pillow_heif"


def hide_extras(site):
    """From this process, and from those that it starts."""
    assert not sys.modules.keys() & HIDDEN.split()
    script = site / "sitecustomize.py"
    script.write_text(f"import sys; sys.modules.update(dict.fromkeys({HIDDEN.split()}))")
    runpy.run_path(script)
    os.environ["PYTHONPATH"] = str(site)
    diagnosis._CHECKS = [one for one in diagnosis._CHECKS if one.name in ("onnxruntime", "torch")]


def run_in(folder, words, check, inline):
    os.chdir(folder)
    with ExitStack() as stack:
        if inline:
            stack.enter_context(patch.object(ChildWorker, "run", run_inline))
        return fedfit(*words, check=check)


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    site, context = tmp_path_factory.mktemp("site"), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, hide_extras, (site,)) as pool:
        yield pool


@pytest.fixture
def base(process):
    """Runs a command without the extras. It gives the JSON, or with `check=False` the error."""

    def run(*words, check=True, inline=True):
        words = [*words, "--json"] if check else words
        result = process.submit(run_in, Path.cwd(), words, check, inline).result()
        return json.loads(result.stdout) if check else result.stderr

    return run


def test_a_device_trains_personalises_prunes_and_predicts_without_torch(server, base):
    token = server.create()["join_token"]
    photos, test = write_folder(Path("photos"), 120), write_folder(Path("test"), 30, seed=9)
    join = ("join", server.url, "--token", token, "--data", photos, "--out", "model.onnx")
    small = ("--state", "trainer", "--max-macs-fraction", "1/8")
    assert base(*join, *small, "--rounds", 6, inline=False)["engine"] == "onnx"
    joined = base(*join, "--rounds", 0, "--max-file-bytes", 9000)
    assert joined["personalised"] and joined["repaired"]
    assert Path("model.onnx").stat().st_size <= 9000
    assert base("evaluate", "model.onnx", test)["accuracy"] > 0.8
    Path("photo.heic").write_bytes(b"\0\0\0\x18ftypheic")
    refusal = base("predict", "model.onnx", "photo.heic", check=False)
    assert "pillow-heif" in refusal and "fedfit[heic]" in refusal
    refusal = base(*join, "--engine", "torch", check=False)
    assert "needs the 'train' extra" in refusal and 'pip install "fedfit[train] @ file:' in refusal


@pytest.mark.parametrize("method", ["fedavg", "feddrop", "heterofl", "lgmix", "local", "spafl"])
def test_a_method_runs_without_torch_or_says_what_to_install(server, base, method):
    token = server.create(method=method, settings={"min_steps": 2}, rounds=2)["join_token"]
    join = ("join", server.url, "--token", token, "--max-macs-fraction", 0.04)
    join += ("--data", write_folder(Path("photos"), 12))
    if method != "spafl":
        assert base(*join)["rounds_trained"] == 2
        return
    assert "'spafl' needs the 'train' extra" in base(*join, check=False)
    assert (
        "choose the engine auto or torch" in fedfit(*join, "--engine", "onnx", check=False).stderr
    )


def test_bench_and_doctor_work_and_serve_names_its_extra(base):
    (device,) = base("bench", "--seconds", 0.1, "--image-size", 8, inline=False)["devices"]
    assert device["sizes"][0]["training"] is None and device["sizes"][0]["float32"]["p50_ms"] > 0
    assert device["sizes"][0]["onnx_training"]["images_per_second"] > 0
    files = [size["float32"]["file_bytes"] for size in device["sizes"]]
    assert len(files) == 6 and files == sorted(files, reverse=True)
    states = {c["check"]: c["state"] for c in base("doctor")["checks"]}
    assert (states["onnxruntime"], states["torch"]) == ("ok", "absent")
    assert "fedfit[coordinator] @" in base("serve", check=False)


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("from edge_sdk import Device", "torch onnx onnxruntime fastapi sqlalchemy"),
        ("import fedfit_export.graph, fedfit_export.int8", "torch onnxruntime"),
        ("import fedfit_coordinator.api.app, fedfit_coordinator.methods.fedfit", "torch"),
        ("import fedfit.cli; fedfit.cli.main(['--help'])", "numpy pydantic rich"),
        # The help of every command.
        (
            "import fedfit.cli; fedfit.cli.build_parser()",
            "numpy httpx onnx onnxruntime PIL fastapi sqlalchemy torch rich psutil",
        ),
    ],
)
def test_importing_stays_light(statement, absent):
    script = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(absent.split()) & set(loaded) == set()
