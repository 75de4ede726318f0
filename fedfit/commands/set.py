import argparse

from fedfit.admin_commands import connect, report
from fedfit.settings import read_federation_file
from fedfit.terminal import (
    note,
    say_facts,
)
from fedfit_core.admin import (
    FederationStatus,
)
from fedfit_core.errors import InputError
from fedfit_core.policy import PolicyChange


def run(arguments: argparse.Namespace) -> None:
    written = read_federation_file(arguments.config) if arguments.config else {}
    flags = {key: value for key, value in vars(arguments).items() if value is not None}
    for switch, key in (("no_end", "rounds"), ("every_device", "updates_per_round")):
        if flags[switch]:
            if key in flags:
                raise InputError(f"give --{switch} or --{key}, not both".replace("_", "-"))
            flags[key] = None
    changeable = PolicyChange.model_fields.keys()
    if fixed := written.keys() - changeable - {"name"}:
        note(f"These are fixed at creation, and stay as they are: {', '.join(sorted(fixed))}")
    policy = {key: value for key, value in (written | flags).items() if key in changeable}
    status = connect(arguments).change(arguments.name, **policy)
    report(arguments, status, _show)


def _show(status: FederationStatus) -> None:
    say_facts({key: "none" if value is None else value for key, value in status.policy.items()})
