"""A device finds its way back after something has changed under it."""

import json
import shutil
from pathlib import Path

import pytest

from edge_sdk import StateError
from tests.support.proxy import FlakyProxy
from tests.support.server import RunningCoordinator, fedfit


def test_a_device_enrols_again_after_a_restore_from_before_it_joined(tmp_path, open_device):
    with RunningCoordinator(tmp_path) as own:
        federation = own.create()
        fedfit("backup", "early.db", "--db", own.location)
        device = open_device(federation, url=own.url)
        device.train(rounds=0)
        fedfit("restore", "early.db", "--db", own.location, "--replace")
        assert own.status(federation)["devices"] == 0
        device.train(rounds=0)
        assert own.status(federation)["devices"] == 1


def test_a_copy_whose_join_token_is_used_up_asks_for_another(server, open_device):
    federation = server.create(join_token_uses=1)
    with open_device(federation) as original:
        original.train(rounds=0)
        shutil.copytree("fedfit-state", "copy")
        original.train(rounds=0)
    with open_device(state_dir="copy") as copy, pytest.raises(StateError, match="a join token"):
        copy.train(rounds=0)
    request = {"role": "join", "federation": federation["name"]}
    token = server.request("POST", "/v1/tokens", json=request).json()["token"]
    open_device({"join_token": token}, state_dir=Path("copy")).train(rounds=0)
    assert server.status(federation)["devices"] == 2


def test_a_device_far_back_in_the_queue_stays_away_as_long_as_it_is_told(
    server, open_device, photos
):
    progress = {"version": 0, "rounds_completed": 0, "finished": False, "closing_soon": False}
    progress |= {"deadline_seconds": 300, "waiting_for": "a crowd"}
    answers = [
        (200, {}, json.dumps({"task": None, "progress": progress, "retry_after": 1}).encode())
    ]

    def turn_away_once(_, path):
        return answers.pop() if answers and path.partition("?")[0].endswith("/tasks") else None

    with FlakyProxy(server, turn_away_once) as proxy:
        assert (
            open_device(server.create(), url=proxy.url).train(photos, rounds=1).rounds_trained == 1
        )
    first, second = (
        moment for _, path, moment in proxy.seen if path.partition("?")[0].endswith("/tasks")
    )
    assert second - first >= 1
