"""Read settings as people type them: `--set KEY=VALUE`, and TOML files."""

import codecs
import json
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from fedfit_core.errors import InputError

_MOST_TOML_BYTES = 2**20


def parse_settings(assignments: Iterable[str]) -> dict[str, JsonValue]:
    settings: dict[str, JsonValue] = {}
    for text in assignments:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {text!r}")
        try:
            settings[key.strip()] = json.loads(value)
        except ValueError:
            settings[key.strip()] = value.strip()
    return settings


def read_toml(path: Path) -> dict[str, Any]:
    """Windows editors add a byte order mark, and PowerShell writes UTF-16."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_TOML_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > _MOST_TOML_BYTES:
        raise InputError(f"{path} is over 1 MiB, which is too large for a settings file")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
