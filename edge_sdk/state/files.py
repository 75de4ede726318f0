"""Write files so that a crash or a full disk leaves the old content whole."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedfit_core.support.errors import FedfitError, StateError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Give a failure to write `path` a message that names the cause."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FedfitError):
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StateError(f"the disk is full: free some space to write {path}") from error
        raise StateError(f"cannot write {path}: {error.strerror or error}") from error


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    partial = path.parent / f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}"
    mode = 0o600 if private else 0o666
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut. Windows cannot open a folder, and need not."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
