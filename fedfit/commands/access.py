"""The commands for tokens and the audit log."""

import argparse
import json
import math
import time

from fedfit.commands._admin import connect, report
from fedfit.terminal import format_time, say_table
from fedfit_core.messages.admin import AuditEntry, TokenStatus


def run_token(arguments: argparse.Namespace) -> None:
    admin = connect(arguments)
    if arguments.action == "create":
        options = {
            key: getattr(arguments, key) for key in ("federation", "label", "days", "max_uses")
        }
        created = admin.create_token(arguments.role, **options)
        report(arguments, created, created.token)
    elif arguments.action == "revoke":
        report(arguments, admin.revoke_token(arguments.id), f"Revoked token {arguments.id}.")
    else:
        report(arguments, admin.tokens(), _show_token)


def _show_token(tokens: list[TokenStatus]) -> None:
    say_table(("id", "role", "federation", "label", "expires", "uses"), map(_row, tokens), left=5)


def _row(token: TokenStatus) -> tuple[object, ...]:
    ends = "revoked" if token.revoked_at else format_time(token.expires_at)
    if not token.revoked_at and (token.expires_at or math.inf) < time.time():
        ends = "expired"
    uses = f"{token.uses} of {token.max_uses}" if token.max_uses else token.uses
    return token.id, token.role, token.federation or "", token.label or "", ends, uses


def run_audit(arguments: argparse.Namespace) -> None:
    entries = connect(arguments).audit_log(arguments.name, limit=arguments.limit or None)
    report(arguments, entries, _show_audit if entries else "The audit log has nothing on that.")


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
