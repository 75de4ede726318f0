import argparse

from fedfit.commands._admin import connect, report
from fedfit.commands._federation_file import read_federation_file, with_unset_keys
from fedfit.terminal import note
from fedfit_core.errors import InputError
from fedfit_core.policy import PolicyChange


def run(arguments: argparse.Namespace) -> None:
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
