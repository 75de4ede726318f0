"""Find the version that a device or an admin asks for. The latest is held in memory."""

import threading
from collections.abc import Collection
from dataclasses import replace

from sqlalchemy import Connection

from fedfit_coordinator.methods import server_half
from fedfit_coordinator.rounds.leasing import own_lease, staleness_of, task_seed
from fedfit_coordinator.rounds.slicing import Download, FileFormat, VersionSlicer, identity_of
from fedfit_coordinator.store import federations, repairs, rounds, updates, versions
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import Device
from fedfit_coordinator.store.federations import Federation, check_rung
from fedfit_coordinator.store.records import SharedState
from fedfit_coordinator.store.versions import Version
from fedfit_core.messages.admin import ModelRequest
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.methods import method_named
from fedfit_core.support.errors import InputError, Refusal, RefusedError

_MOST_FEDERATIONS = 4


class LatestVersions:
    def __init__(self) -> None:
        self._held: dict[int, VersionSlicer] = {}
        self._lock = threading.RLock()

    def slicer(
        self, connection: Connection, federation: Federation, version: Version
    ) -> VersionSlicer:
        """Of any version. Only the latest is kept."""
        if version.number != federation.version:
            spec = versions.earlier_spec(connection, version) or federation.spec
            then = replace(federation, spec=spec)
            return VersionSlicer(then, version, _load(connection, version))
        with self._lock:
            held = self._held.get(federation.id)
            if held and identity_of(held.federation, held.version) == identity_of(
                federation, version
            ):
                return held
            return self.keep(federation, version, _load(connection, version))

    def keep(self, federation: Federation, version: Version, state: SharedState) -> VersionSlicer:
        with self._lock:
            self._held.pop(federation.id, None)
            if len(self._held) == _MOST_FEDERATIONS:
                del self._held[next(iter(self._held))]
            self._held[federation.id] = VersionSlicer(federation, version, state)
            return self._held[federation.id]


def _load(connection: Connection, version: Version) -> SharedState:
    state = versions.load(connection, version)
    return replace(state, repairs=repairs.load(connection, version.federation_id))


class Downloads:
    def __init__(self, database: Database, latest: LatestVersions) -> None:
        self._database, self._latest = database, latest

    def for_task(self, device: Device, task_id: int) -> bytes:
        with self._database.read() as connection:
            lease = own_lease(connection, device, task_id)
            round_ = rounds.get(connection, lease.round_id)
            federation = federations.get(connection, device.federation_id)
            staleness_of(federation, round_)
            if not (version := versions.get(connection, federation.id, round_.base_version)).kept:
                message = f"version {version.number} is no longer kept"
                raise RefusedError(Refusal.ROUND_CLOSED, message)
            slicer = self._latest.slicer(connection, federation, version)
            previous, since = None, federation.rollback_version
            if not server_half(federation.spec).offers_alike:
                previous = updates.last_selection(connection, device.id, since)
        return slicer.offer(lease.rung, previous, task_seed(federation, round_, device))

    def for_serving(self, device: Device, rung: int) -> Download:
        with self._database.read() as connection:
            federation = federations.get(connection, device.federation_id)
            check_rung(federation, rung)
            version = versions.get(connection, federation.id, federation.version)
            slicer = self._latest.slicer(connection, federation, version)
        return slicer.served(rung)

    def for_admin(
        self, name: str, request: ModelRequest, kind: FileFormat, known: Collection[str] = ()
    ) -> Download:
        with self._database.read() as connection:
            federation = federations.named(connection, name)
            require_whole_model(federation.spec)
            number = federation.version if request.version is None else request.version
            version = versions.get_kept(connection, federation.id, number)
            slicer = self._latest.slicer(connection, federation, version)
        return slicer.file(request, kind, known)


def require_whole_model(spec: FederationSpec) -> None:
    if not method_named(spec.method).has_whole_model:
        raise InputError(f"method {spec.method!r} has no whole shared model: export on a device")
