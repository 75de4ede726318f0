"""`fedfit classes`: list a federation's classes, or change them."""

import argparse

from fedfit.commands._admin import confirm, connect, report
from fedfit.terminal import format_classes, note, say_json, say_table
from fedfit_core.support.classes import ClassIndex, Roster
from fedfit_core.support.errors import InputError


def run_classes(arguments: argparse.Namespace) -> None:
    change = {"add": arguments.add, "rename": _pairs(arguments.rename), "remove": arguments.remove}
    admin = connect(arguments)
    status = admin.status(arguments.name)
    if not any(change.values()):
        _list(ClassIndex(status.classes, status.roster).roster, as_json=arguments.json)
        return
    # A mistake is named before anything is asked.
    admin.change_classes(status.name, **change, dry_run=True)
    confirm(arguments, f"change the classes of {status.name}")
    done = admin.change_classes(status.name, **change)
    report(arguments, done, f"Version {done.version} has {format_classes(done.classes)}.")
    if arguments.add and status.finished:
        note(f"It has finished, so nobody can teach them yet: fedfit extend {status.name} ROUNDS")


def _pairs(given: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in given:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not (old and new):
            raise InputError(f"--rename takes old=new, not {pair!r}")
        if pairs.setdefault(old, new) != new:
            raise InputError(f"the class {old!r} is named twice")
    return pairs


def _list(roster: Roster, *, as_json: bool) -> None:
    if as_json:
        say_json([{"number": number, **one.model_dump()} for number, one in enumerate(roster)])
        return
    rows = (
        (number, one.name, ", ".join(one.former_names), "removed" if one.removed else "")
        for number, one in enumerate(roster)
    )
    say_table(("number", "class", "former names", ""), rows)
