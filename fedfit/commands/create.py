import argparse
import shlex

from fedfit.admin_access import ask_coordinator
from fedfit.settings import parse_settings
from fedfit.terminal import say, say_json
from fedfit_core.admin import CreatedFederation
from fedfit_core.federation import NewFederation
from fedfit_core.records import validating


def run(arguments: argparse.Namespace) -> None:
    given = {
        key: value
        for key, value in vars(arguments).items()
        if key in NewFederation.model_fields and value is not None
    }
    given["classes"] = [name for name in arguments.classes.split(",") if name.strip()]
    given["settings"] = parse_settings(arguments.set)
    if arguments.sizes:
        given["sizes"] = [size for size in arguments.sizes.split(",") if size.strip()]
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
