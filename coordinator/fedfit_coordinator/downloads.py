"""Find the version that a device or an admin asks for, and have it cut."""

import threading
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.cutting import Cutter, Download, FileFormat
from fedfit_coordinator.leasing import check_rung, own_lease, staleness_of, task_seed
from fedfit_coordinator.methods import SharedState, server_half
from fedfit_coordinator.store import federations, repairs, rounds, updates, versions
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import Device
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.versions import Version
from fedfit_core import wire
from fedfit_core.admin import ModelRequest
from fedfit_core.errors import InputError, Refusal, RefusedError
from fedfit_core.federation import FederationSpec
from fedfit_core.methods import method_named
from fedfit_core.protocol import ModelFacts

_CACHED_FEDERATIONS = 4


class Downloads:
    def __init__(self, database: Database) -> None:
        self._database = database
        # A published version never changes. Its time is in the key, as a restore reuses numbers.
        self._cache: dict[tuple[int, int, float], SharedState] = {}
        self._cache_lock = threading.Lock()

    def for_task(self, device: Device, task_id: int) -> bytes:
        with self._database.read() as connection:
            lease = own_lease(connection, device, task_id)
            round_ = rounds.get(connection, lease.round_id)
            federation = federations.get(connection, device.federation_id)
            staleness_of(federation, round_)
            if not (version := versions.get(connection, federation.id, round_.base_version)).kept:
                message = f"version {version.number} is no longer kept"
                raise RefusedError(Refusal.ROUND_CLOSED, message)
            state = self.cutter(connection, federation, version).state
            previous = updates.last_selection(connection, device.id, federation.rollback_version)
        rng = np.random.default_rng(task_seed(federation, round_, device))
        widths = federation.spec.ladder[lease.rung]
        offer = server_half(federation.spec).offer(state, widths, previous, rng)
        is_trained = version.rounds_trained[lease.rung] > 0
        facts = ModelFacts(version=version.number, trained=is_trained, rung=lease.rung)
        return wire.encode(offer, facts)

    def for_serving(self, device: Device, rung: int) -> Download:
        with self._database.read() as connection:
            federation = federations.get(connection, device.federation_id)
            check_rung(federation, rung)
            version = versions.get(connection, federation.id, federation.version)
            cutter = self.cutter(connection, federation, version)
        return cutter.served(rung)

    def for_admin(
        self, name: str, request: ModelRequest, kind: FileFormat, known: Collection[str] = ()
    ) -> Download:
        with self._database.read() as connection:
            federation = federations.named(connection, name)
            require_whole_model(federation.spec)
            number = federation.version if request.version is None else request.version
            version = versions.get_kept(connection, federation.id, number)
            cutter = self.cutter(connection, federation, version)
        return cutter.file(request, kind, known)

    def cutter(self, connection: Connection, federation: Federation, version: Version) -> Cutter:
        """Only a federation's latest version is cached, as that is what its fleet asks for."""

        def load() -> SharedState:
            state = versions.load(connection, version)
            return replace(state, repairs=repairs.load(connection, federation.id))

        if version.number != federation.version:
            return Cutter(federation, version, load())
        key = (federation.id, version.number, version.created_at)
        with self._cache_lock:
            if key not in self._cache:
                self._cache = {k: kept for k, kept in self._cache.items() if k[0] != federation.id}
                if len(self._cache) == _CACHED_FEDERATIONS:
                    del self._cache[next(iter(self._cache))]
                self._cache[key] = load()
            return Cutter(federation, version, self._cache[key])


def require_whole_model(spec: FederationSpec) -> None:
    if not method_named(spec.method).has_whole_model:
        raise InputError(f"method {spec.method!r} has no whole shared model: export on a device")
