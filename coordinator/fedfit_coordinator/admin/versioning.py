"""Pin a version, or publish an earlier one again."""

import secrets
from collections.abc import Callable

from fedfit_coordinator.methods import server_half
from fedfit_coordinator.rounds.progress import (
    add_version,
    call_off_round,
    drop_old_payloads,
    wake,
)
from fedfit_coordinator.store import audit, federations, versions
from fedfit_coordinator.store.audit import Actor
from fedfit_coordinator.store.database import Database
from fedfit_core.methods import method_named
from fedfit_core.support.errors import InputError


class Versioning:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    def set_pinned(self, by: Actor, name: str, number: int, pinned: bool) -> None:
        with self._database.write() as connection:
            federation = federations.named(connection, name, lock=True)
            find = versions.get_kept if pinned else versions.get
            if (version := find(connection, federation.id, number)).pinned != pinned:
                versions.change(connection, version, pinned=pinned)
                drop_old_payloads(connection, federation)
                action = "pin" if pinned else "unpin"
                audit.record(connection, by, self._clock(), action, name, version=number)

    def roll_back(self, by: Actor, name: str, number: int) -> int:
        """Publish an earlier version's weights as a new one, and return its number.

        Numbers only rise, so every cache and waiting device sees it as news.
        """
        with self._database.write() as connection:
            federation, now = federations.named(connection, name, lock=True), self._clock()
            if not method_named((spec := federation.spec).method).shares_model:
                raise InputError(f"method {spec.method!r} has no shared model to roll back")
            if method_named(spec.method).keeps_updates:
                raise InputError(
                    f"method {spec.method!r} makes each version afresh, so a rollback would not "
                    "last: revoke or erase the device whose photos should not count"
                )
            target = versions.get_kept(connection, federation.id, number)
            half, state = server_half(spec), versions.load(connection, target)
            if earlier := versions.earlier_spec(connection, target):
                state = half.state_from(earlier, state)
            state = half.at_rest(state)
            call_off_round(connection, federation, f"an admin rolled back to version {number}")
            published = add_version(
                connection,
                federation,
                versions.EncodedState.of(spec.layout, state),
                now,
                round=federation.rounds_completed,
                rounds_trained=target.rounds_trained,
                rollback_of=number,
            ).version
            wake(connection, federation, now)
            rollback = {"rollback_version": published, "rollback_id": secrets.token_hex(8)}
            federations.change(connection, federation.id, **rollback)
            audit.record(connection, by, now, "rollback", name, to=number, published=published)
        return published
