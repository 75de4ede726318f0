"""Make a version without a round, once something that was kept has been taken out or put back.

The change itself is a short transaction, which raises the federation's `revision`. The solving
holds no lock, and its result is published by compare-and-swap.
"""

import secrets
import threading
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Connection

from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.learners.kept import KeptStatistics
from fedfit_coordinator.rounds.downloads import LatestVersions
from fedfit_coordinator.rounds.progress import add_version
from fedfit_coordinator.store import federations, versions
from fedfit_coordinator.store.operations import Operations
from fedfit_coordinator.store.records import BatchChoice, Federation, SharedState


@dataclass
class Settling(Operations):
    _latest: LatestVersions
    _turns: dict[int, threading.Lock] = field(default_factory=dict)

    def left_over(self) -> list[int]:
        """The federations that nobody here is settling, as after a kill or a restore."""
        with self._database.read() as connection:
            found = federations.unsettled(connection)
        return [one for one in found if not (one in self._turns and self._turns[one].locked())]

    def settle(self, federation_id: int) -> Federation:
        """Returns once the latest version follows every change so far."""
        with self._turns.setdefault(federation_id, threading.Lock()):
            while (federation := self._try(federation_id)) is None:
                pass
        return federation

    def _try(self, federation_id: int) -> Federation | None:
        with self._reading(federation_id) as (connection, seen):
            learner = learner_of(seen.spec)
            if seen.revision == seen.settled_revision or not isinstance(learner, KeptStatistics):
                return seen
            slicer = self._latest.slicer(connection, seen)
            state, _, _, flaw = learner.result(connection, seen, base := slicer.state)
        if flaw:
            # The last version holds what has to go, so no head is better than that one.
            state = replace(base, extras={}, batches=BatchChoice(frozenset(), "", {}))
        encoded = versions.EncodedState.of(seen.spec.layout, state)
        with self._changing(federation_id) as (connection, federation, now):
            if (federation.version, federation.revision) != (seen.version, seen.revision):
                return None
            if is_new := seen.rolling_back_to is not None or not _is_same(state, base):
                facts: dict[str, Any] = {"round": seen.rounds_completed}
                facts["rounds_trained"] = learner.half.rounds_trained(
                    state, slicer.version.rounds_trained, []
                )
                caution = learner.half.caution(state)
                federation = add_version(connection, seen, encoded, now, caution=caution, **facts)
            federation = mark_settled(connection, federation, state)
            version = versions.latest(connection, federation)
        if is_new:
            self._latest.keep(federation, version, state)
        self._database.scrub()
        return federation


def mark_settled(connection: Connection, federation: Federation, state: SharedState) -> Federation:
    """Its latest version, which is `state`, follows every change so far."""
    learner_of(federation.spec).follow_version(connection, federation, state)
    if federation.revision == federation.settled_revision:
        return federation
    if (target := federation.rolling_back_to) is not None:
        federation = mark_rollback(connection, federation, target)
    settled = {"settled_revision": federation.revision, "rolling_back_to": None}
    return federations.change(connection, federation.id, **settled)


def mark_rollback(connection: Connection, federation: Federation, target: int) -> Federation:
    """Its latest version stands for that earlier one."""
    versions.change(connection, versions.latest(connection, federation), rollback_of=target)
    rollback = {"rollback_version": federation.version, "rollback_id": secrets.token_hex(8)}
    return federations.change(connection, federation.id, **rollback)


def _is_same(state: SharedState, base: SharedState) -> bool:
    if state.batches and base.batches:
        return state.batches.mark == base.batches.mark
    return not (state.extras or base.extras)
