"""The commands that change a running federation."""

from functools import partial
from typing import Any

from pydantic import Field, PositiveInt
from pydantic_settings import CliPositionalArg

from fedfit.commands._admin import FederationCommand, Irreversible, format_rounds
from fedfit.commands._command import Names
from fedfit.commands._federation_file import (
    ConfigFile,
    Removals,
    read_federation_file,
    with_removals,
)
from fedfit.terminal import format_classes, note, say_table
from fedfit_core.options import PolicyChange
from fedfit_core.support.classes import ClassIndex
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


class Classes(Irreversible, FederationCommand):
    add: Names = Field([], description="New classes, or removed ones to bring back, as in a,b")
    rename: Names = Field([], description="As old=new. Folders under the old name still count")
    remove: Names = Field([], description="Devices keep their photos, and leave them out")

    def run(self) -> None:
        renamed, status = _pairs(self.rename), self.admin.status(self.name)
        if not (self.add or renamed or self.remove):
            roster = ClassIndex(status.classes, status.roster).roster
            self.report(
                [{"number": at, **dict(one)} for at, one in enumerate(roster)], _show_classes
            )
            return
        change = partial(
            self.admin.change_classes, status.name, add=self.add, rename=renamed, remove=self.remove
        )
        # A mistake shows before the question.
        change(dry_run=True)
        self.confirm(f"change the classes of {status.name}")
        done = change()
        self.report(done, f"Version {done.version} has {format_classes(done.classes)}.")
        if self.add and status.finished:
            note(
                f"It has finished, so nobody can teach them yet: fedfit extend {status.name} ROUNDS"
            )


def _pairs(given: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in given:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not (old and new):
            raise InputError(f"--rename takes old=new, not {pair!r}")
        if pairs.setdefault(old, new) != new:
            raise InputError(f"the class {old!r} is named twice")
    return pairs


def _show_classes(roster: list[dict[str, Any]]) -> None:
    rows = (
        (one["number"], one["name"], ", ".join(one["former_names"]), "removed" * one["removed"])
        for one in roster
    )
    say_table(("number", "class", "former names", ""), rows)
