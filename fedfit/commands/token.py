import argparse
import math
import time

from fedfit.commands._admin import connect, report
from fedfit.terminal import format_time, say_table
from fedfit_core.admin import TokenStatus


def run(arguments: argparse.Namespace) -> None:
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
        report(arguments, admin.tokens(), _show)


def _show(tokens: list[TokenStatus]) -> None:
    say_table(("id", "role", "federation", "label", "expires", "uses"), map(_row, tokens), left=5)


def _row(token: TokenStatus) -> tuple[object, ...]:
    ends = "revoked" if token.revoked_at else format_time(token.expires_at)
    if not token.revoked_at and (token.expires_at or math.inf) < time.time():
        ends = "expired"
    uses = f"{token.uses} of {token.max_uses}" if token.max_uses else token.uses
    return token.id, token.role, token.federation or "", token.label or "", ends, uses
