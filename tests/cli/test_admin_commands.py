"""The admin commands, against a real coordinator."""

import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from edge_sdk import Phase, Status
from fedfit.commands import _device, status
from fedfit_export import Predictor
from tests.support.images import write_folder
from tests.support.protocol import RawDevice, encoded
from tests.support.server import eventually, fedfit

pytestmark = pytest.mark.usefixtures("coordinator")


def command(*words):
    out = fedfit(*words).stdout
    return json.loads(out) if "--json" in words else out


def refusal(*words):
    result = fedfit(*words, check=False)
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


def test_a_federations_whole_life(server):
    created = server.create(rounds=1)
    name, device, bad = created["name"], RawDevice(server, created), RawDevice(server, created)
    bad.upload(b"junk"), device.upload(encoded(device.changes))
    eventually(lambda: server.status(created)["finished"])
    assert re.search(r"refused .* not safetensors", command("rounds", name, 1))
    assert re.search(r"^1 .* 1 +1 +0 +0.500", command("rounds", name), re.M)
    assert "1 of 4 rounds" in command("extend", name, 3)
    assert command("pause", name, "--json")["paused"] and "paused" in command("status")
    assert "round 2" in command("resume", name)
    policy = command("set", name, "--no-end", "--clip", 2, "--json")["policy"]
    assert (policy["rounds"], policy["clip"]) == (None, 2)

    command("validation", name, "--data", write_folder(Path("photos"), 9))
    assert "Pinned" in command("pin", name, 1) and "version 2" in command(
        "rollback", name, 0, "--yes"
    )
    eventually(lambda: all(one["accuracy"] for one in command("versions", name, "--json")))
    assert re.search(r"rung 5\s.*rollback to 0\n1 +pinned +1 +\d", command("versions", name), re.S)
    command("download", name, "--version", 1, "--max-file-bytes", 30_000, "--out", "m.onnx")
    assert Predictor("m.onnx").info.version == 1 and Path("m.onnx").stat().st_size <= 30_000
    assert "stays" in command("unpin", name, 1, "--yes") and "no validation" in command(
        "validation", name, "--remove"
    )

    first = command("devices", name, "--json")[0]["id"]
    assert re.search(r"trains rung +4", command("devices", name, "--show", first))
    for words in (("devices", name, "--erase", first), ("delete", name)):
        assert "cannot be undone: add --yes" in refusal(*words)
        command(*words, "--yes")
    assert device.request("GET", "/progress").status_code == 401
    log = command("audit", name, "--limit", 2, "--json")
    assert [entry["action"] for entry in log] == ["delete", "erase device"]
    assert re.search(r"first admin token +\S+ +extend +rounds=4", command("audit", name))


def test_settings_come_from_a_file_and_a_flag_wins():
    text = 'name = "filed"\r\nclasses = [0, 1]\r\nimage-size = 8\r\nrounds = 5\r\nquorum = 2\r\n'
    Path("f.toml").write_text(f"{text}[settings]\r\nflips = true\r\n", encoding="utf-8-sig")
    created = command("create", "--config", "f.toml", "--rounds", 7, "--set", "epochs=2", "--json")
    assert (created["classes"], created["image_shape"], created["rounds"]) == (
        ["0", "1"],
        [8, 8, 3],
        7,
    )
    assert created["settings"]["flips"] and created["settings"]["epochs"] == 2
    assert command("set", "filed", "--config", "f.toml") == "rounds: from 7 to 5\n"
    assert "for another federation" in refusal("set", "other", "--config", "f.toml")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("round = 3", "unknown key 'round'"),
        ("rounds = -3", "rounds: Input should be greater"),
        ("weights = 3", "weights: Input should be a valid string"),
        ("settings = 3", "settings must be a table"),
        ("rounds = true", "rounds cannot be true or false"),
        ("rounds = 3\nno-end = true", "give no_end or rounds, not both"),
        ("image-size = 8\nimage_size = 8", "image_size is there twice"),
        ("learning-rate = 0.1", "belongs under"),
        ("[settings]\nrounds = 3", "rounds belongs above"),
        ("[settings]\nepochs = 2026-01-01", "settings.epochs"),
        ("rounds: 3", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_file_is_named(line, message):
    Path("f.toml").write_text(f'classes = ["a", "b"]\n{line}')
    assert re.search(message, refusal("create", "mistaken", "--config", "f.toml"))


@pytest.mark.parametrize("name", ["", "..", "absent/devices", "a?b", "\udcff"])
def test_a_name_never_becomes_another_path(name):
    assert "no federation named" in refusal("pause", name)


def test_watching_prints_each_change_and_ends_with_the_federation(server, monkeypatch):
    created, looks = server.create(rounds=1), itertools.count()

    def between_looks(_):
        if next(looks) == 1:
            device = RawDevice(server, created)
            device.upload(encoded(device.changes))
            eventually(lambda: server.status(created)["finished"])

    monkeypatch.setattr(status, "time", SimpleNamespace(sleep=between_looks))
    lines = fedfit("status", created["name"], "--watch", "--json").stdout.splitlines()
    seen = [(one["rounds_completed"], one["finished"]) for one in map(json.loads, lines)]
    assert seen == [(0, False), (1, True)]


def test_a_folder_names_the_classes_and_is_predicted_whole():
    photos = write_folder(Path("photos"), 4)
    Path("photos/empty").mkdir()
    created = command("create", "from-folder", "--classes", photos, "--model", "cnn", "--json")
    assert created["classes"] == ["checks", "columns", "rows"]
    command("download", "from-folder", "--out", "m.onnx")
    result = fedfit("predict", "m.onnx", "photos/empty", ".", "--json", check=False)
    assert "cannot read photos/empty" in result.stderr
    files = [answer["file"] for answer in json.loads(result.stdout)]
    assert list(map(Path, files)) == sorted(photos.rglob("*.png"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("{https} --token x", "does not speak TLS: try http://"),
        ("{url} --token admin_x", "takes the join token, and was given the admin token"),
        ("{url} --token JOIN_TOKEN", "fedfit token create join"),
        ("{url} --token {token} --data all", r"one level down: give a path such as .*all.amazon"),
        ("{url} --token {token} --data stray", "unknown class 'old'"),
        ("{url} --out model.pt", "as .onnx or .safetensors, not as .pt"),
    ],
)
def test_a_newcomers_mistake_in_joining_says_what_to_do(server, monkeypatch, flags, message):
    for folder in ("all/amazon", "all/webcam", "stray", "stray/old"):
        write_folder(Path(folder), 3)
    token, https = server.create()["join_token"], server.url.replace("http", "https")
    assert re.search(
        message,
        refusal(
            "join", *flags.format(url=server.url, https=https, token=token).split(), "--rounds", 0
        ),
    )


def test_a_log_shows_the_start_and_only_the_waits_that_last(monkeypatch):
    lines, line = [], _device.StatusLine(print)
    monkeypatch.setattr(_device, "note", lines.append)
    line(Status(Phase.WAITING, "briefly", 0, None)), line(Status(Phase.TRAINING, "one", 0, None))
    line(Status(Phase.TRAINING, "two", 0, None))
    monkeypatch.setattr(_device, "_NOTABLE_WAIT_SECONDS", 0.01)
    line(Status(Phase.WAITING, "for more devices", 0, None))
    assert eventually(lambda: lines[1:]) == ["waiting: for more devices"]
    assert lines[0] == "training: one"


def test_evaluate_counts_the_files_that_it_cannot_use(server):
    command("download", server.create()["name"], "--out", "m.onnx")
    photos = write_folder(Path("photos"), 6)
    (photos / "rows/broken.png").write_text("<html>")
    (photos / "loose.png").write_bytes((photos / "rows/0-0.png").read_bytes())
    result = command("evaluate", "m.onnx", photos, "--json")
    assert (result["images"], result["images_skipped"]) == (6, 2)


def test_classes_lists_former_names_and_removed_classes(server):
    name = server.create()["name"]
    command("classes", name, "--rename", "rows=stripes", "--remove", "checks", "--yes")
    assert re.search(r"stripes +rows\n.*checks +removed", command("classes", name), re.S)
