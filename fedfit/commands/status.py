import argparse
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from fedfit.admin_commands import as_json, connect, format_rounds, report
from fedfit.terminal import format_bytes, format_widths, note, say, say_facts, say_json, say_table
from fedfit_core.admin import FederationStatus, FederationSummary
from fedfit_core.errors import UnreachableError

Shown = TypeVar("Shown", FederationStatus, list[FederationSummary])

_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def run(arguments: argparse.Namespace) -> None:
    admin = connect(arguments)
    if arguments.name:
        _present(arguments, lambda: admin.status(arguments.name), _show_one)
    else:
        _present(arguments, admin.federations, _show_all)


def _present(
    arguments: argparse.Namespace, read: Callable[[], Shown], show: Callable[[Shown], None]
) -> None:
    """Watching prints each change, in JSON as a line each, and outlasts a restart."""
    latest: Shown | None = read()
    if latest is not None and not arguments.watch:
        report(arguments, latest, show)
        return
    shown = None
    while True:
        if latest is not None and latest != shown:
            if arguments.json:
                say_json(as_json(latest), indent=None)
            else:
                sys.stdout.write(_CLEAR_SCREEN if sys.stdout.isatty() else "\n")
                show(latest)
            sys.stdout.flush()
        if isinstance(shown := latest, FederationStatus) and shown.finished:
            return
        time.sleep(_WATCH_SECONDS)
        try:
            latest = read()
        except UnreachableError as error:
            if shown is not None:
                note(f"{error}. Still watching.")
            latest = None


def _show_all(federations: list[FederationSummary]) -> None:
    if not federations:
        say("No federations yet. Create one: fedfit create NAME --classes a,b,c")
        return
    rows = (
        (
            each.name,
            each.method,
            each.state,
            format_rounds(each),
            each.devices,
        )
        for each in federations
    )
    say_table(("federation", "method", "state", "rounds", "devices"), rows, left=3)


def _show_one(status: FederationStatus) -> None:
    facts = {
        "federation": status.name,
        "method": status.method,
        "classes": ", ".join(status.classes),
        "images": " x ".join(map(str, status.image_shape)),
        "rounds": format_rounds(status),
        "version": status.version,
        "now": status.waiting_for,
        "devices": status.devices,
        "updates": status.updates,
    }
    if status.loss is not None:
        moved = format_bytes(status.traffic.uploaded + status.traffic.downloaded)
        facts["training loss"] = f"{status.loss:.3f}"
        facts["traffic"] = f"{moved}; dense FedAvg would be {format_bytes(status.traffic.dense)}"
    say_facts(facts)
    say()
    rows = (
        (
            index,
            format_widths(rung.widths),
            f"{rung.parameters:,}",
            f"{rung.macs:,}",
            rung.devices,
            rung.rounds_trained,
        )
        for index, rung in enumerate(status.ladder)
    )
    say_table(("rung", "widths", "parameters", "MACs", "devices", "rounds trained"), rows, left=2)
