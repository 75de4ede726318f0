"""The command line, and real coordinator processes."""

import io
import itertools
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import patch

import httpx
import psutil

from fedfit import cli
from tests.support.forking import ForkedCommand, can_fork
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
    """Run a command in this process. It must succeed, or with `check=False` fail.

    It gets a process of its own where it could not do without: on a second thread, or with
    variables other than fedfit's, which Python and libraries read only as they load.
    """
    env = env or {}
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or not all(name.startswith("FEDFIT_") for name in env):
        return fedfit_process(*arguments, env=env, check=check)
    words = list(map(str, arguments))
    with _as_a_new_process(env) as streams:
        try:
            status = cli.main(words)
        except SystemExit as ending:
            status = ending.code or 0
    stdout, stderr = (stream.buffer.getvalue().decode() for stream in streams)
    return _checked(subprocess.CompletedProcess(words, status, stdout, stderr), check)


def fedfit_process(*arguments, env=None, check=True):
    command, env = [*FEDFIT, *map(str, arguments)], os.environ | (env or {})
    return _checked(
        subprocess.run(command, capture_output=True, text=True, env=env, timeout=400), check
    )


def _checked(result, must_succeed):
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == must_succeed, result.stderr
    return result


@contextmanager
def _as_a_new_process(env):
    """Yields its standard output and error, and undoes what a command sets for its process."""
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace", write_through=True)
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(_restore_log_levels, {logger: logger.level for logger in _loggers()})
        stack.enter_context(patch.object(logging.root, "handlers", []))
        stack.enter_context(patch.object(tempfile, "tempdir", tempfile.tempdir))
        stack.enter_context(patch.dict(os.environ, env))
        stack.enter_context(patch.multiple(sys, stdin=io.StringIO(), stdout=stdout, stderr=stderr))
        yield stdout, stderr


def _loggers():
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _restore_log_levels(levels):
    for logger in _loggers():
        # A library that was first imported meanwhile keeps the level that it chose.
        is_ours = logger.name.startswith(("fedfit", "edge_sdk"))
        level = levels.get(logger, logging.NOTSET if is_ours else logger.level)
        if logger.level != level:
            logger.setLevel(level)


def fedfit_json(*arguments, env=None):
    return json.loads(fedfit(*arguments, "--json", env=env).stdout)


class RunningCoordinator:
    """`fedfit serve` in a process of its own. With `python`, that is a new one and never a fork."""

    may_fork = False
    """Tests set it. Benchmarks do not, as they read the process's memory."""

    def __init__(
        self,
        folder,
        admin_token=ADMIN_TOKEN,
        location=None,
        name="coordinator",
        flags=(),
        python=None,
    ):
        self._python = python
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
        words = ["serve", *map(str, flags)]
        env = os.environ | {"FEDFIT_ADMIN_TOKEN": self.admin_token}
        with self.log.open("w") as log:
            if self.may_fork and can_fork() and not self._python:
                self.process = ForkedCommand(words, self.log, env)
            else:
                command = [self._python or sys.executable, *FEDFIT[1:], *words]
                self.process = subprocess.Popen(command, stderr=log, env=env)
        address = re.compile(r'https?://127.0.0.1:(\d+)(?=[\n"])')
        eventually(lambda: address.search(self.log.read_text()) or self.process.poll() is not None)
        found = address.search(self.log.read_text())
        assert found, f"the coordinator did not start: {self.log.read_text()}"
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
