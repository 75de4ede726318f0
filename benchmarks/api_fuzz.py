"""Run schemathesis on a coordinator of its own, as an admin, a joiner and a device.

python -m benchmarks.api_fuzz [--postgres] [--program PATH], from the project's folder
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support.postgres import Postgres
from tests.support.protocol import HEADERS, RawDevice, encoded
from tests.support.server import ADMIN_TOKEN, RunningCoordinator

CONFORMING = ("status_code", "content_type", "response_schema")
CHECKS = ",".join(["not_a_server_error", *(f"{part}_conformance" for part in CONFORMING)])

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--postgres", action="store_true")
parser.add_argument("--program", default="schemathesis")
parser.add_argument("--examples", default="25", help="for each operation")
flags = parser.parse_args()
with ExitStack() as stack:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    location = stack.enter_context(Postgres()).new_database() if flags.postgres else None
    server = stack.enter_context(RunningCoordinator(folder, location=location))
    # The name in the document's examples, so that requests get past "no such federation".
    federation = server.create(name="pets", rounds=1000)
    device = RawDevice(server, federation)
    device.upload(encoded(device.changes))
    runs = (
        (federation["join_token"], "--include-path-regex=enrolment"),
        (
            device.token,
            "--include-path-regex=^/v1/device/",
            "--exclude-path-regex=enrolment|progress",
        ),
        (
            ADMIN_TOKEN,
            "--exclude-path-regex=^/v1/device/",
            "--exclude-operation-id=delete_federation",
        ),
    )
    command = [
        flags.program,
        "run",
        f"{server.url}/openapi.json",
        f"--checks={CHECKS}",
        "--seed=10",
    ]
    command += [f"--max-examples={flags.examples}", "--phases=examples,coverage,fuzzing"]
    command += ["--request-timeout=20", "--warnings=off", "--no-color"]
    command += [f"--header={name}: {value}" for name, value in HEADERS.items()]
    statuses = [
        subprocess.call([*command, f"--header=Authorization: Bearer {token}", *only], cwd=folder)
        for token, *only in runs
    ]
    print(server.log.read_text()[-4000:])
sys.exit(any(statuses))
