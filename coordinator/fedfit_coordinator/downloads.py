"""Cut models for devices: one to train, or one to predict with."""

import threading

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.leasing import check_rung, own_lease, require_open, task_seed
from fedfit_coordinator.methods import SharedState, server_half
from fedfit_coordinator.round_rules import largest_trained
from fedfit_coordinator.store import federations, rounds, updates, versions
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import Device
from fedfit_core import wire
from fedfit_core.protocol import ModelFacts

_CACHED_VERSIONS = 4


class Downloads:
    def __init__(self, database: Database) -> None:
        self._database = database
        # A published version never changes, so this cannot go stale.
        self._cache: dict[tuple[int, int], SharedState] = {}
        self._cache_lock = threading.Lock()

    def for_task(self, device: Device, task_id: int) -> bytes:
        with self._database.read() as connection:
            lease = own_lease(connection, device, task_id)
            round_ = rounds.get(connection, lease.round_id)
            require_open(round_)
            federation = federations.get(connection, device.federation_id)
            state = self._load(connection, federation.id, round_.base_version)
            trained = versions.rounds_trained(connection, federation.id, round_.base_version)
            previous = updates.last_selection(connection, device.id)
        rng = np.random.default_rng(task_seed(federation, round_, device))
        widths = federation.spec.ladder[lease.rung]
        offer = server_half(federation.spec).offer(state, widths, previous, rng)
        facts = ModelFacts(version=round_.base_version, trained=trained[lease.rung] > 0)
        return wire.encode(offer, facts)

    def for_serving(self, device: Device, rung: int) -> bytes:
        """The largest trained size from `rung` down; `rung` itself while none is trained."""
        with self._database.read() as connection:
            federation = federations.get(connection, device.federation_id)
            check_rung(federation, rung)
            state = self._load(connection, federation.id, federation.version)
            trained = versions.rounds_trained(connection, federation.id, federation.version)
        chosen = largest_trained(trained, at_most=rung)
        widths = federation.spec.ladder[rung if chosen is None else chosen]
        facts = ModelFacts(version=federation.version, trained=chosen is not None)
        return wire.encode(server_half(federation.spec).serve(state, widths), facts)

    def _load(self, connection: Connection, federation_id: int, number: int) -> SharedState:
        key = (federation_id, number)
        with self._cache_lock:
            if key not in self._cache:
                self._cache.pop((federation_id, number - 1), None)
                if len(self._cache) == _CACHED_VERSIONS:
                    del self._cache[next(iter(self._cache))]
                self._cache[key] = versions.load(connection, federation_id, number)
            return self._cache[key]
