"""Real fedfit processes."""

import itertools
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil

from tests.support.images import CLASSES, SIDE

ADMIN_TOKEN = "test-admin-token"
FEDFIT = [sys.executable, "-P", "-m", "fedfit"]

_numbers = itertools.count()


def eventually(condition, seconds=90):
    """The first true value of `condition`. The limit only keeps a failure from hanging."""
    give_up_at = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up_at, "the condition never came true"
        time.sleep(0.02)
    return value


def fedfit(*arguments, env=None, check=True):
    command = [*FEDFIT, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **(env or {})}, timeout=400
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == check, result.stderr
    return result


def fedfit_json(*arguments, env=None):
    return json.loads(fedfit(*arguments, "--json", env=env).stdout)


class RunningCoordinator:
    def __init__(
        self,
        folder,
        admin_token=ADMIN_TOKEN,
        location=None,
        name="coordinator",
        flags=(),
        python=None,
    ):
        self._fedfit = [python or sys.executable, *FEDFIT[1:]]
        self.database, self.log = folder / "coordinator.db", folder / f"{name}.log"
        self.location, self._flags = location or f"sqlite:///{self.database}", flags
        self.admin_token, self.port = admin_token, 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        flags = ["--db", self.location, "--port", str(self.port), *self._flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*self._fedfit, "serve", *flags],
                stderr=log,
                env={**os.environ, "FEDFIT_ADMIN_TOKEN": self.admin_token},
            )
        address = re.compile(r'https?://127.0.0.1:(\d+)(?=[\n"])')
        found = eventually(lambda: address.search(self.log.read_text()))
        self.port, self.url = int(found[1]), found[0]
        self.env = {"FEDFIT_URL": self.url, "FEDFIT_ADMIN_TOKEN": self.admin_token}

    def kill(self):
        self.process.kill()
        self.process.wait()

    def request(self, method, path, token=ADMIN_TOKEN, **options):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        headers |= options.pop("headers", {})
        with httpx.Client(trust_env=False, verify=False, timeout=60) as client:
            return client.request(method, self.url + path, headers=headers, **options)

    def create(self, **fields):
        body = {"name": f"test{next(_numbers)}", "classes": CLASSES, "image_size": SIDE, **fields}
        response = self.request("POST", "/v1/federations", json=body)
        assert response.status_code == 201, response.text
        return response.json()

    def status(self, federation):
        return self.request("GET", f"/v1/federations/{federation['name']}").json()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def workers_of(pid):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if "edge_sdk.worker" in child.cmdline():
                found.append(child)
    return found
