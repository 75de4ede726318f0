"""The commands as a user types them."""

import json
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from fedfit_export import Predictor
from tests.support.images import CLASSES, write_folder
from tests.support.server import FEDFIT, eventually, fedfit, fedfit_json


def test_a_federation_of_unequal_devices_and_a_latecomer_over_real_sockets(server):
    flags = ["--classes", ", ".join(CLASSES), "--image-size", 16, "--rounds", 8]
    created = fedfit_json("create", "cli", *flags, "--updates-per-round", 2, env=server.env)
    join = ["join", server.url, "--token", created["join_token"], "--engine", "onnx"]
    write_folder(Path("a"), 80, seed=1, labels=(0, 0, 0, 0, 1, 2))
    write_folder(Path("b"), 80, seed=2, labels=(1, 2))
    Path("b/checks/broken.jpg").write_text("<html>")
    commands = [
        f"--data {name} --state {name}-state --max-macs-fraction {fraction} --json".split()
        for name, fraction in (("a", 0.25), ("b", 0.125))
    ]
    with subprocess.Popen([*FEDFIT, *join, *commands[0]], stdout=subprocess.PIPE) as other:
        small = json.loads(fedfit(*join, *commands[1]).stdout)
        large = json.loads(other.communicate(timeout=300)[0])
    assert (large["rounds_trained"], small["rounds_trained"]) == (8, 8)
    assert (large["images_skipped"], small["images_skipped"]) == (0, 1)
    status = fedfit_json("status", "cli", env=server.env)
    assert (status["rounds_completed"], status["updates"], status["finished"]) == (8, 16, True)
    assert [large["macs"], small["macs"]] == [rung["macs"] for rung in status["ladder"][2:4]]
    assert large["parameters"] == status["ladder"][2]["parameters"]
    assert re.search(r"cli +fedfit +finished +8 of 8 +2", fedfit("status", env=server.env).stdout)
    assert "8 of 8" in fedfit("status", "cli", env=server.env).stdout

    # It could run the full model, but nobody trained one.
    token = {"FEDFIT_JOIN_TOKEN": created["join_token"] + "\n"}
    late = fedfit_json("join", server.url, "--rounds", 0, "--out", "out/late.onnx", env=token)
    assert (late["rounds_trained"], late["parameters"]) == (0, large["parameters"])

    write_folder(Path("test"), 30, seed=9)
    evaluation = fedfit_json("evaluate", "out/late.onnx", "test")
    assert evaluation["accuracy"] > 0.9
    assert {name: row["images"] for name, row in evaluation["per_class"].items()} == dict.fromkeys(
        CLASSES, 10
    )
    assert re.search(r"\(all\) +30 ", fedfit("evaluate", "out/late.onnx", "test").stdout)

    (answer,) = fedfit_json("predict", "out/late.onnx", "test/checks/9-2.png")
    assert (answer["file"], answer["label"]) == ("test/checks/9-2.png", "checks")
    assert answer["probabilities"][2] > 0.5
    mixed = fedfit(
        "predict", "out/late.onnx", "b/checks/broken.jpg", "test/rows/9-0.png", check=False
    )
    assert (
        "broken.jpg: it is damaged, or none of" in mixed.stderr and "9-0.png: rows" in mixed.stdout
    )


def test_serve_makes_an_admin_token_that_admin_commands_find():
    log = Path("serve.log")
    with (
        log.open("w") as file,
        subprocess.Popen(
            [*FEDFIT, "serve", "--port", "0", "--public-url", "https://fleet.example/"], stderr=file
        ) as serve,
    ):
        try:
            url = eventually(lambda: re.search(r"(http://\S+)\n", log.read_text()))[1]
            printed = fedfit(
                "create", "v1.0", "--classes", "[red]a,b", "--model", "cnn", "--url", url
            ).stdout
            assert "[red]a, b" in fedfit("status", "v1.0", "--url", url).stdout
            busy = fedfit("serve", "--port", url.rpartition(":")[2], check=False)
        finally:
            serve.send_signal(signal.SIGINT)
    assert shlex.split(printed.splitlines()[-1])[:4] == [
        "fedfit",
        "join",
        "https://fleet.example",
        "--token",
    ]
    assert "choose another --port" in busy.stderr
    (token_file,) = Path().rglob("admin-token")
    assert token_file.stat().st_mode & 0o077 == 0
    assert token_file.read_text().strip() not in log.read_text()
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ("status absent", {}, "no federation named 'absent'"),
        ("status ..", {}, "no federation named '..'"),
        ("status", {"FEDFIT_ADMIN_TOKEN": "wrong"}, "does not know that admin token"),
        ("status", {"FEDFIT_ADMIN_TOKEN": ""}, "no admin token"),
        ("status", {"FEDFIT_URL": "127.0.0.1:1"}, "cannot reach .* Start `fedfit serve`"),
        ("create one --classes a", {}, "classes: .*at least 2"),
        ("create one --classes a,b --set epoch=2", {}, "unknown setting 'epoch'"),
        ("join http://127.0.0.1:1 --token é", {}, "printable ASCII"),
        ("predict absent.onnx a.png", {}, "absent.onnx: No such file"),
        ("bench --merge absent.json", {}, "absent.json: No such file"),
    ],
)
def test_a_mistake_gives_one_clear_message(server, arguments, env, message):
    result = fedfit(*arguments.split(), env=server.env | env, check=False)
    assert re.search(message, result.stderr.splitlines()[-1]) and result.stdout == ""
    assert result.returncode == 1


def test_profile_reports_what_this_process_may_use():
    profile = fedfit_json("profile")
    assert (
        profile["cores"] >= 1 and profile["memory_bytes"] >= profile["available_memory_bytes"] > 0
    )
    assert f"(bound by {profile['cores_bound_by']})" in fedfit("profile").stdout


def test_join_writes_its_model_when_it_is_stopped_or_offline(server, monkeypatch):
    write_folder(Path("photos"), 30)
    flags = ["--data", "photos", "--max-macs-fraction", "0.04", "--out", "model.onnx"]
    command = [*FEDFIT, "join", server.url, "--token", server.create()["join_token"], *flags]
    command += ["--engine", "onnx"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as join:
        next(line for line in join.stderr if line.startswith("round 3:"))
        assert Path("model.onnx").exists()
        join.terminate()
        assert "Wrote the model in use" in join.communicate()[1]
    assert join.returncode == 128 + signal.SIGTERM
    assert Predictor("model.onnx").info.trained
    offline = fedfit("join", "127.0.0.1:1", "--rounds", 0, "--out", "again.onnx", check=False)
    assert "cannot reach" in offline.stderr
    assert Path("again.onnx").read_bytes() == Path("model.onnx").read_bytes()
    too_small = fedfit("join", server.url, "--rounds", 0, "--max-file-bytes", 9, check=False)
    assert re.search(r"would is --max-file-bytes \d+$", too_small.stderr)
    assert "take it off" in fedfit("join", f"{server.url}/v1", "--rounds", 0, check=False).stderr
