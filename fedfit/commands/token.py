import argparse

from fedfit.admin import Admin
from fedfit.terminal import format_time, say, say_json, say_table
from fedfit_core.admin import TokenStatus


def run(arguments: argparse.Namespace) -> None:
    admin = Admin(arguments.url, ca_file=arguments.ca_file)
    if arguments.action == "create":
        options = {
            key: getattr(arguments, key) for key in ("federation", "label", "days", "max_uses")
        }
        created = admin.create_token(arguments.role, **options)
        say_json(created.model_dump()) if arguments.json else say(created.token)
    elif arguments.action == "revoke":
        revoked = admin.revoke_token(arguments.id)
        say_json(revoked.model_dump()) if arguments.json else say(f"Revoked token {revoked.id}")
    elif arguments.json:
        say_json([token.model_dump() for token in admin.tokens()])
    else:
        headings = ("id", "role", "federation", "label", "expires", "uses")
        say_table(headings, map(_row, admin.tokens()), left=5)


def _row(token: TokenStatus) -> tuple[object, ...]:
    ends = "revoked" if token.revoked_at else format_time(token.expires_at)
    uses = f"{token.uses} of {token.max_uses}" if token.max_uses else token.uses
    return token.id, token.role, token.federation or "", token.label or "", ends, uses
