import argparse
import secrets
from contextlib import closing

from edge_sdk.files import writing
from fedfit.commands._databases import copying, open_existing
from fedfit.terminal import format_bytes, say, say_json
from fedfit_core.errors import InputError
from fedfit_core.paths import expanded


def run(arguments: argparse.Namespace) -> None:
    file = expanded(arguments.file)
    if file.exists():
        raise InputError(f"{file} exists already; a backup never replaces a file")
    partial = file.with_name(f".{secrets.token_hex(6)}.partial")
    with closing(open_existing(arguments.db, migrate=False)) as source:
        from fedfit_coordinator.store.backups import copy_database
        from fedfit_coordinator.store.database import Database

        try:
            with writing(file):
                partial.touch(0o600)
            with copying(), closing(Database(str(partial))) as target:
                rows = copy_database(source, target, replace=False)
            with writing(file):
                partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    if arguments.json:
        say_json({"file": str(file), "rows": rows})
    else:
        size = format_bytes(file.stat().st_size)
        say(f"Wrote {file} ({size}): {rows['federations']} federations, {rows['devices']} devices")
