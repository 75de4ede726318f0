"""Kill coordinators at random moments while devices upload, and audit what was stored.

python -m benchmarks.crashes [--kills 200] [--postgres], from the project's folder
"""

import argparse
import random
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.crashes import Audit, Uploader, finish
from tests.support.postgres import Postgres
from tests.support.server import RunningCoordinator

PER_ROUND = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=200)
parser.add_argument("--postgres", action="store_true", help="two replicas, killed in turn")
flags = parser.parse_args()
rng = random.Random(10)
with ExitStack() as stack:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    location = stack.enter_context(Postgres()).new_database() if flags.postgres else None
    servers = [
        stack.enter_context(RunningCoordinator(folder, location=location, name=name))
        for name in ("ab" if flags.postgres else "a")
    ]
    token = servers[0].create(name="f", updates_per_round=PER_ROUND)["join_token"]
    uploaders = [Uploader([one.url for one in servers], token, number) for number in range(6)]
    audit = Audit(servers[0].location, "f")
    stack.enter_context(audit.following())
    for uploader in uploaders:
        uploader.start()
    for kill in range(flags.kills):
        server, before = servers[kill % len(servers)], audit.acknowledged(uploaders)
        # A fresh process first has to get going, or most kills would find it idle.
        while audit.acknowledged(uploaders) == before:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.3))
        server.kill()
        server.start()
    finish(uploaders)
    versions, updates = audit.recompute(), audit.check_updates(uploaders, PER_ROUND)
print(f"{flags.kills} kills: {updates} updates acknowledged, and each stored exactly once")
print(f"{len(audit.recomputed)} of {versions} versions recomputed from their updates, all equal")
