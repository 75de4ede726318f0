import argparse
import json

from fedfit.commands._admin import connect, report
from fedfit.terminal import format_time, say_table
from fedfit_core.admin import AuditEntry


def run(arguments: argparse.Namespace) -> None:
    entries = connect(arguments).audit_log(arguments.name, limit=arguments.limit or None)
    report(arguments, entries, _show if entries else "The audit log has nothing on that.")


def _show(entries: list[AuditEntry]) -> None:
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
