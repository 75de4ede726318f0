import argparse

from fedfit.admin import Admin
from fedfit.terminal import format_widths, say, say_facts, say_json, say_table
from fedfit_core.admin import FederationStatus, FederationSummary


def run(arguments: argparse.Namespace) -> None:
    admin = Admin(arguments.url, ca_file=arguments.ca_file)
    if arguments.name:
        status = admin.status(arguments.name)
        say_json(status.model_dump(mode="json")) if arguments.json else _show_one(status)
    else:
        found = admin.federations()
        say_json([each.model_dump() for each in found]) if arguments.json else _show_all(found)


def _rounds(federation: FederationSummary) -> str:
    return f"{federation.rounds_completed}" + (
        f" of {federation.rounds}" if federation.rounds else ""
    )


def _show_all(federations: list[FederationSummary]) -> None:
    if not federations:
        say("No federations yet. Create one: fedfit create NAME --classes a,b,c")
        return
    rows = (
        (
            each.name,
            each.method,
            "finished" if each.finished else "open",
            _rounds(each),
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
        "rounds": _rounds(status),
        "now": status.waiting_for,
        "devices": status.devices,
        "updates": status.updates,
    }
    say_facts(facts if status.loss is None else facts | {"training loss": f"{status.loss:.3f}"})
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
