"""The base of every command. pydantic-settings makes a flag of each of its fields."""

import argparse
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    StrictBool,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, CliSettingsSource, SettingsConfigDict

from fedfit.settings import listed
from fedfit.terminal import say, say_json
from fedfit_core.support.errors import InputError
from fedfit_core.support.records import describe_mistakes

Result = TypeVar("Result")

Names = Annotated[list[str], AfterValidator(lambda texts: [n for t in texts for n in listed(t)])]
"""For a flag that takes commas and may also be repeated."""
Authority = Annotated[
    Path | None, Field(description="The only certificate authority to trust (FEDFIT_CA_FILE)")
]
PlainHttp = Annotated[
    bool, Field(description="Allow plain HTTP beyond loopback (FEDFIT_PLAIN_HTTP)")
]
Assignments = Annotated[
    list[str], Field(alias="set", description="A method's setting, as KEY=VALUE; repeat it")
]

_PLACEHOLDERS = {"int": "N", "float": "F", "Path": "PATH"}
_EMPTY_DEFAULT = re.compile(r" ?\(default(: (null|False|True|\(\)|\[\]|)| factory: \S+)\)")


class Command(BaseSettings):
    """A tuple is typed with commas, a list by repeating its flag, and a dict only in a file.

    A switch that is on by default becomes `--no-NAME`, and `bool | None` gives both forms.
    With an `env_prefix`, each field has an environment variable as well.
    """

    # Any, as commands also derive from plain models, whose configuration has another type.
    model_config: ClassVar[Any] = SettingsConfigDict(
        cli_kebab_case=True,
        cli_implicit_flags="toggle",
        cli_enforce_required=True,
        cli_hide_none_type=True,
        allow_inf_nan=False,
        validate_default=False,
        defer_build=True,
    )
    groups: ClassVar[Mapping[str, type[BaseModel]]] = {}
    """Headings in the help, each for the fields of one base class."""

    def run(self) -> int | None:
        """Returns the exit status, unless that is 0."""
        raise NotImplementedError

    def given(self, *models: type[BaseModel]) -> dict[str, Any]:
        """Those fields of these base classes that the user has set."""
        keys = (key for model in models for key in model.model_fields)
        return {key: getattr(self, key) for key in keys if key in self.model_fields_set}

    def allow_only_one(self, *keys: str, required: bool = False) -> None:
        if (count := len(self.model_fields_set & set(keys))) > 1 or (required and not count):
            raise argparse.ArgumentError(None, f"give one of --{', --'.join(keys)}")

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        fields = {field.alias or key: key for key, field in cls.model_fields.items()}
        places = {
            key: group
            for title, model in cls.groups.items()
            for group in [parser.add_argument_group(title)]
            for key in model.model_fields
        }

        def add(_: object, *names: str, **options: Any) -> None:
            key = fields[options.get("dest", names[0])]
            if get_origin((field := cls.model_fields[key]).annotation) is not dict:
                place = places.get(key, parser) if "dest" in options else parser
                place.add_argument(*names, **_tidied(options, field))

        CliSettingsSource(cls, root_parser=parser, add_argument_method=add)

    @classmethod
    def from_flags(cls, flags: dict[str, Any], parser: argparse.ArgumentParser) -> Self:
        """A mistake in a flag or a variable is the parser's to report, with exit status 2."""
        try:
            return cls(**flags)
        except argparse.ArgumentError as error:
            parser.error(str(error))
        except ValidationError as error:
            first = error.errors()[0]
            key, prefix = str(next(iter(first["loc"]), "")), cls.model_config["env_prefix"]
            reason = describe_mistakes([{**first, "loc": ()}])
            if key in flags:
                flag = f"--{key.replace('_', '-')}"
                name = flag if flag in parser.format_usage() else key.upper()
                parser.error(f"argument {name}: {reason}")
            if key and prefix:
                parser.error(f"{prefix}{key.upper()}: {reason}")
            raise InputError(describe_mistakes(error.errors())) from error

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        variables = [sources["env_settings"]] if cls.model_config["env_prefix"] else []
        return sources["init_settings"], *variables

    @field_validator("*", mode="before")
    @classmethod
    def _from_text(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        if value is not None and _is_listed(field):
            return listed(value)
        return value.strip().lower() if _has_choices(field) and isinstance(value, str) else value


class ReportingCommand(Command):
    as_json: bool = Field(False, alias="json", description="Print one JSON value")

    def report(self, result: Result, show: Callable[[Result], None] | str) -> None:
        if self.as_json:
            say_json(result)
        elif isinstance(show, str):
            say(show)
        else:
            show(result)


def is_switch(field: FieldInfo) -> bool:
    return any(form in (bool, StrictBool) for form in _forms_of(field))


def _is_listed(field: FieldInfo) -> bool:
    return any(... in get_args(form) for form in _forms_of(field))


def _forms_of(field: FieldInfo) -> tuple[Any, ...]:
    return field.annotation, *get_args(field.annotation)


def _tidied(options: dict[str, Any], field: FieldInfo) -> dict[str, Any]:
    """The library's help speaks of Python's types, and it would repeat the flag of a tuple."""
    options["default"] = argparse.SUPPRESS
    options["help"] = _EMPTY_DEFAULT.sub("", options["help"])
    if options.get("action") == "store_false":
        options["help"] = f"Turn this off: {options['help']}"
    if get_origin(field.annotation) is not list and options.get("action") == "append":
        del options["action"]
    if "dest" in options and "metavar" in options:
        if _is_listed(field):
            options["metavar"] = "A,B,..."
        elif not _has_choices(field):
            options["metavar"] = _PLACEHOLDERS.get(options["metavar"])
    return options


def _has_choices(field: FieldInfo) -> bool:
    return any(get_origin(form) is Literal for form in _forms_of(field))
