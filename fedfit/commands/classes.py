"""`fedfit classes`: list a federation's classes, or change them."""

from functools import partial
from typing import Any

from pydantic import Field

from fedfit.commands._admin import FederationCommand, Irreversible
from fedfit.commands._command import Names
from fedfit.terminal import format_classes, note, say_table
from fedfit_core.support.classes import ClassIndex
from fedfit_core.support.errors import InputError


class Classes(Irreversible, FederationCommand):
    add: Names = Field([], description="New classes, or removed ones to bring back, as in a,b")
    rename: Names = Field([], description="As old=new. Folders under the old name still count")
    remove: Names = Field([], description="Devices keep their photos, and leave them out")

    def run(self) -> None:
        renamed, status = _pairs(self.rename), self.admin.status(self.name)
        if not (self.add or renamed or self.remove):
            roster = ClassIndex(status.classes, status.roster).roster
            self.report([{"number": at, **dict(one)} for at, one in enumerate(roster)], _show)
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


def _show(roster: list[dict[str, Any]]) -> None:
    rows = (
        (one["number"], one["name"], ", ".join(one["former_names"]), "removed" * one["removed"])
        for one in roster
    )
    say_table(("number", "class", "former names", ""), rows)
