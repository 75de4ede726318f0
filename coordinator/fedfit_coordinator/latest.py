"""Hold each busy federation's latest version in memory, as that is what its fleet asks for."""

import threading
from dataclasses import replace

from sqlalchemy import Connection

from fedfit_coordinator.cutting import Cutter, identity_of
from fedfit_coordinator.methods import SharedState
from fedfit_coordinator.store import repairs, versions
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.versions import Version

_MOST_FEDERATIONS = 4


class LatestVersions:
    def __init__(self) -> None:
        self._held: dict[int, Cutter] = {}
        self._lock = threading.RLock()

    def cutter(self, connection: Connection, federation: Federation, version: Version) -> Cutter:
        """Of any version. Only the latest is kept."""
        if version.number != federation.version:
            return Cutter(federation, version, _load(connection, version))
        with self._lock:
            held = self._held.get(federation.id)
            if held and identity_of(held.federation, held.version) == identity_of(
                federation, version
            ):
                return held
            return self.keep(federation, version, _load(connection, version))

    def keep(self, federation: Federation, version: Version, state: SharedState) -> Cutter:
        with self._lock:
            self._held.pop(federation.id, None)
            if len(self._held) == _MOST_FEDERATIONS:
                del self._held[next(iter(self._held))]
            self._held[federation.id] = Cutter(federation, version, state)
            return self._held[federation.id]


def _load(connection: Connection, version: Version) -> SharedState:
    state = versions.load(connection, version)
    return replace(state, repairs=repairs.load(connection, version.federation_id))
