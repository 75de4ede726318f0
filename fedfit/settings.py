"""Read settings as people type them: `--set KEY=VALUE`, and TOML files."""

import json
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from fedfit_core.support.errors import InputError
from fedfit_core.support.files import read_text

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
    # Text that was copied from a web page has no-break spaces.
    text = read_text(path, _MOST_TOML_BYTES).replace("\xa0", " ")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
