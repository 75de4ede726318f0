"""A run's folder: the live state, and a copy from between two rounds to resume from."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from filelock import FileLock, Timeout

from edge_sdk.files import write_atomically, writing
from fedfit.simulation.history import History
from fedfit_core.errors import FormatError, StateError
from fedfit_core.records import validating

_DATABASE, _DEVICES, _HISTORY = "coordinator.db", "devices", "history.json"


class RunFolder:
    """Holds the folder's lock until `close`."""

    def __init__(self, path: Path) -> None:
        self._path, self._live = path, path / "live"
        self.database, self.devices = self._live / _DATABASE, self._live / _DEVICES
        self._lock = FileLock(path / "lock", blocking=False, thread_local=False)
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise StateError(f"this simulation is running already, in {path}") from None

    def restore(self) -> History | None:
        """Replace the live state with the last checkpoint, or with nothing."""
        saved = self._checkpoints()
        with writing(self._path):
            shutil.rmtree(self._live, ignore_errors=True)
            self.devices.mkdir(parents=True)
            if not saved:
                return None
            shutil.copyfile(saved[-1] / _DATABASE, self.database)
            _share_files(saved[-1] / _DEVICES, self.devices)
        with validating(f"{saved[-1]} is damaged; --fresh starts again", FormatError):
            return History.model_validate_json((saved[-1] / _HISTORY).read_bytes())

    def save(self, history: History) -> None:
        older, folder = self._checkpoints(), self._path / f"round-{history.rounds_completed:07}"
        with writing(self._path):
            shutil.rmtree(folder, ignore_errors=True)
            _share_files(self.devices, folder / _DEVICES)
            try:
                with (
                    closing(sqlite3.connect(self.database)) as live,
                    closing(sqlite3.connect(folder / _DATABASE)) as copy,
                ):
                    live.backup(copy)
            except sqlite3.Error as error:
                raise StateError(f"cannot write {folder}: {error}") from error
        # Last, as it is what makes the folder count.
        write_atomically(folder / _HISTORY, history.model_dump_json().encode())
        for stale in older:
            shutil.rmtree(stale, ignore_errors=True)

    def forget(self) -> None:
        for folder in self._path.glob("round-*"):
            (folder / _HISTORY).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._live, ignore_errors=True)
        self._lock.release()

    def _checkpoints(self) -> list[Path]:
        return sorted(file.parent for file in self._path.glob(f"round-*/{_HISTORY}"))


def _share_files(source: Path, target: Path) -> None:
    """Devices replace their files and never change one, so a hard link is as good as a copy."""

    def link(file: str, name: str) -> None:
        try:
            os.link(file, name)
        except OSError:
            shutil.copyfile(file, name)

    skip = shutil.ignore_patterns("lock")
    shutil.copytree(source, target, ignore=skip, copy_function=link, dirs_exist_ok=True)
