"""Find the version that a device or an admin asks for, and have it cut."""

from collections.abc import Collection

from fedfit_coordinator.cutting import Download, FileFormat
from fedfit_coordinator.latest import LatestVersions
from fedfit_coordinator.leasing import check_rung, own_lease, staleness_of, task_seed
from fedfit_coordinator.store import federations, rounds, updates, versions
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import Device
from fedfit_core.admin import ModelRequest
from fedfit_core.errors import InputError, Refusal, RefusedError
from fedfit_core.federation import FederationSpec
from fedfit_core.methods import method_named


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
            cutter = self._latest.cutter(connection, federation, version)
            previous = updates.last_selection(connection, device.id, federation.rollback_version)
        return cutter.offer(lease.rung, previous, task_seed(federation, round_, device))

    def for_serving(self, device: Device, rung: int) -> Download:
        with self._database.read() as connection:
            federation = federations.get(connection, device.federation_id)
            check_rung(federation, rung)
            version = versions.get(connection, federation.id, federation.version)
            cutter = self._latest.cutter(connection, federation, version)
        return cutter.served(rung)

    def for_admin(
        self, name: str, request: ModelRequest, kind: FileFormat, known: Collection[str] = ()
    ) -> Download:
        with self._database.read() as connection:
            federation = federations.named(connection, name)
            require_whole_model(federation.spec)
            number = federation.version if request.version is None else request.version
            version = versions.get_kept(connection, federation.id, number)
            cutter = self._latest.cutter(connection, federation, version)
        return cutter.file(request, kind, known)


def require_whole_model(spec: FederationSpec) -> None:
    if not method_named(spec.method).has_whole_model:
        raise InputError(f"method {spec.method!r} has no whole shared model: export on a device")
