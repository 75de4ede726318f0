"""Every command and flag. This imports nothing heavy."""

import argparse
from collections.abc import Callable

from fedfit.arguments import admin, device, server
from fedfit.arguments.common import Parser, json_flag

_COMMANDS: dict[str, tuple[str, Callable[[Parser], None]]] = {
    "demo": ("run a whole federation on this machine", device.demo),
    "serve": ("run the coordinator and its dashboard", server.serve),
    "create": ("create a federation and print its join command", admin.create),
    "check": ("show what a device would read from some data", device.check),
    "join": ("take part in a federation from this device", device.join),
    "status": ("show the federations, or one in detail", admin.status),
    "devices": ("list a federation's devices; show, revoke or erase one", admin.devices),
    "rounds": ("list rounds, or one round's accepted and refused updates", admin.rounds),
    "versions": ("list versions, with their accuracy", admin.versions),
    "validation": ("have every version scored on labelled images", admin.validation),
    "download": ("save a version of the shared model, at any size", admin.download),
    "pin": ("keep a version, however old it gets", admin.version),
    "unpin": ("let a pinned version go", admin.final_for_version),
    "rollback": ("publish an earlier version again", admin.final_for_version),
    "set": ("change how a federation's rounds run", admin.change),
    "classes": ("list, add, rename or remove a federation's classes", admin.classes),
    "pause": ("stop giving out work", admin.federation),
    "resume": ("give out work again", admin.federation),
    "extend": ("add rounds to a federation", admin.extend),
    "delete": ("delete a federation and all that it holds", admin.delete),
    "token": ("create, list and revoke tokens", admin.token),
    "audit": ("show what admins have done", admin.audit),
    "backup": ("copy a coordinator's database to a file, even while it runs", server.backup),
    "restore": ("fill a SQLite or PostgreSQL database from a backup", server.restore),
    "predict": ("classify images or recordings with an exported model", device.predict),
    "evaluate": ("measure an exported model's accuracy", device.evaluate),
    "profile": ("show what this device has to offer", device.no_flags),
    "bench": ("time training and prediction at every size on this device", device.bench),
    "simulate": ("compare methods on a simulated fleet", device.simulate),
    "doctor": ("check this installation, and say how to mend it", device.no_flags),
}


def build_parser() -> Parser:
    parser = Parser(
        prog="fedfit",
        description="Federated learning in which every device gets a model that fits it.",
        epilog="New here? Run: fedfit demo",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_flags) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_flags(command)
        if name not in ("serve", "token"):
            json_flag(command)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: Parser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"fedfit {version('fedfit')}")  # noqa: T201
        parser.exit()
