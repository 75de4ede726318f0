"""What works when torch and the server libraries cannot be imported, in any process."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.images import write_folder
from tests.support.server import fedfit, fedfit_json


@pytest.fixture
def base_install(tmp_path):
    (tmp_path / "site").mkdir()
    hidden = [
        "torch",
        "fastapi",
        "uvicorn",
        "sqlalchemy",
        "alembic",
        "matplotlib",
        "sympy",
        "pillow_heif",
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    (tmp_path / "site/sitecustomize.py").write_text(script)
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_a_device_trains_personalises_prunes_and_predicts_without_torch(server, base_install):
    token = server.create()["join_token"]
    photos, test = write_folder(Path("photos"), 120), write_folder(Path("test"), 30, seed=9)
    join = ("join", server.url, "--token", token, "--data", photos, "--out", "model.onnx")
    small = ("--state", "trainer", "--max-macs-fraction", "1/8")
    assert fedfit_json(*join, *small, "--rounds", 6, env=base_install)["engine"] == "onnx"
    joined = fedfit_json(*join, "--rounds", 0, "--max-file-bytes", 9000, env=base_install)
    assert joined["personalised"] and joined["repaired"]
    assert Path("model.onnx").stat().st_size <= 9000
    assert fedfit_json("evaluate", "model.onnx", test, env=base_install)["accuracy"] > 0.8
    Path("photo.heic").write_bytes(b"\0\0\0\x18ftypheic")
    refusal = fedfit("predict", "model.onnx", "photo.heic", env=base_install, check=False).stderr
    assert "pillow-heif" in refusal and "fedfit[heic]" in refusal
    refusal = fedfit(*join, "--engine", "torch", env=base_install, check=False).stderr
    assert "needs the 'train' extra" in refusal and 'pip install "fedfit[train] @ file:' in refusal


@pytest.mark.parametrize("method", ["fedavg", "feddrop", "heterofl", "lgmix", "local", "spafl"])
def test_a_method_runs_without_torch_or_says_what_to_install(server, base_install, method):
    token = server.create(method=method, settings={"min_steps": 2}, rounds=2)["join_token"]
    join = ("join", server.url, "--token", token, "--max-macs-fraction", 0.04)
    join += ("--data", write_folder(Path("photos"), 12))
    if method != "spafl":
        assert fedfit_json(*join, env=base_install)["rounds_trained"] == 2
        return
    assert "'spafl' needs the 'train' extra" in fedfit(*join, env=base_install, check=False).stderr
    assert (
        "choose the engine auto or torch" in fedfit(*join, "--engine", "onnx", check=False).stderr
    )


def test_bench_and_doctor_work_and_serve_names_its_extra(base_install):
    (device,) = fedfit_json("bench", "--seconds", 0.5, env=base_install)["devices"]
    assert device["sizes"][0]["training"] is None and device["sizes"][0]["float32"]["p50_ms"] > 0
    assert device["sizes"][0]["onnx_training"]["images_per_second"] > 0
    states = {c["check"]: c["state"] for c in fedfit_json("doctor", env=base_install)["checks"]}
    assert (states["onnxruntime"], states["torch"]) == ("ok", "absent")
    assert "fedfit[coordinator] @" in fedfit("serve", env=base_install, check=False).stderr


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("from edge_sdk import Device", "torch onnx onnxruntime fastapi sqlalchemy"),
        ("import fedfit_export.graph, fedfit_export.int8", "torch onnxruntime"),
        ("import fedfit_coordinator.api.app, fedfit_coordinator.methods.fedfit", "torch"),
        ("import fedfit.cli", "numpy pydantic rich"),
    ],
)
def test_importing_stays_light(statement, absent):
    script = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(absent.split()) & set(loaded) == set()
