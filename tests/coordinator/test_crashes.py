"""Real coordinator processes that are killed, lose their database, and are backed up."""

import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

from fedfit_coordinator.store.database import Database
from fedfit_core.support.errors import Refusal
from tests.support.crashes import Audit, Uploader, finish
from tests.support.protocol import RawDevice, encoded
from tests.support.server import RunningCoordinator, eventually, fedfit, fedfit_json


def upload_from(servers, per_round, count=4):
    federation = servers[0].create(name="f", updates_per_round=per_round)
    urls = [server.url for server in servers]
    uploaders = [Uploader(urls, federation["join_token"], number) for number in range(count)]
    for uploader in uploaders:
        uploader.start()
    return uploaders


def await_rounds(audit, more):
    wanted = audit.recompute() + more
    eventually(lambda: audit.recompute() >= wanted)


each_policy = pytest.mark.parametrize("per_round", [3, None], ids=["three a round", "default"])


@each_policy
def test_kills_at_random_moments_lose_and_double_nothing(tmp_path, per_round):
    rng = random.Random(0)
    with RunningCoordinator(tmp_path) as server:
        uploaders, audit = upload_from([server], per_round), Audit(server.location, "f")
        for _ in range(3):
            await_rounds(audit, 1)
            time.sleep(rng.uniform(0, 0.1))
            server.kill()
            server.start()
        await_rounds(audit, 1)
        finish(uploaders)
    assert audit.check_updates(uploaders, per_round) >= 4 * (per_round or 1)


@each_policy
def test_two_replicas_outlast_the_death_of_one_and_of_their_database(tmp_path, postgres, per_round):
    location = postgres.new_database()
    replicas = [RunningCoordinator(tmp_path, location=location, name=name) for name in "ab"]
    with ExitStack() as running, ThreadPoolExecutor() as pool:
        # At once, so that both find the database empty and migrate it.
        list(pool.map(running.enter_context, replicas))
        uploaders, audit = upload_from(replicas, per_round), Audit(location, "f")
        await_rounds(audit, 3)
        replicas[0].kill()
        await_rounds(audit, 3)
        # Leases do not wait for the disk, so the database's crash can undo the latest.
        for uploader in uploaders:
            uploader.expected_refusals.add(Refusal.NOT_FOUND)
        postgres.crash()
        try:
            response = replicas[1].request("GET", "/v1/federations/f")
            health = [
                replicas[1].request("GET", path) for path in ("/healthz", "/readyz", "/metrics")
            ]
            assert [one.status_code for one in health] == [200, 503, 200]
            assert "fedfit_database_up 0" in health[2].text
        finally:
            postgres.start()
        assert (response.status_code, response.json()["code"]) == (503, "unavailable")
        assert int(response.headers["Retry-After"]) > 0
        await_rounds(audit, 3)
        finish(uploaders)
    assert audit.check_updates(uploaders, per_round) >= 9 * (per_round or 1)
    assert "Traceback" not in replicas[1].log.read_text()


def test_a_disk_that_takes_no_more_gives_503_until_there_is_room(tmp_path):
    with RunningCoordinator(tmp_path) as server:
        federation = server.create()
        small, large = RawDevice(server, federation), RawDevice(server, federation, rung=0)
        process = psutil.Process(server.process.pid)
        process.rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        assert [one.upload(encoded(one.changes)).status_code for one in (small, large)] == [503] * 2
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert [one.upload(encoded(one.changes)).status_code for one in (small, large)] == [200] * 2
        eventually(lambda: server.status(federation)["rounds_completed"] == 1)
        assert server.status(federation)["updates"] == 2


def test_a_live_backup_carries_a_deployment_to_postgresql_and_back_in_time(tmp_path, postgres):
    location = postgres.new_database()
    with RunningCoordinator(tmp_path) as old:
        federation = old.create(name="f", method="fedavg")
        done, waiting = RawDevice(old, federation), RawDevice(old, federation)
        done.upload(encoded(done.changes))
        rows = fedfit_json("backup", "saved.db", "--db", old.location)["rows"]
    assert (rows["devices"], rows["updates"]) == (2, 1) and Path(
        "saved.db"
    ).stat().st_mode & 0o77 == 0
    with RunningCoordinator(tmp_path, location=location) as new:
        waiting.server = new
        for value, flags in ((3, ()), (5, ("--replace",))):
            fedfit("restore", "saved.db", "--db", location, *flags)
            for array in waiting.changes.arrays.values():
                array[...] = value
            assert waiting.upload(encoded(waiting.changes)).status_code == 200
            eventually(lambda: new.status(federation)["rounds_completed"] == 1)
            assert set(waiting.model().arrays["head.bias"]) == {(1 + value) / 2}
        assert "--replace" in fedfit("restore", "saved.db", "--db", location, check=False).stderr
        assert RawDevice(new, federation).task["round"] == 2


def test_backup_and_restore_refuse_files_that_would_lose_data():
    Path("empty.db").touch()
    with closing(Database("real.db")):
        for arguments, message in [
            (("backup", "out.db", "--db", "typo.db"), "no database file typo.db"),
            (("backup", "real.db", "--db", "real.db"), "exists already"),
            (
                ("restore", "empty.db", "--db", "real.db", "--replace"),
                "not a whole fedfit database",
            ),
        ]:
            assert message in fedfit(*arguments, check=False).stderr
    assert not Path("typo.db").exists()
