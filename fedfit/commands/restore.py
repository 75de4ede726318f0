import argparse
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

from edge_sdk.files import writing
from fedfit.commands._databases import copying, open_existing, require_database_file
from fedfit.terminal import say, say_json
from fedfit_core.paths import expanded


def run(arguments: argparse.Namespace) -> None:
    file = expanded(arguments.file)
    require_database_file(file)
    with tempfile.TemporaryDirectory() as folder:
        # Opening an older backup migrates it, and the user's own file must stay as it is.
        with writing(Path(folder)):
            for suffix in ("", "-wal"):
                if (part := file.with_name(file.name + suffix)).exists():
                    shutil.copyfile(part, Path(folder) / part.name)
        with closing(open_existing(str(Path(folder) / file.name), migrate=True)) as source:
            from fedfit_coordinator.store.backups import copy_database
            from fedfit_coordinator.store.database import Database

            with copying(), closing(Database(arguments.db)) as target:
                rows = copy_database(source, target, replace=arguments.replace)
    if arguments.json:
        say_json({"database": target.label, "rows": rows})
    else:
        say(f"{target.label} now has {rows['federations']} federations, {rows['devices']} devices")
