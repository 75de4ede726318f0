"""Cut models: for a device to train or to predict with, and for an admin to keep."""

import threading
from dataclasses import replace

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.leasing import check_rung, own_lease, staleness_of, task_seed
from fedfit_coordinator.methods import SharedState, server_half
from fedfit_coordinator.round_rules import largest_trained
from fedfit_coordinator.store import federations, repairs, rounds, updates, versions
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import Device
from fedfit_coordinator.store.federations import Federation
from fedfit_core import wire
from fedfit_core.errors import InputError, Refusal, RefusedError
from fedfit_core.methods import method_named
from fedfit_core.model import Model
from fedfit_core.protocol import ModelFacts
from fedfit_core.slicing import resize_blueprint, widths_of
from fedfit_export.metadata import Provenance

_CACHED_VERSIONS = 4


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
            state = self._load(connection, federation.id, round_.base_version)
            trained = versions.rounds_trained(connection, federation.id, round_.base_version)
            previous = updates.last_selection(connection, device.id)
        rng = np.random.default_rng(task_seed(federation, round_, device))
        widths = federation.spec.ladder[lease.rung]
        offer = server_half(federation.spec).offer(state, widths, previous, rng)
        facts = ModelFacts(version=round_.base_version, trained=trained[lease.rung] > 0)
        return wire.encode(offer, facts)

    def for_serving(self, device: Device, rung: int) -> bytes:
        with self._database.read() as connection:
            federation = federations.get(connection, device.federation_id)
            check_rung(federation, rung)
            return wire.encode(*self._latest(connection, federation, rung))

    def for_admin(self, name: str, macs_fraction: float) -> tuple[Model, Provenance]:
        with self._database.read() as connection:
            federation = federations.named(connection, name)
            spec, layout = federation.spec, federation.spec.layout
            method = method_named(spec.method)
            if not (method.shares_model and method.shares_statistics):
                raise InputError(
                    f"method {spec.method!r} has no whole shared model: export on a device"
                )
            shares = [layout.macs(widths) / layout.macs() for widths in spec.ladder]
            if macs_fraction < shares[-1]:
                raise InputError(f"the smallest size has {shares[-1]:.4g} of the full model's MACs")
            rung = next(rung for rung, share in enumerate(shares) if share <= macs_fraction)
            payload, facts = self._latest(connection, federation, rung)
        model = Model(
            resize_blueprint(spec.blueprint, widths_of(payload.selection)), payload.arrays
        )
        return model, Provenance(classes=spec.classes, federation=name, **facts.model_dump())

    def _latest(
        self, connection: Connection, federation: Federation, rung: int
    ) -> tuple[wire.Payload, ModelFacts]:
        """The largest trained size from `rung` down; `rung` itself while none is trained."""
        spec, version = federation.spec, federation.version
        trained = versions.rounds_trained(connection, federation.id, version)
        chosen = rung if spec.origin.trained else largest_trained(trained, at_most=rung)
        state = self._load(connection, federation.id, version)
        payload = server_half(spec).serve(state, spec.ladder[rung if chosen is None else chosen])
        return payload, ModelFacts(version=version, trained=chosen is not None)

    def _load(self, connection: Connection, federation_id: int, number: int) -> SharedState:
        if (stamp := versions.stamp(connection, federation_id, number)) is None:
            raise RefusedError(Refusal.ROUND_CLOSED, f"version {number} is no longer kept")
        key = (federation_id, number, stamp)
        with self._cache_lock:
            if key not in self._cache:
                self._cache = {k: kept for k, kept in self._cache.items() if k[0] != federation_id}
                if len(self._cache) == _CACHED_VERSIONS:
                    del self._cache[next(iter(self._cache))]
                state = versions.load(connection, federation_id, number)
                self._cache[key] = replace(state, repairs=repairs.load(connection, federation_id))
            return self._cache[key]
