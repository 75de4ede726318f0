"""Write docs/reference/ from the code: commands, the Python API, REST routes and settings."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import re
import tempfile
from contextlib import closing
from importlib.metadata import distribution
from pathlib import Path

from pydantic import BaseModel

from fedfit.cli import build_parser
from fedfit.models.choice import ModelChoice
from fedfit_coordinator.api.app import create_app
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.database import Database
from fedfit_core.methods import TrainingSettings, method_named
from fedfit_core.options import FederationOptions

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by scripts/write_reference.py. Change the code, and run `make docs`. -->"


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([" ".join(str(cell).split()).replace("|", "/") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def commands(parser=None, path="fedfit"):
    if parser is None:
        yield "# Commands"
        yield "A flag wins over its environment variable."
        parser = build_parser()
    rows, below = [], {}
    for action in (one for group in parser._action_groups for one in group._group_actions):
        if isinstance(action, argparse._SubParsersAction):
            below = action.choices
        elif not isinstance(action, argparse._HelpAction):
            value = action.metavar or action.dest.upper()
            words = [", ".join(action.option_strings), value * (action.nargs != 0)]
            rows.append([f"`{' '.join(words).strip()}`", action.help])
    if not below:
        yield f"## `{path}`"
        yield f"{parser.description[0].upper()}{parser.description[1:]}."
        yield table(["Argument", "Meaning"], rows)
    for name, command in below.items():
        yield from commands(command, f"{path} {name}")


def signature(name, function):
    """Without the types, which each release of Python and NumPy spells in its own way."""
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def own_text(thing):
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    is_made_up = inspect.isclass(thing) and (text or "").startswith(f"{thing.__name__}(")
    return [] if is_made_up or not text else [inspect.cleandoc(text)]


def fields_of(record):
    """A field's meaning is the string below it."""
    source = "".join(
        inspect.getsource(one)
        for one in record.__mro__
        if one.__module__.startswith(("fedfit", "edge"))
    )
    is_model = issubclass(record, BaseModel)
    for name in record.model_fields if is_model else record.__dataclass_fields__:
        found = re.search(rf'\n    {name}: (.*?)(?: = .*)?\n(?:    """((?s:.*?))""")?', source)
        yield f"`{name}`", f"`{found[1].replace(' | ', ' or ')}`", found[2] or ""


def describe(name, thing):
    if not inspect.isclass(thing):
        yield from (f"```python\n{signature(name, thing)}\n```", *own_text(thing))
        return
    if issubclass(thing, enum.Enum):
        yield "One of " + ", ".join(f"`{one.value}`" for one in thing) + "."
        return
    is_record = dataclasses.is_dataclass(thing) or issubclass(thing, BaseModel)
    if not is_record:
        yield f"```python\n{signature(name, thing.__init__)}\n```"
    yield from own_text(thing)
    if is_record:
        yield table(["Field", "Type", "Meaning"], fields_of(thing))
        return
    for member, value in vars(thing).items():
        if not member.startswith("_") and (
            inspect.isfunction(value) or isinstance(value, property)
        ):
            yield f"#### `{name}.{member}`"
            if inspect.isfunction(value):
                yield f"```python\n{signature(member, value)}\n```"
            yield from own_text(value)
            if (name, member) == ("Admin", "create"):
                keys = (*FederationOptions.model_fields, *ModelChoice.model_fields)
                others = (key for key in keys if key not in inspect.signature(value).parameters)
                yield f"The [`fields`](commands.md#fedfit-create) are `{'`, `'.join(others)}`."


def python():
    yield "# Python API"
    yield "These are the public names. `fedfit_export` has the ones for prediction too."
    errors = {}
    for package in map(importlib.import_module, ("edge_sdk", "fedfit")):
        yield f"## `{package.__name__}`"
        for name in package.__all__:
            thing = getattr(package, name)
            if inspect.isclass(thing) and issubclass(thing, Exception):
                errors[name] = [
                    f"`{name}`",
                    f"`{thing.__bases__[0].__name__}`",
                    "".join(own_text(thing)),
                ]
            else:
                yield f"### `{name}`"
                yield from describe(name, thing)
    yield "## Errors"
    yield table(["In `edge_sdk`", "Is a", "Meaning"], errors.values())


def rest():
    yield "# REST routes"
    yield (
        "A running coordinator describes each route in full at `/docs`, with examples. "
        "[The coordinator](../coordinator.md#rest) explains tokens, lists, errors and limits."
    )
    with tempfile.TemporaryDirectory() as folder, closing(Database(f"{folder}/db")) as database:
        paths = create_app(Coordinator(database), "unused", None).openapi()["paths"]
    rows = [
        [
            f"`{method.upper()} {path}`",
            f"{route['summary'].capitalize()}. {route.get('description', '')}",
        ]
        for path, routes in paths.items()
        for method, route in routes.items()
    ]
    yield table(["Route", "Purpose"], rows)


def settings():
    def rows(fields, names):
        for name in names:
            yield (
                f"`{name}`",
                f"`{json.dumps(fields[name].default)}`",
                fields[name].description or "",
            )

    yield "# Training settings"
    yield (
        "Change one with `fedfit create --set KEY=VALUE`. [Methods](../methods.md) explains them. "
        "[Pre-trained models](../models.md#training) and [signals](../signals.md#how-it-learns) "
        "have some other defaults."
    )
    usual, headings = TrainingSettings.model_fields, ["Setting", "Default", "Meaning"]
    yield from ("## Every method", table(headings, rows(usual, usual)))
    points = distribution("fedfit").entry_points.select(group="fedfit.methods")
    for name in sorted(points.names):
        fields = method_named(name).settings.model_fields
        own = [
            key for key in fields if key not in usual or fields[key].default != usual[key].default
        ]
        yield from (f"## `{name}`", table(headings, rows(fields, own))) if own else ()


def pages():
    for page in (commands, python, rest, settings):
        title, *parts = page()
        yield FOLDER / f"{page.__name__}.md", "\n\n".join([title, NOTICE, *parts]) + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
