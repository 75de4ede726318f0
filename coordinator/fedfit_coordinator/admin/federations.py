"""A federation's life: create, change, pause, extend and delete it."""

from dataclasses import replace

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from fedfit_coordinator.fleet.tokens import issue
from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.operations import Operations
from fedfit_coordinator.rounds import deadlines
from fedfit_coordinator.rounds.progress import wake
from fedfit_coordinator.store import audit, devices, federations, rounds, versions
from fedfit_coordinator.store.audit import Actor
from fedfit_coordinator.store.live_round import call_off_round, open_next_round
from fedfit_coordinator.store.records import Federation
from fedfit_core.creation import NewFederation, Start, check_average
from fedfit_core.messages.federation import Origin
from fedfit_core.options import NewToken, Policy, PolicyChange
from fedfit_core.privacy.settings import check_policy
from fedfit_core.support.errors import InputError, Refusal, RefusedError
from fedfit_core.support.records import validating


class Administration(Operations):
    def create(self, by: Actor, request: NewFederation, start: Start | None = None) -> str:
        """Publish version 0, open round 1, and return the join token."""
        spec = request.to_spec()
        if not (spec.origin.given if start else spec.origin == Origin()):
            raise InputError("origin: weights need `given`, and without weights it has no meaning")
        initial = learner_of(spec).half.initial_state()
        if start:
            start.check(spec)
            initial = replace(initial, weights=start.weights)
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
                rounds.open_round(connection, federation.id, number=1, base_version=0, now=now)
                audit.record(connection, by, now, "create", spec.name, method=spec.method)
        except IntegrityError as error:
            message = f"a federation named {request.name!r} exists already"
            raise RefusedError(Refusal.CONFLICT, message) from error
        return token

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
                audit.record(connection, by, now, "pause" if paused else "resume", name)

    def delete(self, by: Actor, name: str) -> None:
        with self._changing(name) as (connection, federation, now):
            devices.end_tokens_of(connection, federation.id, federations.DELETED)
            federations.remove(connection, federation.id)
            audit.record(connection, by, now, "delete", name)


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
        call_off_round(connection, new, "an admin ended the federation")
    elif old.finished:
        open_next_round(connection, new, now)
    audit.record(connection, by, now, action, old.name, **values)
