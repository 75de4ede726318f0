import argparse
import shlex

from fedfit.admin import Admin
from fedfit.settings import parse_settings
from fedfit.terminal import live_line, say, say_json

_NOT_FOR_THE_FEDERATION = ("command", "json", "url", "ca_file", "set")


def run(arguments: argparse.Namespace) -> None:
    given = {
        key: value
        for key, value in vars(arguments).items()
        if key not in _NOT_FOR_THE_FEDERATION and value is not None
    }
    with live_line() as show:
        show("preparing the model")
        created = Admin(arguments.url, ca_file=arguments.ca_file).create(
            **given, settings=parse_settings(arguments.set)
        )
    if arguments.json:
        say_json(created.model_dump(mode="json"))
        return
    say(f"Created {created.name}: {len(created.classes)} classes, {len(created.ladder)} sizes.")
    say("Run this on each device. The token is shown only now.\n")
    command = ["fedfit", "join", created.url, "--token", created.join_token]
    say(f"  {shlex.join(command)} --data photos --out model.onnx")
