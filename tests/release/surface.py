"""The names that the user docs show. `python -m tests.release.surface` pins them."""

import dataclasses
import enum
import inspect
import re
import tempfile
from contextlib import closing
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

from fedfit.models.choice import ModelChoice
from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.api.app import create_app
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.database import Database
from fedfit_core.methods import method_named
from fedfit_core.support.errors import Refusal
from tests.release.pins import add_pins

PINNED = Path(__file__).with_name("surface.txt")
REFERENCE = Path(__file__).parents[2] / "docs/reference"
COMMANDS = REFERENCE / "commands.md"


def surface():
    with tempfile.TemporaryDirectory() as folder, closing(Database(f"{folder}/db")) as database:
        coordinator = Coordinator(database)
        api = create_app(coordinator, "token", None).openapi()
        metrics = {one.name for one in Metrics(coordinator.inspection).registry.collect()}
    methods = distribution("fedfit").entry_points.select(group="fedfit.methods").names
    python = dict(python_names())
    # It takes these through `**fields`.
    python["fedfit.Admin.create()"] |= {
        name + mark for name in ModelChoice.model_fields for mark in ("", "=")
    }
    return {
        **python,
        **dict(commands()),
        **dict(admin_routes(api)),
        **{f"method {name}": set(method_named(name).settings.model_fields) for name in methods},
        "error codes": {code.value for code in Refusal},
        "metrics": {name for name in metrics if name.startswith("fedfit_")},
        "variables": {
            name
            for page in (COMMANDS, REFERENCE / "python.md")
            for name in re.findall(r"\bFEDFIT_\w+", page.read_text("utf-8"))
        },
    }


def python_names():
    for package in map(import_module, ("edge_sdk", "fedfit", "fedfit_export")):
        for name in package.__all__:
            yield from described(f"{package.__name__}.{name}", getattr(package, name))


def described(path, value):
    if inspect.isfunction(value):
        yield path, set(arguments(value))
    elif issubclass(value, enum.Enum):
        yield path, {f"{member.name}={member.value}" for member in value}
    elif issubclass(value, Exception):
        yield path, {base.__name__ for base in value.__mro__[1:-2]} | attributes(value)
    elif dataclasses.is_dataclass(value):
        yield path, {field.name for field in dataclasses.fields(value)}
    elif hasattr(value, "model_fields"):
        yield path, set(value.model_fields)
    else:
        members = {name: member for name, member in vars(value).items() if name[0] != "_"}
        yield path, set(members)
        yield f"{path}()", set(arguments(value.__init__))
        for name, member in members.items():
            if inspect.isfunction(member):
                yield f"{path}.{name}()", set(arguments(member))


def attributes(error):
    """Those that it sets, and that its docstring names."""
    if not inspect.isfunction(error.__init__):
        return set()
    _, *wanted = inspect.signature(error.__init__).parameters
    return {f".{name}" for name in vars(error(*wanted)) if f"`{name}`" in error.__doc__}


def arguments(function):
    """With its place if a caller may rely on that, and with `=` if it may be left out."""
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.name != "self" and one.kind != one.VAR_KEYWORD:
            name = one.name if one.kind == one.KEYWORD_ONLY else f"{one.name}@{place}"
            yield from [name] if one.default is one.empty else [name, f"{name}="]


def commands():
    """From the reference page, which another test holds to the code."""
    for section in COMMANDS.read_text().split("\n## `")[1:]:
        typed = " ".join(re.findall(r"^\| `(.*?)`", section, re.MULTILINE))
        yield section.partition("`")[0], set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", typed))


def admin_routes(api):
    """With what each is asked and answers. A device's routes change with the protocol instead."""

    def keys(schema):
        if reference := schema.get("$ref"):
            schema = api["components"]["schemas"][reference.rpartition("/")[2]]
        properties = schema.get("properties", {})
        rows = schema.get("items") or properties.get("items", {}).get("items")
        return {*properties, *(keys(rows) if rows else ())}

    def json_keys(body):
        return keys(body.get("content", {}).get("application/json", {}).get("schema", {}))

    for path, operations in api["paths"].items():
        for method, one in operations.items() if "/device/" not in path else ():
            names = {f"?{own['name']}" for own in one.get("parameters", ()) if own["in"] == "query"}
            names |= {f"+{key}" for key in json_keys(one.get("requestBody", {}))}
            answers = (body for status, body in one["responses"].items() if status[0] == "2")
            yield f"{method.upper()} {path}", names.union(*map(json_keys, answers))


if __name__ == "__main__":
    add_pins(PINNED, surface())
