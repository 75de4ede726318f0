"""What the admin commands share."""

from __future__ import annotations

import sys
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeInt
from pydantic_settings import CliPositionalArg

from fedfit.admin import DEFAULT_PORT
from fedfit.commands._command import Authority, Command, PlainHttp, ReportingCommand
from fedfit.terminal import note
from fedfit_core.support.errors import InputError

if TYPE_CHECKING:
    from fedfit.admin.client import Admin
    from fedfit_core.messages.admin import FederationSummary

Limit = Annotated[NonNegativeInt, Field(description="List only the first so many; 0 lists all")]


class AdminCommand(ReportingCommand):
    url: str | None = Field(
        None, description=f"The coordinator (FEDFIT_URL, or port {DEFAULT_PORT} here)"
    )
    ca_file: Authority = None
    plain_http: PlainHttp = False

    @cached_property
    def admin(self) -> Admin:
        from fedfit.admin.client import Admin

        return Admin(self.url, ca_file=self.ca_file, plain_http=self.plain_http)


class FederationCommand(AdminCommand):
    name: CliPositionalArg[str] = Field(description="The federation")


class Irreversible(Command):
    yes: bool = Field(False, description="Do not ask first")

    def confirm(self, action: str) -> None:
        if self.yes:
            return
        if not sys.stdin.isatty():
            raise InputError(f"this would {action}, which cannot be undone: add --yes")
        note(f"This will {action}, which cannot be undone. Go on? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InputError("nothing was changed")


def format_rounds(federation: FederationSummary) -> str:
    done, last = federation.rounds_completed, federation.rounds
    return f"{done} of {last}" if last else str(done)
