import errno
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from edge_sdk import FormatError, StateError
from edge_sdk.state.folder import StateFolder
from edge_sdk.state.saved import Kept

STATE = Path("state")


def test_a_second_user_of_a_folder_is_refused_until_the_first_closes():
    script = "from edge_sdk import Device; Device('localhost', state_dir='state')"
    with closing(StateFolder(STATE)):
        with pytest.raises(StateError, match="in use"):
            StateFolder(STATE)
        other = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert "is in use" in other.stderr
    StateFolder(STATE).close()


def test_a_commit_is_private_and_drops_the_files_that_it_no_longer_names():
    with closing(StateFolder(STATE)) as state:
        for content in (b"old", b"new"):
            state.commit(kept=Kept(memory=state.write_blob(content, ".bin")))
    with closing(StateFolder(STATE)) as state:
        assert state.read_blob(state.saved.kept.memory) == b"new"
    assert len(list(STATE.glob("blobs/*"))) == 1
    assert (STATE / "state.json").stat().st_mode & 0o077 == 0


def test_a_full_disk_is_named_and_leaves_the_old_state_whole(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with closing(StateFolder(STATE)) as state:
        state.commit(rounds_trained=1, kept=Kept(memory=state.write_blob(b"old", ".bin")))
        files, blob = set(STATE.rglob("*")), state.write_blob(b"new", ".bin")
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(StateError, match="the disk is full"):
            state.commit(rounds_trained=2, kept=Kept(memory=blob))
        assert state.saved.rounds_trained == 1 and set(STATE.rglob("*")) == files
    with closing(StateFolder(STATE)) as state:
        assert state.read_blob(state.saved.kept.memory) == b"old"


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "damaged"), ('{"format": 1}', "key: Field required"), ('{"format": 2}', "upgrade")],
)
def test_a_state_that_cannot_be_read_is_refused_untouched(content, message):
    STATE.mkdir()
    (STATE / "state.json").write_text(content)
    for _ in range(2):  # The first failure must release the lock.
        with pytest.raises(FormatError, match=message):
            StateFolder(STATE)
    assert (STATE / "state.json").read_text() == content
