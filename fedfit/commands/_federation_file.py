"""A federation's settings in TOML: the flags of `create` as keys, and the method's as a table."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from fedfit.commands._command import is_switch
from fedfit.models.choice import PRESETS, ModelChoice
from fedfit.settings import listed, read_toml
from fedfit_core.options import FederationOptions
from fedfit_core.support.errors import InputError
from fedfit_core.support.files import expanded
from fedfit_core.support.records import StrictRecord

ConfigFile = Annotated[
    Path | None, Field(description="TOML, with the flags' names as keys. A flag wins over its key")
]
Preset: TypeAlias = Literal[tuple(PRESETS)]  # type: ignore[valid-type]


class ModelOptions(ModelChoice):
    preset: Preset | None = Field(None, description="A pre-trained network, and settings for it")
    calibration: Path | None = Field(None, description="Photos to rank channels on; not uploaded")


class Removals(StrictRecord):
    """Neither TOML nor a flag can say None."""

    no_end: bool = Field(False, description="Remove --rounds")
    every_device: bool = Field(False, description="Remove --updates-per-round")


_REMOVED = {"no_end": "rounds", "every_device": "updates_per_round"}
_FIELDS = FederationOptions.model_fields | ModelOptions.model_fields | Removals.model_fields


def read_federation_file(path: Path) -> dict[str, Any]:
    written = read_toml(path)
    try:
        values = {key: _checked(key, value) for key, value in _with_underscores(written).items()}
        values = with_removals(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    # Paths start at the file. Weights that are not there may be a name on Hugging Face.
    if len(classes := listed(values.get("classes", ""))) == 1:
        values["classes"] = [str(path.parent / expanded(classes[0]))]
    for key in ("calibration", "weights", "teacher_weights"):
        if isinstance(values.get(key), str):
            beside = path.parent / expanded(values[key])
            if key == "calibration" or os.path.exists(beside):  # noqa: PTH110
                values[key] = str(beside)
    return values


def with_removals(values: dict[str, Any]) -> dict[str, Any]:
    result = {key: value for key, value in values.items() if key not in _REMOVED}
    for switch, key in _REMOVED.items():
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
    """Only for what the models would miss, or could not advise on."""
    from fedfit_core.methods import TrainingSettings

    if key not in _FIELDS:
        advice = "; it belongs under [settings]" if key in TrainingSettings.model_fields else ""
        raise InputError(f"unknown key {key[:100]!r}{advice}")
    if isinstance(value, bool) != (is_bool := is_switch(_FIELDS[key])):
        raise InputError(f"{key} {'must' if is_bool else 'cannot'} be true or false")
    if key != "settings":
        return value
    if not isinstance(value, dict):
        raise InputError("settings must be a table")
    if misplaced := (settings := _with_underscores(value)).keys() & _FIELDS:
        raise InputError(f"{min(misplaced)} belongs above [settings]")
    return settings
