"""Pin a version, or publish an earlier one again."""

import secrets

from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.operations import Operations
from fedfit_coordinator.rounds.progress import drop_old_payloads, publish_at_once, wake
from fedfit_coordinator.store import audit, federations, versions
from fedfit_coordinator.store.audit import Actor
from fedfit_coordinator.store.live_round import call_off_round
from fedfit_core.support.errors import InputError


class Versioning(Operations):
    def set_pinned(self, by: Actor, name: str, number: int, pinned: bool) -> None:
        with self._changing(name) as (connection, federation, now):
            find = versions.get_kept if pinned else versions.get
            if (version := find(connection, federation.id, number)).pinned != pinned:
                versions.change(connection, version, pinned=pinned)
                drop_old_payloads(connection, federation)
                action = "pin" if pinned else "unpin"
                audit.record(connection, by, now, action, name, version=number)

    def roll_back(self, by: Actor, name: str, number: int) -> int:
        """Publish an earlier version's weights as a new one, and return its number.

        Numbers only rise, so every cache and waiting device sees it as news.
        """
        with self._changing(name) as (connection, federation, now):
            learner = learner_of(spec := federation.spec)
            if reason := learner.why_no_rollback():
                raise InputError(f"method {spec.method!r} {reason}")
            target = versions.get_kept(connection, federation.id, number)
            half, state = learner.half, versions.load(connection, target)
            if earlier := versions.earlier_spec(connection, target):
                state = half.state_from(earlier, state)
            state = half.at_rest(state)
            call_off_round(connection, federation, f"an admin rolled back to version {number}")
            facts = {"rounds_trained": target.rounds_trained, "rollback_of": number}
            published = publish_at_once(connection, federation, state, now, **facts).version
            wake(connection, federation, now)
            rollback = {"rollback_version": published, "rollback_id": secrets.token_hex(8)}
            federations.change(connection, federation.id, **rollback)
            audit.record(connection, by, now, "rollback", name, to=number, published=published)
        return published
