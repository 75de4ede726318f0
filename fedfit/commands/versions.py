"""The commands that list, score, keep and fetch versions."""

import argparse

from fedfit.commands._admin import confirm, connect, report
from fedfit.commands._data import optional_data
from fedfit.terminal import (
    format_bytes,
    format_estimate,
    format_share,
    live_line,
    say,
    say_json,
    say_table,
)
from fedfit_core.messages.admin import ModelRequest, VersionStatus
from fedfit_core.support.wording import amount
from fedfit_export import Predictor


def run_versions(arguments: argparse.Namespace) -> None:
    found = connect(arguments).versions(arguments.name, limit=arguments.limit or None)
    report(arguments, found, _show_versions)


def _show_versions(versions: list[VersionStatus]) -> None:
    rungs = sorted(
        {one.rung for version in versions for one in version.accuracy if one.validation is not None}
    )

    def row(version: VersionStatus) -> tuple[object, ...]:
        scores = {one.rung: one.validation for one in version.accuracy}
        return (
            version.number,
            "pinned" if version.pinned else "kept" if version.kept else "",
            version.round,
            format_estimate(version.shared),
            format_estimate(version.personal),
            *(format_share(scores.get(rung)) for rung in rungs),
            "" if version.rollback_of is None else f"rollback to {version.rollback_of}",
        )

    headings = ("version", "weights", "round", "shared", "personal")
    by_rung = (f"rung {rung}" for rung in rungs)
    say_table((*headings, *by_rung, ""), map(row, versions), left=2, remark=True)
    say(
        "\n'shared' and 'personal' are before and after personalising, on devices' own images that"
        "\nthe model was not fitted to. In brackets is the 95% interval for so many images."
    )
    if rungs:
        say("The rungs are on the validation set.")


def run_validation(arguments: argparse.Namespace) -> None:
    with live_line() as show:
        show("reading the images")
        status = connect(arguments).set_validation(arguments.name, optional_data(arguments))
    text = "It has no validation set now."
    if count := status.validation_images:
        text = f"Uploaded {amount(count, 'image')}. For the scores: fedfit versions {status.name}"
    report(arguments, status, text)


def run_download(arguments: argparse.Namespace) -> None:
    wanted = {key: getattr(arguments, key) for key in ModelRequest.model_fields}
    out = connect(arguments).download(arguments.name, arguments.out, **wanted)
    size = out.stat().st_size
    facts: dict[str, object] = {"out": str(out), "bytes": size}
    text = f"Wrote {out} ({format_bytes(size)})"
    if out.suffix.lower() == ".onnx":
        info = Predictor(out).info
        facts |= info.model_dump(include={"version", "parameters", "macs", "trained"})
        text += f": version {info.version}, {info.parameters:,} parameters"
        text += "" if info.trained else ", untrained"
    if arguments.json:
        say_json(facts)
    else:
        say(text)


def run_pin(arguments: argparse.Namespace) -> None:
    version = connect(arguments).pin(arguments.name, arguments.version)
    report(arguments, version, f"Pinned version {version.number}.")


def run_unpin(arguments: argparse.Namespace) -> None:
    confirm(arguments, f"delete the weights of version {arguments.version}, unless it is recent")
    version = connect(arguments).unpin(arguments.name, arguments.version)
    fate = "It is recent, and stays for now" if version.kept else "Its weights are gone"
    report(arguments, version, f"Unpinned version {version.number}. {fate}.")


def run_rollback(arguments: argparse.Namespace) -> None:
    confirm(arguments, "drop the round under way, and what devices keep between rounds")
    new = connect(arguments).rollback(arguments.name, arguments.version)
    report(
        arguments, new, f"Published version {new.number}, with the weights of {new.rollback_of}."
    )
