"""What the admin commands share."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from pydantic import BaseModel

from fedfit.admin.client import Admin
from fedfit.terminal import note, say, say_json
from fedfit_core.messages.admin import FederationSummary
from fedfit_core.support.errors import InputError

Result = TypeVar("Result", bound=BaseModel | Sequence[BaseModel])


def connect(arguments: argparse.Namespace) -> Admin:
    return Admin(arguments.url, ca_file=arguments.ca_file)


def as_json(result: BaseModel | Sequence[BaseModel]) -> object:
    if isinstance(result, BaseModel):
        return result.model_dump(mode="json")
    return [as_json(item) for item in result]


def report(
    arguments: argparse.Namespace, result: Result, show: Callable[[Result], None] | str
) -> None:
    if arguments.json:
        say_json(as_json(result))
    elif isinstance(show, str):
        say(show)
    else:
        show(result)


def confirm(arguments: argparse.Namespace, action: str) -> None:
    if arguments.yes:
        return
    if not sys.stdin.isatty():
        raise InputError(f"this would {action}, which cannot be undone: add --yes")
    note(f"This will {action}, which cannot be undone. Go on? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("nothing was changed")


def format_rounds(federation: FederationSummary) -> str:
    done, last = federation.rounds_completed, federation.rounds
    return f"{done} of {last}" if last else str(done)
