import argparse
import os
from pathlib import Path
from urllib.parse import urlsplit

from fedfit.commands._admin import connect, report
from fedfit.commands._data import TABLE_FLAGS, given_classes
from fedfit.commands._federation_file import read_federation_file
from fedfit.settings import parse_settings
from fedfit.terminal import format_classes, format_command, live_line, note
from fedfit_core.messages.admin import CreatedFederation
from fedfit_core.messages.federation import Privacy
from fedfit_core.messages.groups import FEWEST_HOLDERS
from fedfit_core.privacy.noise import photos_needed
from fedfit_core.support.errors import InputError
from fedfit_core.support.wording import amount

_NOT_FOR_THE_FEDERATION = ("command", "json", "url", "ca_file", "set", "config", *TABLE_FLAGS)


def run_create(arguments: argparse.Namespace) -> None:
    given = read_federation_file(arguments.config) if arguments.config else {}
    given |= {
        key: value
        for key, value in vars(arguments).items()
        if key not in _NOT_FOR_THE_FEDERATION and value is not None
    }
    given["settings"] = given.get("settings", {}) | parse_settings(arguments.set)
    if "name" not in given or "classes" not in given:
        raise InputError("a federation needs a NAME and --classes, or a --config file with them")
    given["classes"] = given_classes(
        given["classes"], arguments, kind := given.get("input", "image")
    )
    with live_line() as show:
        show("preparing the model")
        created = connect(arguments).create(**given)
    authority = arguments.ca_file or os.environ.get("FEDFIT_CA_FILE")
    report(
        arguments,
        created,
        _instructions(created, authority, "photos" if kind == "image" else "recordings"),
    )
    if kind == "image" and not (arguments.json or given.keys() & {"preset", "weights", "model"}):
        note("\nThis model starts from nothing. With few photos, --preset photos does far better.")


def _instructions(created: CreatedFederation, authority: Path | str | None, folder: str) -> str:
    command = ["fedfit", "join", created.url, "--token", created.join_token]
    if authority and created.url.startswith("https:"):
        command += ["--ca-file", str(authority)]
    text = (
        f"Created {created.name} in {amount(len(created.ladder), 'size')}, "
        f"for {format_classes(created.classes)}.\n"
        f"{_protection(created.privacy)}"
        "Run this on each device, beside its folder of class folders. The token is shown only now."
        f"\n\n  {format_command(*command)} --data {folder} --out model.onnx"
    )
    if urlsplit(created.url).hostname in ("127.0.0.1", "localhost", "::1"):
        text += "\n\nThat address is local. For other machines, serve with --host and --public-url."
    return text


def _protection(privacy: Privacy) -> str:
    if not privacy.is_on:
        return ""
    text = f"It is protected by {privacy.describe()}.\n"
    if privacy.epsilon:
        # Under masks, two thirds of a group add all the noise that is needed.
        releases = 1.5 if privacy.secure_aggregation else 5
        photos = photos_needed(privacy.epsilon, privacy.directions, releases)
        text += f"Five devices need about {photos:,} photos of each class between them.\n"
        text += "Each device sends once, so let it join when it has its photos.\n"
    if privacy.secure_aggregation:
        text += f"A round needs {FEWEST_HOLDERS} devices that are online together.\n"
    return text
