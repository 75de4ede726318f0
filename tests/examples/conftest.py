import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.support.server import eventually


@pytest.fixture
def without_torch(tmp_path, monkeypatch):
    """For the processes that a test starts: the install that the docs give a device."""
    (hidden := tmp_path / "hidden").mkdir()
    (hidden / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", str(hidden), prepend=os.pathsep)


@pytest.fixture
def url(monkeypatch, without_torch):
    """Of a plain `fedfit serve`, which also makes the admin token."""
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("FEDFIT_PORT", "0")
    log = Path("serve.log")
    with log.open("w") as file, subprocess.Popen(["fedfit", "serve"], stderr=file) as serve:
        try:
            found = eventually(lambda: re.search(r" at (http://\S+)\s", log.read_text()))
            monkeypatch.setenv("FEDFIT_URL", found[1])
            yield found[1]
        finally:
            serve.terminate()
