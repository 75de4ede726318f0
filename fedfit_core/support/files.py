"""Text and paths as people save and type them."""

import codecs
import os
from pathlib import Path

from fedfit_core.support.errors import InputError


def read_text(path: Path, most_bytes: int, raises: type[InputError] = InputError) -> str:
    """UTF-8, with or without a byte order mark; UTF-16; or else Windows' western code page."""
    try:
        with path.open("rb") as file:
            data = file.read(min(most_bytes, path.stat().st_size or most_bytes) + 1)
    except OSError as error:
        raise raises(f"cannot read {path}: {error.strerror}") from error
    if len(data) > most_bytes:
        raise raises(f"{path} is over the limit of {most_bytes // 2**20} MiB")
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def expanded(path: str | os.PathLike[str]) -> Path:
    """As a shell would: `~name` stays as it is if there is no such user, where pathlib raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
