"""Find the version that a device or an admin asks for. The latest is held in memory."""

import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import Connection

from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.rounds.leasing import own_lease, staleness_of, task_seed
from fedfit_coordinator.rounds.slicing import (
    Backbones,
    Download,
    FileFormat,
    VersionSlicer,
    identity_of,
)
from fedfit_coordinator.store import federations, leases, rounds, updates, versions
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.federations import check_rung
from fedfit_coordinator.store.records import Device, Federation, Round, SharedState, Version
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.methods import method_named, settings_of
from fedfit_core.options import ModelRequest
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
            state = versions.load(connection, version)
            return VersionSlicer(then, version, state, self._backbones(federation))
        with self._lock:
            held = self._held.get(federation.id)
            if held and identity_of(held.federation, held.version) == identity_of(
                federation, version
            ):
                return held
            return self.keep(federation, version, versions.load(connection, version))

    def keep(self, federation: Federation, version: Version, state: SharedState) -> VersionSlicer:
        with self._lock:
            slicer = VersionSlicer(federation, version, state, self._backbones(federation))
            self._held.pop(federation.id, None)
            if len(self._held) == _MOST_FEDERATIONS:
                del self._held[next(iter(self._held))]
            self._held[federation.id] = slicer
            return slicer

    def _backbones(self, federation: Federation) -> Backbones:
        """A frozen one is encoded once, for all versions. A restore can reuse a federation's id."""
        held = self._held.get(federation.id)
        if held and held.federation.public_id == federation.public_id:
            return held.backbones if settings_of(federation.spec).has_frozen_backbone else {}
        return {}


class Downloads:
    def __init__(self, database: Database, latest: LatestVersions) -> None:
        self._database, self._latest = database, latest

    def for_task(self, device: Device, task_id: int) -> bytes:
        with self._database.read() as connection:
            lease = own_lease(connection, device, task_id)
            round_ = rounds.get(connection, lease.round_id)
            federation = federations.get(connection, device.federation_id)
            slicer = self._base_of(connection, federation, round_)
            learner, previous = learner_of(federation.spec, lease.learner), None
            if not learner.half.offers_alike:
                previous = updates.last_selection(
                    connection, device.id, federation.rollback_version
                )
        return slicer.task_model(
            learner, lease.rung, previous, task_seed(federation, round_, device)
        )

    def backbone(self, device: Device, hash: str) -> bytes:
        """One that the federation serves, or one of the device's task."""
        with self._database.read() as connection:
            federation = federations.get(connection, device.federation_id)
            spec, slicer = federation.spec, None
            served = map(learner_of(spec).served_backbones, range(len(spec.ladder)))
            if candidates := [one for own in served for one in own]:
                slicer = self._latest.slicer(
                    connection, federation, versions.latest(connection, federation)
                )
            elif lease := leases.find_last(connection, device.id):
                candidates = learner_of(spec, lease.learner).task_backbones(lease.rung)
                with suppress(RefusedError):
                    slicer = self._base_of(
                        connection, federation, rounds.get(connection, lease.round_id)
                    )
        # The smallest first, as a larger one may never have to be encoded.
        for backbone in map(slicer.backbone, reversed(candidates)) if slicer else ():
            if backbone.hash == hash:
                return backbone.content
        raise RefusedError(Refusal.NOT_FOUND, "that backbone is not, or no longer, in use")

    def for_serving(self, device: Device, rung: int) -> Download:
        with self._database.read() as connection:
            federation = federations.get(connection, device.federation_id)
            check_rung(federation, rung)
            version = versions.latest(connection, federation)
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

    def _base_of(
        self, connection: Connection, federation: Federation, round_: Round
    ) -> VersionSlicer:
        """Raises if the round's work can no longer count."""
        staleness_of(federation, round_)
        if not (version := versions.get(connection, federation.id, round_.base_version)).kept:
            raise RefusedError(Refusal.ROUND_CLOSED, f"version {version.number} is no longer kept")
        return self._latest.slicer(connection, federation, version)


def require_whole_model(spec: FederationSpec) -> None:
    if not method_named(spec.method).has_whole_model:
        raise InputError(f"method {spec.method!r} has no whole shared model: export on a device")
