"""The demo's child processes."""

import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from fedfit.admin.client import Admin
from fedfit_core.support.errors import FedfitError


class Children:
    """Ends every process that it started, and theirs, when the block ends."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        workers = []
        for process in self._processes.values():
            if process.poll() is None:
                with suppress(psutil.Error):
                    workers += psutil.Process(process.pid).children(recursive=True)
        # Workers first, while their parents are still there to collect them.
        for worker in workers:
            with suppress(psutil.Error):
                worker.kill()
        psutil.wait_procs(workers, timeout=0.3)
        for process in self._processes.values():
            process.kill()
            process.communicate()

    def start(self, name: str, arguments: list[object], tokens: Mapping[str, str]) -> None:
        """Tokens go in the environment, as any user can list a process's arguments."""
        # Settings for the user's real coordinator must not reach these.
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith("FEDFIT_")
        }
        with (self._logs / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedfit.demo.child", *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**inherited, **tokens},
            )

    def log(self, name: str) -> str:
        return (self._logs / f"{name}.log").read_text(errors="replace")

    def running(self) -> set[str]:
        """Raises if any has failed."""
        for name, process in self._processes.items():
            if process.poll():
                last_words = self.log(name).strip().rpartition("\n")[2]
                raise FedfitError(f"the demo's {name} failed ({process.returncode}): {last_words}")
        return {name for name, process in self._processes.items() if process.returncode is None}


class LocalCoordinator:
    """`fedfit serve` on a free loopback port, with a token and a database of its own."""

    def __init__(self, children: Children, folder: Path) -> None:
        self._token = secrets.token_hex(32)
        arguments: list[object] = ["serve", "--port", 0, "--db", folder / "coordinator.db"]
        children.start("coordinator", arguments, {"FEDFIT_ADMIN_TOKEN": self._token})
        while not (found := re.search(r" at (http://\S+)\s", children.log("coordinator"))):
            children.running()
            time.sleep(0.05)
        self.url = found[1]
        self.admin = Admin(self.url, token=self._token)

    def dashboard_url(self, federation: str) -> str:
        """A browser keeps what follows the # to itself."""
        return f"{self.url}/#/{federation}?token={self._token}"
