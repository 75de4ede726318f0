"""List all that a program can rely on. `python -m tests.release.surface` pins it."""

import argparse
import dataclasses
import enum
import inspect
import re
import tempfile
from contextlib import closing
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from pydantic import BaseModel

from fedfit.cli import build_parser
from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.api.app import create_app
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.database import Database
from fedfit_core.methods import method_named
from fedfit_core.support.errors import Refusal

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = ("edge_sdk", "fedfit", "fedfit_export")


def surface():
    return {*python_names(), *flags(), *routes(), *settings(), *other_names()}


def python_names():
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            yield from described(f"python {package.__name__}.{name}", getattr(package, name))


def described(path, value):
    yield path
    if inspect.isfunction(value):
        for position, one in enumerate(inspect.signature(value).parameters.values()):
            place = "" if one.kind >= one.KEYWORD_ONLY else f"{position}:"
            optional = "" if one.default is one.empty else "="
            yield from [f"{path}({place}{one.name}{optional})"] * (one.name != "self")
    elif inspect.isclass(value) and issubclass(value, BaseModel):
        yield from (f"{path}.{name}" for name in value.model_fields)
    elif inspect.isclass(value) and issubclass(value, enum.Enum):
        yield from (f"{path}.{member.name}" for member in value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield from attributes(path, value)
        yield from (f"{path} is {base.__name__}" for base in value.__bases__)
    elif inspect.isclass(value):
        yield from attributes(path, value)
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{path}.{field.name}" for field in fields)
        for name, member in vars(value).items():
            if not name.startswith("_") or (name == "__init__" and not fields):
                yield from described(f"{path}.{name}", member)


def attributes(path, kind):
    assigned = (re.findall(r"self\.([a-z]\w*)", line) for line in assignments(kind))
    return (f"{path}.{name}" for names in assigned for name in names)


def assignments(kind):
    return re.findall(r"^ +(self\.[^=(\n]*) = ", inspect.getsource(kind), re.MULTILINE)


def flags(parser=None):
    parser = parser or build_parser()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield f"command {command.prog}"
                yield from flags(command)
        elif action.dest != "help":
            for name in action.option_strings or [action.dest.upper()]:
                yield f"command {parser.prog} {name}"


def routes():
    with tempfile.TemporaryDirectory() as folder, closing(Database(f"{folder}/db")) as database:
        document = create_app(Coordinator(database), "token", None).openapi()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"route {method.upper()} {path}")
            asked = operation.get("parameters", ())
            yield from (f"{route} ?{one['name']}" for one in asked if one["in"] == "query")
    for name, schema in document["components"]["schemas"].items():
        name = "Page" if name.startswith("Page_") else name.partition("-")[0]
        yield from (f"json {name}.{key}" for key in schema.get("properties", ()))


def settings():
    for name in entry_points(group="fedfit.methods").names:
        yield from (f"setting {name} {key}" for key in method_named(name).settings.model_fields)


def other_names():
    yield from (f"error code {code}" for code in Refusal)
    source = "".join(
        file.read_text()
        for package in map(import_module, PACKAGES)
        for file in Path(package.__file__).parent.rglob("*.py")
    )
    helps = (command.format_help() for command in build_parser()._actions[-1].choices.values())
    yield from (f"variable {one}" for one in re.findall(r"\bFEDFIT_\w+", source + "".join(helps)))
    with tempfile.TemporaryDirectory() as folder, closing(Database(f"{folder}/db")) as database:
        families = Metrics(Coordinator(database).inspection).registry.collect()
        yield from (f"metric {one.name}" for one in families if one.name.startswith("fedfit_"))


if __name__ == "__main__":
    kept = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("\n".join(sorted({*kept, *surface()})) + "\n")
