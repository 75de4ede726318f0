"""A federation's life: create it, change its policy, classes or versions, and delete it."""

from dataclasses import dataclass, replace

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from fedfit_coordinator.admin import validation
from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.rounds import deadlines
from fedfit_coordinator.rounds.progress import drop_old_payloads, publish_at_once, wake
from fedfit_coordinator.rounds.settling import Settling, mark_rollback
from fedfit_coordinator.store import devices, federations, rounds, teachers, updates, versions
from fedfit_coordinator.store.database import zero_deleted
from fedfit_coordinator.store.operations import Actor, Operations, audit
from fedfit_coordinator.store.records import Federation
from fedfit_coordinator.store.tokens import issue
from fedfit_core.class_changes import ClassChange
from fedfit_core.creation import NewFederation, Start, check_average
from fedfit_core.messages.admin import ChangedClasses
from fedfit_core.messages.federation import FederationSpec, Origin
from fedfit_core.options import NewToken, Policy, PolicyChange
from fedfit_core.privacy.settings import check_policy
from fedfit_core.support.errors import InputError, Refusal, RefusedError
from fedfit_core.support.records import validating


@dataclass
class Administration(Operations):
    _settling: Settling

    def create(self, by: Actor, request: NewFederation, start: Start | None = None) -> str:
        """Publish version 0, open round 1, and return the join token."""
        spec = request.to_spec()
        if not (spec.origin.given if start else spec.origin == Origin() and not spec.teacher):
            raise InputError("origin: weights need `given`, and without weights it has no meaning")
        initial = learner_of(spec).half.initial_state()
        if start:
            start.check(spec)
            initial = replace(initial, weights=start.weights)
        parts = list(start.teacher_parts(spec)) if start else []
        state, now = versions.EncodedState.of(spec.layout, initial), self._clock()
        limits = {"days": request.join_token_days, "max_uses": request.join_token_uses}
        join = NewToken.model_validate({"role": "join", "federation": spec.name} | limits)
        first = {"number": 0, "round": 0, "rounds_trained": [0] * len(spec.ladder)}
        try:
            with self._database.write() as connection:
                federation = federations.add(connection, request, spec, now)
                token = issue(connection, join, now).token
                versions.add(
                    connection, state, federation_id=federation.id, created_at=now, **first
                )
                if start and start.repairs:
                    versions.add_repairs(connection, federation.id, start.repairs)
                teachers.add(connection, federation.id, parts)
                rounds.open_next(connection, federation, now)
                audit(connection, by, now, "create", spec.name, method=spec.method)
        except IntegrityError as error:
            raise _taken(request.name) from error
        return token

    def require_unused(self, name: str) -> None:
        with self._database.read() as connection:
            if federations.exists(connection, name):
                raise _taken(name)

    def change(self, by: Actor, name: str, change: PolicyChange) -> None:
        with self._changing(name) as (connection, federation, now):
            _change(connection, by, now, "change", federation, change)

    def extend(self, by: Actor, name: str, more: int) -> None:
        with self._changing(name) as (connection, federation, now):
            if (last := federation.policy.rounds) is None:
                raise RefusedError(Refusal.CONFLICT, f"{name!r} has no last round to extend")
            with validating(f"cannot extend {name!r}"):
                change = PolicyChange(rounds=last + more)
            _change(connection, by, now, "extend", federation, change)

    def set_paused(self, by: Actor, name: str, paused: bool) -> None:
        """A paused federation gives out no work, and its deadline waits for work under way."""
        with self._changing(name) as (connection, federation, now):
            if federation.paused != paused:
                if not paused:
                    deadlines.resume(connection, federation, now)
                paused_at = now if paused else None
                federations.change(connection, federation.id, paused=paused, paused_at=paused_at)
                audit(connection, by, now, "pause" if paused else "resume", name)

    def change_classes(self, by: Actor, name: str, change: ClassChange) -> ChangedClasses:
        """Publishes a version at once.

        Updates that have arrived still count. A device at work keeps its place, and trains again.
        """
        with self._changing(name) as (connection, federation, now):
            spec, version = change.applied_to(federation.spec), None
            if not change.dry_run:
                version = _publish_classes(connection, federation, spec, now)
                detail = change.model_dump(mode="json", exclude_defaults=True)
                audit(connection, by, now, "change classes", name, **detail)
        return ChangedClasses(classes=spec.classes, version=version)

    def set_pinned(self, by: Actor, name: str, number: int, pinned: bool) -> None:
        with self._changing(name) as (connection, federation, now):
            find = versions.get_kept if pinned else versions.get
            if (version := find(connection, federation.id, number)).pinned != pinned:
                versions.change(connection, version, pinned=pinned)
                drop_old_payloads(connection, federation)
                action = "pin" if pinned else "unpin"
                audit(connection, by, now, action, name, version=number)

    def roll_back(self, by: Actor, name: str, number: int) -> int:
        """Publish an earlier version's weights as a new one, and return its number.

        Numbers only rise, so every cache and waiting device sees it as news.
        """
        with self._changing(name) as (connection, federation, now):
            learner = learner_of(spec := federation.spec)
            if reason := learner.why_no_rollback():
                raise InputError(f"method {spec.method!r} {reason}")
            target = versions.get_kept(connection, federation.id, number)
            if number < federation.network_from:
                raise InputError(f"version {number} is of the network before the last upgrade")
            half, state = learner.half, versions.load(connection, target)
            if earlier := versions.earlier_spec(connection, target):
                state = half.state_from(earlier, state)
            rounds.call_off(connection, federation, f"an admin rolled back to version {number}")
            if again := learner.roll_back(connection, federation, state):
                trained = {"rounds_trained": target.rounds_trained}
                mark_rollback(
                    connection,
                    publish_at_once(connection, federation, again, now, **trained),
                    number,
                )
            else:
                rounds.open_next(connection, federation, now)
                federations.revise(connection, federation, rolling_back_to=number)
            wake(connection, federation, now)
            published = federation.version + 1
            audit(connection, by, now, "rollback", name, to=number, published=published)
        return self._settling.settle(federation.id).rollback_version

    def delete(self, by: Actor, name: str) -> None:
        with self._changing(name) as (connection, federation, now):
            devices.end_tokens_of(connection, federation.id, federations.DELETED)
            zero_deleted(connection)
            federations.remove(connection, federation.id)
            audit(connection, by, now, "delete", name)
        self._database.scrub()


def _taken(name: str) -> RefusedError:
    return RefusedError(Refusal.CONFLICT, f"a federation named {name!r} exists already")


def _change(
    connection: Connection,
    by: Actor,
    now: float,
    action: str,
    old: Federation,
    change: PolicyChange,
) -> None:
    values = change.model_dump(exclude_unset=True)
    with validating(f"cannot change {old.name!r}"):
        policy = Policy.model_validate(old.policy.model_dump() | values)
    if policy.rounds is not None and policy.rounds < old.rounds_completed:
        raise InputError(f"rounds: {old.name!r} has completed {old.rounds_completed} already")
    check_average(old.spec.method, policy)
    check_policy(old.spec.privacy, policy)
    if policy == old.policy:
        return
    wake(connection, old, now)
    new = federations.change(connection, old.id, policy=policy.model_dump_json())
    if new.finished and not old.finished:
        rounds.call_off(connection, new, "an admin ended the federation")
    elif old.finished:
        rounds.open_next(connection, new, now)
    audit(connection, by, now, action, old.name, **values)


def _publish_classes(
    connection: Connection, old: Federation, spec: FederationSpec, now: float
) -> int:
    last, learner = versions.latest(connection, old), learner_of(spec)
    state = learner.half.state_from(old.spec, versions.load(connection, last))
    learner.channel.change_classes(connection, old, now)
    versions.record_spec(connection, old.id, old.spec)
    updates.record_classes(connection, old.id, old.spec.class_index.numbers)
    wake(connection, old, now)
    new = federations.change(connection, old.id, spec=spec.model_dump_json())
    learner.change_classes(connection, new)
    validation.follow_classes(connection, new)
    kept = {"caution": old.caution, "rounds_trained": last.rounds_trained}
    return publish_at_once(connection, new, state, now, **kept).version
