"""Read settings as people type them: `--set KEY=VALUE`, and TOML files."""

import json
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from fedfit.arguments.common import listed
from fedfit_core.errors import InputError
from fedfit_core.federation import NewFederation
from fedfit_core.text_files import read_text

_MOST_TOML_BYTES = 2**20
_MODEL_KEYS = {"weights", "calibration", "pretrained", "freeze", "batch_norm", "mean", "std"}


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


def read_federation_file(path: Path) -> dict[str, Any]:
    """The flags of `create` as keys, and the method's under `[settings]`."""
    values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    for key in ("classes", "sizes", "freeze", "mean", "std"):
        if isinstance(values.get(key), str):
            values[key] = listed(values[key])
    for key, kind, noun in (
        *((key, str, "text") for key in ("name", "weights", "calibration")),
        ("settings", dict, "a table"),
    ):
        if key in values and not isinstance(values[key], kind):
            raise InputError(f"{path}: {key} must be {noun}")
    if unknown := values.keys() - NewFederation.model_fields.keys() - _MODEL_KEYS:
        raise InputError(f"{path}: unknown key {min(unknown)[:100]!r}")
    # Paths start at the file. Weights that are not there may be a name on Hugging Face.
    for key in values.keys() & {"calibration", "weights"}:
        beside = path.parent / os.path.expanduser(values[key])  # noqa: PTH111
        if key == "calibration" or os.path.exists(beside):  # noqa: PTH110
            values[key] = beside
    return values
