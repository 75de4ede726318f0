"""The state folder. One JSON file names all others that count, so a change is a single rename."""

import json
import secrets
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from edge_sdk.state.files import PARTIAL_SUFFIX, write_atomically, writing
from edge_sdk.status import RoundReport
from fedfit_core.messages.protocol import Enrolment, NewRun
from fedfit_core.support.errors import FormatError, StateError
from fedfit_core.support.files import expanded
from fedfit_core.support.records import OpenRecord, validating
from fedfit_export import ModelInfo

FORMAT = 1


class SavedModel(OpenRecord):
    file: str
    info: ModelInfo
    fits: dict[str, float]
    """The serving limits that it was last found to meet."""
    lean: float | None = None
    accuracy: float | None = None
    images: int = 0
    """That accuracy was measured on so many, before the head was fitted to them."""


class Kept(OpenRecord):
    """The files that one round leaves for the next."""

    memory: str | None = None
    """The method's own."""
    remainder: str | None = None
    """What compression left out of the update."""
    source: str | None = None
    digest: str | None = None
    """Of an update that the coordinator keeps: what it was made from, and how to name it."""


class PendingUpdate(OpenRecord):
    """A trained round that the coordinator has not acknowledged yet."""

    task_id: int
    file: str
    kept: Kept
    report: RoundReport
    seconds_to_spare: float | None
    """Of its lease, when training ended. None if it began too late for that to say anything."""


class Saved(OpenRecord):
    format: int = FORMAT
    key: str
    join_token_hash: str | None = None
    enrolment: Enrolment | None = None
    run: NewRun | None = None
    run_confirmed: bool = False
    rounds_trained: int = 0
    model: SavedModel | None = None
    kept: Kept = Kept()
    pending: PendingUpdate | None = None
    rollback_version: int = 0
    """The last rollback that it has followed."""

    def files(self) -> set[str | None]:
        names = {self.kept.memory, self.kept.remainder, self.model.file if self.model else None}
        if self.pending:
            names |= {self.pending.file, self.pending.kept.memory, self.pending.kept.remainder}
        return names


class StateFolder:
    """Holds the folder's lock until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = expanded(path).absolute()
        self.added_images = self.path / "added-images"
        self.given_images = self.path / "given-images.npz"
        self.image_cache = self.path / "image-cache"
        self.measurements = self.path / "measurements.json"
        self.worker_log = self.path / "worker.log"
        self._index = self.path / "state.json"
        self._blobs = self.path / "blobs"
        self._swap = threading.Lock()
        self._lock = FileLock(self.path / "lock", blocking=False, thread_local=False)
        with writing(self.path):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise StateError(
                    f"the state folder {self.path} is in use; each device needs one of its own"
                ) from None
        try:
            self.saved = self._load()
        except BaseException:
            self.close()
            raise

    def commit(self, **changes: Any) -> None:
        """Save changes to `saved`, and delete the files that it no longer names."""
        saved = self.saved.model_copy(update=changes)
        try:
            write_atomically(self._index, saved.model_dump_json(indent=1).encode(), private=True)
            self.saved = saved
        finally:
            self._sweep()

    def write_blob(self, data: bytes, suffix: str) -> str:
        """The file stays only if the next commit names it."""
        name = secrets.token_hex(8) + suffix
        write_atomically(self._blobs / name, data)
        return name

    def read_blob(self, name: str) -> bytes:
        try:
            return (self._blobs / name).read_bytes()
        except OSError as error:
            raise StateError(f"cannot read {self._blobs / name}: {error.strerror}") from error

    def read_model(self) -> bytes | None:
        """Safe while another thread commits a new model."""
        with self._swap:
            model = self.saved.model
            return self.read_blob(model.file) if model else None

    def model_bytes(self) -> int:
        model = self.saved.model
        return (self._blobs / model.file).stat().st_size if model else 0

    def close(self) -> None:
        self._lock.release()

    def _sweep(self) -> None:
        named = self.saved.files()
        stale = [file for file in self._blobs.glob("*") if file.name not in named]
        with self._swap:
            for file in [*stale, *self.path.glob(f".*{PARTIAL_SUFFIX}")]:
                with suppress(OSError):
                    file.unlink()

    def _load(self) -> Saved:
        try:
            content = json.loads(self._index.read_bytes())
            version = content["format"]
        except FileNotFoundError:
            return Saved(key=secrets.token_urlsafe(32))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{self._index} is damaged or not fedfit's ({error})") from error
        if version != FORMAT:
            raise FormatError(f"{self._index} has format {version}: upgrade fedfit to read it")
        with validating(f"{self._index} is damaged", FormatError):
            saved = Saved.model_validate(content)
        if saved.model and not (self._blobs / saved.model.file).exists():
            return saved.model_copy(update={"model": None})
        return saved
