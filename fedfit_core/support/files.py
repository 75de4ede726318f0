"""Text and paths as people save and type them."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from fedfit_core.support.errors import InputError, blaming

# Given every code page, a few accents in a short file would be read as another script.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_ON_DISK = "/var/tmp"
_END_OF_FILE = "\x1a"


def read_text(path: Path, most_bytes: int, raises: type[InputError] = InputError) -> str:
    with blaming(f"cannot read {path}", OSError, raises=raises), path.open("rb") as file:
        data = file.read(min(most_bytes, path.stat().st_size or most_bytes) + 1)
    if len(data) > most_bytes:
        raise raises(f"{path} is over the limit of {most_bytes // 2**20} MiB")
    if (encoding := encoding_of(data)) is None:
        raise raises(f"{path} is not text; save it as plain text or CSV")
    text = data.decode(encoding, "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip(_END_OF_FILE)


def encoding_of(data: bytes) -> str | None:
    """None if it is not text."""
    import chardet

    sample = data.rstrip(_END_OF_FILE.encode())
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=max(1, len(sample)))
    return found["encoding"]


def expanded(path: str | os.PathLike[str]) -> Path:
    """As a shell would: `~name` stays as it is if there is no such user, where pathlib raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def sync_to_drive(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, `fsync` stops at the drive's cache. Some network drives can do no more.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def keep_temporary_files_on_disk() -> None:
    """On Debian 13 and others, /tmp is memory. A folder that the user has named stays."""
    if sys.platform == "linux" and "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK):
        tempfile.tempdir = _ON_DISK
