"""Read settings as people type them: lists, `--set KEY=VALUE`, and TOML files."""

import ast
import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from fedfit_core.support.errors import InputError
from fedfit_core.support.files import read_text

_MOST_TOML_BYTES = 2**20


def listed(given: object) -> list[str]:
    """From a file's list, or from text with commas, or from a list as JSON or Python writes it."""
    if isinstance(given, list):
        return list(map(str, given))
    text = str(given)
    if not (found := re.fullmatch(r"\s*\[([^\[\]]*)\]\s*", text)):
        return [part.strip() for part in text.split(",") if part.strip()]
    try:
        return [str(value).strip() for value in ast.literal_eval(text.strip())]
    except (ValueError, SyntaxError):
        # A shell has taken the quotation marks.
        return listed(found[1])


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
