import argparse
import json
import shlex

from pydantic import JsonValue

from fedfit.admin_access import ask_coordinator
from fedfit.terminal import say, say_json
from fedfit_core.admin import CreatedFederation
from fedfit_core.errors import InputError
from fedfit_core.federation import NewFederation
from fedfit_core.records import validating


def run(arguments: argparse.Namespace) -> None:
    given = {
        key: value
        for key, value in vars(arguments).items()
        if key in NewFederation.model_fields and value is not None
    }
    given["classes"] = [name for name in arguments.classes.split(",") if name.strip()]
    given["settings"] = dict(map(_parse_setting, arguments.set))
    with validating("cannot create the federation"):
        request = NewFederation.model_validate(given)
    created = ask_coordinator(arguments, CreatedFederation, "POST", "v1/federations", request)
    if arguments.json:
        say_json(created.model_dump(mode="json"))
        return
    say(f"Created {created.name}: {len(created.classes)} classes, {len(created.ladder)} sizes.")
    say("Run this on each device. The token is shown only now.\n")
    command = ["fedfit", "join", created.url, "--token", created.join_token]
    say(f"  {shlex.join(command)} --data photos --out model.onnx")


def _parse_setting(text: str) -> tuple[str, JsonValue]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, not {text!r}")
    try:
        return key.strip(), json.loads(value)
    except ValueError:
        return key.strip(), value.strip()
