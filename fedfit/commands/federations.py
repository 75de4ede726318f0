"""The commands that change a running federation."""

import argparse

from fedfit.commands._admin import confirm, connect, format_rounds, report
from fedfit.commands._federation_file import read_federation_file, with_unset_keys
from fedfit.terminal import note
from fedfit_core.messages.federation import PolicyChange
from fedfit_core.support.errors import InputError
from fedfit_core.support.wording import amount


def run_set(arguments: argparse.Namespace) -> None:
    written = read_federation_file(arguments.config) if arguments.config else {}
    if written.pop("name", arguments.name) != arguments.name:
        raise InputError(f"{arguments.config} is for another federation than {arguments.name!r}")
    flags = with_unset_keys({k: value for k, value in vars(arguments).items() if value is not None})
    changeable = PolicyChange.model_fields.keys()
    policy = {key: value for key, value in (written | flags).items() if key in changeable}
    if not policy:
        raise InputError("there is nothing to change: see fedfit set --help")
    if fixed := written.keys() - changeable:
        note(f"These are fixed at creation, and stay as they are: {', '.join(sorted(fixed))}")
    admin = connect(arguments)
    before = admin.status(arguments.name).policy
    status = admin.change(arguments.name, **policy)
    changes = [
        f"{key}: from {before.get(key)} to {value}".replace("None", "no limit")
        for key, value in status.policy.items()
        if value != before.get(key)
    ]
    report(arguments, status, "\n".join(changes) or "It had those values already.")


def run_pause(arguments: argparse.Namespace) -> None:
    status = connect(arguments).pause(arguments.name)
    report(arguments, status, f"Paused {status.name}. Work under way still counts.")


def run_resume(arguments: argparse.Namespace) -> None:
    status = connect(arguments).resume(arguments.name)
    report(arguments, status, f"Resumed {status.name}: {status.waiting_for}.")


def run_extend(arguments: argparse.Namespace) -> None:
    status = connect(arguments).extend(arguments.name, arguments.rounds)
    report(
        arguments, status, f"{status.name} is {status.state}, at {format_rounds(status)} rounds."
    )


def run_delete(arguments: argparse.Namespace) -> None:
    admin = connect(arguments)
    status = admin.status(arguments.name)
    confirm(
        arguments, f"delete {status.name}, with its models and {amount(status.devices, 'device')}"
    )
    admin.delete(status.name)
    report(arguments, status, f"Deleted {status.name}.")
