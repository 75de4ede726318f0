"""A federation's settings in TOML: the flags of `create` as keys, and the method's as a table."""

import os
from pathlib import Path
from typing import Any

from fedfit.arguments.common import listed
from fedfit.settings import read_toml
from fedfit_core.creation import NewFederation
from fedfit_core.methods import TrainingSettings
from fedfit_core.support.errors import InputError
from fedfit_core.support.files import expanded

_LISTS = {"classes", "sizes", "freeze", "mean", "std", "columns"}
_TEXTS = {"name", "preset", "model", "weights", "calibration", "resize", "input"}
_SWITCHES = {"asynchronous", "secure_aggregation", "pretrained", "no_end", "every_device"}
_KEYS = NewFederation.model_fields.keys() | _LISTS | _TEXTS | _SWITCHES | {"batch_norm"}

UNSETTERS = {"no_end": "rounds", "every_device": "updates_per_round"}
"""Neither TOML nor a flag can say None."""


def read_federation_file(path: Path) -> dict[str, Any]:
    written = read_toml(path)
    try:
        values = {key: _checked(key, value) for key, value in _with_underscores(written).items()}
        values = with_unset_keys(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if len(classes := values.get("classes", ())) == 1:
        values["classes"] = [str(path.parent / expanded(classes[0]))]
    # Paths start at the file. Weights that are not there may be a name on Hugging Face.
    for key in values.keys() & {"calibration", "weights"}:
        beside = path.parent / expanded(values[key])
        if key == "calibration" or os.path.exists(beside):  # noqa: PTH110
            values[key] = beside
    return values


def with_unset_keys(values: dict[str, Any]) -> dict[str, Any]:
    result = {key: value for key, value in values.items() if key not in UNSETTERS}
    for switch, key in UNSETTERS.items():
        if values.get(switch):
            if key in values:
                raise InputError(f"give {switch} or {key}, not both")
            result[key] = None
    return result


def _with_underscores(table: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for written, value in table.items():
        if (key := written.replace("-", "_")) in result:
            raise InputError(f"{key[:100]} is there twice")
        result[key] = value
    return result


def _checked(key: str, value: Any) -> Any:
    if key not in _KEYS:
        advice = "; it belongs under [settings]" if key in TrainingSettings.model_fields else ""
        raise InputError(f"unknown key {key[:100]!r}{advice}")
    if isinstance(value, bool) != (key in _SWITCHES):
        raise InputError(f"{key} {'must' if key in _SWITCHES else 'cannot'} be true or false")
    if key in _TEXTS and not isinstance(value, str):
        raise InputError(f"{key} must be text")
    if key in _LISTS:
        # As the flag would give them, so that classes may be digits.
        return list(map(str, value)) if isinstance(value, list) else listed(str(value))
    if key != "settings":
        return value
    if not isinstance(value, dict):
        raise InputError("settings must be a table")
    if misplaced := (settings := _with_underscores(value)).keys() & _KEYS:
        raise InputError(f"{min(misplaced)} belongs above [settings]")
    return settings
