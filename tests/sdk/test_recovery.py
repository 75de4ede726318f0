"""A device finds its way back after something has changed under it."""

import shutil
from pathlib import Path

import pytest

from edge_sdk import StateError
from tests.support.server import RunningCoordinator, fedfit

pytestmark = pytest.mark.usefixtures("state_here")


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
