"""The commands for tokens and the audit log."""

import json
import math
import time

from pydantic import Field, PositiveInt
from pydantic_settings import CliPositionalArg

from fedfit.commands._admin import AdminCommand, Limit
from fedfit.terminal import format_time, say_table
from fedfit_core.messages.admin import AuditEntry, TokenStatus
from fedfit_core.options import NewToken, Role


class CreateToken(AdminCommand, NewToken):
    role: CliPositionalArg[Role] = Field(description="What it allows: admin, read or join")

    def run(self) -> None:
        created = self.admin.create_token(**self.given(NewToken))
        self.report(created, created.token)


class ListTokens(AdminCommand):
    def run(self) -> None:
        self.report(self.admin.tokens(), _show_tokens)


class RevokeToken(AdminCommand):
    id: CliPositionalArg[PositiveInt] = Field(description="From the list")

    def run(self) -> None:
        self.report(self.admin.revoke_token(self.id), f"Revoked token {self.id}.")


class Audit(AdminCommand):
    name: CliPositionalArg[str | None] = Field(None, description="Of one federation")
    limit: Limit = 20

    def run(self) -> None:
        entries = self.admin.audit_log(self.name, limit=self.limit or None)
        self.report(entries, _show_audit if entries else "The audit log has nothing on that.")


def _show_tokens(tokens: list[TokenStatus]) -> None:
    say_table(("id", "role", "federation", "label", "expires", "uses"), map(_row, tokens), left=5)


def _row(token: TokenStatus) -> tuple[object, ...]:
    ends = "revoked" if token.revoked_at else format_time(token.expires_at)
    if not token.revoked_at and (token.expires_at or math.inf) < time.time():
        ends = "expired"
    uses = f"{token.uses} of {token.max_uses}" if token.max_uses else token.uses
    return token.id, token.role, token.federation or "", token.label or "", ends, uses


def _show_audit(entries: list[AuditEntry]) -> None:
    rows = (
        (
            format_time(entry.at),
            entry.actor,
            entry.federation or "",
            entry.action,
            " ".join(
                f"{key}={json.dumps(value, ensure_ascii=False)}"
                for key, value in entry.detail.items()
            ),
        )
        for entry in entries
    )
    say_table(("when", "who", "federation", "what", ""), rows, left=5)
