"""Private federations as users run them: commands, sockets, kills and replicas."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from edge_sdk import Budget, Device
from tests.support.images import CLASSES, accuracy, patterns, write_folder
from tests.support.proxy import LOSE_REQUEST, FlakyProxy
from tests.support.server import RunningCoordinator, fedfit, fedfit_json


class Balancer:
    """Replicas take turns."""

    def __init__(self, replicas):
        self._replicas, self._turn = replicas, 0

    def request(self, *arguments, **options):
        self._turn += 1
        return self._replicas[self._turn % len(self._replicas)].request(*arguments, **options)


def test_secure_rounds_outlast_a_kill_in_every_phase(tmp_path, location):
    phases, turn = {"update", "share", "upload", "unmask"}, threading.Lock()

    def kill_once(_, path):
        with turn:
            if (phase := path.partition("?")[0].rpartition("/")[2]) not in phases:
                return None
            phases.remove(phase)
            victim = replicas[len(phases) % len(replicas)]
            victim.kill(), victim.start()
            return LOSE_REQUEST

    def take_part(number):
        options = {"token": created["join_token"], "budget": Budget(macs_fraction=1 / 32)}
        options |= {"state_dir": f"state{number}", "require_secure_aggregation": True}
        with Device(proxy.url, **options) as device:
            result = device.train(write_folder(Path(f"photos{number}"), 30, number), timeout=300)
            return result.rounds_trained, accuracy(device.predict, patterns(60, seed=9))

    with ExitStack() as stack:
        names = "ab" if location.startswith("postgres") else "a"
        replicas = [
            stack.enter_context(RunningCoordinator(tmp_path, location=location, name=name))
            for name in names
        ]
        created = replicas[0].create(secure_aggregation=True, rounds=3, settings={"batch_size": 12})
        proxy = stack.enter_context(FlakyProxy(Balancer(replicas), kill_once))
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(take_part, range(3)))
        assert not phases and replicas[0].status(created)["updates"] == 9
    assert all(rounds == 3 and score > 0.8 for rounds, score in results)


def test_epsilon_from_the_command_line(server):
    photos, env = write_folder(Path("photos"), 30), server.env
    flags = ("--classes", ",".join(CLASSES), "--image-size", 16, "--epsilon", 3, "--sizes", "1/16")
    printed = fedfit("create", "private", *flags, env=env).stdout
    assert "differential privacy at epsilon 3" in printed and "photos of each class" in printed
    token = printed.split("--token ")[1].split()[0]
    join = ("join", server.url, "--token", token, "--data", photos, "--rounds", 1)
    assert "more than epsilon 1" in fedfit(*join, "--max-epsilon", 1, check=False).stderr
    assert fedfit_json(*join, "--max-epsilon", 3)["epsilon_spent"] == 3
    again = fedfit(*join)
    assert "3 of 3" in again.stdout and "too few photos" in again.stderr
    assert re.search(r"3, by 1 device\b", fedfit("status", "private", env=env).stdout)
