"""The real code of each release, as a device of this release's coordinator."""

import json
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from edge_sdk import Device, RefusedError
from fedfit import Admin
from tests.support.images import CLASSES, write_folder
from tests.support.protocol import enrol, enrolment_request
from tests.support.released import RELEASED_METHODS, run_released
from tests.support.server import eventually, fedfit

PREDICT = """
import sys
from edge_sdk import Device
with Device(sys.argv[1]) as device:
    print(device.predict(sys.argv[2]).label)
"""


def require(server, federation, *features):
    """As a later release's federation would."""
    with closing(sqlite3.connect(server.database, timeout=30)) as database, database:
        change = "UPDATE federations SET required_features = ? WHERE name = ?"
        database.execute(change, (json.dumps(features), federation["name"]))


def join(server, federation, *flags):
    return (
        "join",
        server.url,
        "--token",
        federation["join_token"],
        "--max-macs-fraction",
        0.04,
        *flags,
    )


@pytest.mark.parametrize("method", RELEASED_METHODS)
def test_it_trains_in_every_federation_that_it_could(server, released, method):
    federation = server.create(method=method, rounds=2, settings={"min_steps": 2})
    command = join(server, federation, "--data", write_folder(Path("photos"), 30), "--json")
    joined = json.loads(fedfit(*command, env=released).stdout)
    assert (joined["rounds_trained"], joined["trained"]) == (2, True)
    assert server.status(federation)["required_features"] == []


def test_it_is_refused_at_enrolment_and_leaves_no_trace(server, released):
    require(server, federation := server.create(), "time travel")
    refusal = fedfit(*join(server, federation, "--rounds", 0), env=released, check=False).stderr
    assert "upgrade fedfit on this device: the federation needs time travel" in refusal
    assert server.status(federation)["devices"] == 0


def test_it_is_refused_in_the_middle_of_a_run_and_keeps_predicting(server, released):
    federation, photos = server.create(), write_folder(Path("photos"), 30)
    command = ["-m", "fedfit", *join(server, federation, "--data", photos)]
    with run_released(released, *command, stderr=subprocess.PIPE) as device:
        eventually(lambda: server.status(federation)["rounds_completed"])
        changed = fedfit("classes", federation["name"], "--add", "dots", "--yes", env=server.env)
        assert "too old to follow: 1 of 1" in changed.stderr
        assert "upgrade fedfit" in device.communicate(timeout=90)[1].splitlines()[-1]
    assert "upgrade fedfit" in fedfit(*join(server, federation), env=released, check=False).stderr
    photo = next(photos.rglob("*.png"))
    with run_released(released, "-c", PREDICT, server.url, photo, stdout=subprocess.PIPE) as app:
        assert app.communicate()[0].strip() in CLASSES
    with Device(server.url) as upgraded:
        assert upgraded.train(photos, rounds=1).model.classes == (*CLASSES, "dots")


def test_an_upgraded_device_carries_on_and_a_downgraded_one_is_refused(
    server, released, monkeypatch
):
    federation = server.create()
    fedfit(*join(server, federation, "--rounds", 0), env=released)
    require(server, federation, "time travel")
    (listed,) = Admin(server.url, token=server.admin_token).devices(federation["name"])
    assert listed.reason == "its SDK needs an upgrade"
    with Device(server.url) as device:
        with pytest.raises(RefusedError, match="upgrade fedfit") as refusal:
            device.train(rounds=0)
        assert refusal.value.code == "upgrade_required"
        monkeypatch.setattr("edge_sdk.run.enrolment.FEATURES", ("time travel",))
        assert device.train(rounds=0).model.version == 0
    assert server.status(federation)["devices"] == 1
    refusal = fedfit(*join(server, federation, "--rounds", 0), env=released, check=False).stderr
    assert "upgrade fedfit" in refusal


def test_every_device_route_checks_the_features(server):
    federation = server.create()
    token = enrol(server, federation, enrolment_request(features=("a",))).json()["device_token"]
    require(server, federation, "a", "b")
    paths = server.request("GET", "/openapi.json").json()["paths"]
    routes = [(verb, path) for path in paths for verb in paths[path] if "/device/" in path]
    run = {"number": 1, "key": "k" * 32, "previous": None, "features": ["a"]}
    for verb, path in routes:
        if not path.endswith("enrolment"):
            answer = server.request(
                verb, path.format(task_id=1, digest="1-00000000", phase="share"), token, json=run
            )
            assert (answer.status_code, answer.json()["code"]) == (403, "upgrade_required"), path
    assert len(routes) >= 9
