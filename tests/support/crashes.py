"""Devices that upload made-up changes as fast as they can, and an audit of what was stored."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
from sqlalchemy import select

from edge_sdk.connection.http import HttpClient
from edge_sdk.connection.transport import HttpTransport
from fedfit_coordinator.learners import aggregate
from fedfit_coordinator.store import federations, rounds, tables, versions
from fedfit_coordinator.store.database import Database
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import TaskRequest
from fedfit_core.support.errors import Refusal, RefusedError, UnreachableError
from tests.support.protocol import encoded, enrolment_request


class Uploader(threading.Thread):
    """It turns to the next of `urls` whenever one fails."""

    def __init__(self, urls, join_token, number):
        super().__init__(daemon=True)
        self._clients = [HttpClient(url) for url in urls]
        self._join_token, self._turn = join_token, number
        self._rng, self._rung = np.random.default_rng(number), 3 + number % 3
        self.expected_refusals = {Refusal.ROUND_CLOSED}
        self.acknowledged, self.stopping, self.error = [], threading.Event(), None

    def run(self):
        try:
            token = self._call("enrol", self._join_token, enrolment_request()).device_token
            while not self.stopping.is_set():
                self._take_turn(token)
        except Exception as error:
            self.error = error
        finally:
            for client in self._clients:
                client.close()

    def _take_turn(self, token):
        reply = self._call("request_task", token, TaskRequest(rung=self._rung)).reply
        if not (task := reply.task):
            self._call("await_version", token, reply.progress.version, 0.2)
            return
        try:
            offer, facts = wire.decode(self._call("download_task_model", token, task.id, 2**30))
            for name, array in offer.arrays.items():
                offer.arrays[name] = self._rng.normal(0, 1e-3, array.shape).astype(np.float32)
            body = encoded(offer, version=facts["version"])
            self._call("upload_update", token, task.id, body)
            self.acknowledged.append(wire.digest_of(body))
        except RefusedError as error:
            if error.code not in self.expected_refusals:
                raise

    def _call(self, name, *arguments):
        while True:
            try:
                client = self._clients[self._turn % len(self._clients)]
                return getattr(HttpTransport(client), name)(*arguments)
            except UnreachableError:
                self._turn += 1
                threading.Event().wait(0.05)


class Audit:
    """Versions have to be recomputed as they come, as old payloads are dropped."""

    def __init__(self, location, name):
        self._location, self._name, self.recomputed = location, name, set()

    @contextmanager
    def following(self):
        done = threading.Event()

        def follow():
            while not done.wait(0.1):
                self.recompute()

        with ThreadPoolExecutor() as pool:
            outcome = pool.submit(follow)
            try:
                yield
            finally:
                done.set()
        outcome.result()

    def acknowledged(self, uploaders):
        assert not any(one.error for one in uploaders)
        return sum(len(one.acknowledged) for one in uploaders)

    def recompute(self):
        with closing(Database(self._location)) as database, database.read() as connection:
            federation = federations.named(connection, self._name)
            for number in range(max(1, federation.version - 4), federation.version + 1):
                if number not in self.recomputed:
                    base, stored = (
                        versions.load(connection, versions.get(connection, federation.id, one))
                        for one in (number - 1, number)
                    )
                    round_ = rounds.find(connection, federation.id, number)
                    again = aggregate(connection, federation, round_, base)
                    for name, array in stored.weights.items():
                        assert np.array_equal(array, again.state.weights[name]), (number, name)
                    self.recomputed.add(number)
            return federation.version

    def check_updates(self, uploaders, per_round):
        """Returns how many there are. Without `per_round`, rounds take whoever is there."""
        assert [one.error for one in uploaders] == [None] * len(uploaders)
        with closing(Database(self._location)) as database, database.read() as connection:
            stored = connection.execute(
                select(tables.updates.c.digest, tables.updates.c.round_id)
            ).all()
            closed = connection.scalars(
                select(tables.rounds.c.id).where(tables.rounds.c.state == "closed")
            ).all()
            numbers = connection.scalars(select(tables.versions.c.number)).all()
        acknowledged = [digest for one in uploaders for digest in one.acknowledged]
        assert sorted(digest for digest, _ in stored) == sorted(acknowledged)
        assert sorted(numbers) == list(range(len(closed) + 1))
        counts = np.bincount([round_id for _, round_id in stored])
        allowed = {per_round} if per_round else set(range(1, len(uploaders) + 1))
        assert closed and {counts[round_id] for round_id in closed} <= allowed
        return len(stored)


def finish(uploaders):
    for uploader in uploaders:
        uploader.stopping.set()
    for uploader in uploaders:
        uploader.join(60)
