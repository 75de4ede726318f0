"""The commands that change a running federation."""

from pydantic import Field, PositiveInt
from pydantic_settings import CliPositionalArg

from fedfit.commands._admin import FederationCommand, Irreversible, format_rounds
from fedfit.commands._federation_file import (
    ConfigFile,
    Removals,
    read_federation_file,
    with_removals,
)
from fedfit.terminal import note
from fedfit_core.options import PolicyChange
from fedfit_core.support.errors import InputError
from fedfit_core.support.wording import amount


class Set(FederationCommand, Removals, PolicyChange):
    config: ConfigFile = None

    def run(self) -> None:
        written = read_federation_file(self.config) if self.config else {}
        if written.pop("name", self.name) != self.name:
            raise InputError(f"{self.config} is for another federation than {self.name!r}")
        given = written | with_removals(self.given(PolicyChange, Removals))
        policy = {key: value for key, value in given.items() if key in PolicyChange.model_fields}
        if not policy:
            raise InputError("there is nothing to change: see fedfit set --help")
        if fixed := given.keys() - policy:
            note(f"These are fixed at creation, and stay as they are: {', '.join(sorted(fixed))}")
        before = self.admin.status(self.name).policy
        status = self.admin.change(self.name, **policy)
        changes = [
            f"{key}: from {before.get(key)} to {value}".replace("None", "no limit")
            for key, value in status.policy.items()
            if value != before.get(key)
        ]
        self.report(status, "\n".join(changes) or "It had those values already.")


class Pause(FederationCommand):
    def run(self) -> None:
        status = self.admin.pause(self.name)
        self.report(status, f"Paused {status.name}. Work under way still counts.")


class Resume(FederationCommand):
    def run(self) -> None:
        status = self.admin.resume(self.name)
        self.report(status, f"Resumed {status.name}: {status.waiting_for}.")


class Extend(FederationCommand):
    rounds: CliPositionalArg[PositiveInt] = Field(description="How many to add")

    def run(self) -> None:
        status = self.admin.extend(self.name, self.rounds)
        self.report(status, f"{status.name} is {status.state}, at {format_rounds(status)} rounds.")


class Delete(Irreversible, FederationCommand):
    def run(self) -> None:
        status = self.admin.status(self.name)
        self.confirm(
            f"delete {status.name}, with its models and {amount(status.devices, 'device')}"
        )
        self.admin.delete(status.name)
        self.report(status, f"Deleted {status.name}.")
