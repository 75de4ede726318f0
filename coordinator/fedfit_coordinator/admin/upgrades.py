"""Move a federation to another network. The new one is on trial until it is as good as the old.

Devices send their batches again for it, and go on predicting with what they have.
"""

import logging
import secrets
from dataclasses import replace

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.admin import validation
from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.rounds.downloads import require_whole_model
from fedfit_coordinator.rounds.progress import publish_at_once, wake
from fedfit_coordinator.store import batches, devices, federations, rounds, teachers, versions
from fedfit_coordinator.store.operations import Actor, Operations, audit
from fedfit_coordinator.store.records import Federation
from fedfit_core.creation import NewFederation, Start
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.methods import settings_of
from fedfit_core.support.errors import InputError, Refusal, RefusedError
from fedfit_core.support.evidence import wilson_interval
from fedfit_core.support.wording import some_of

logger = logging.getLogger(__name__)


class Upgrades(Operations):
    def check(self, name: str) -> FederationSpec:
        """Raises unless it can be upgraded."""
        with self._reading(name) as (_, federation):
            _require_upgradable(federation.spec)
        return federation.spec

    def begin(self, by: Actor, name: str, request: NewFederation, start: Start | None) -> None:
        network = request.to_spec()
        if not (start and network.origin.pretrained and settings_of(network).has_frozen_backbone):
            raise InputError("an upgrade needs a pre-trained network, and the method head")
        start.check(network)
        parts = list(start.teacher_parts(network))
        with self._changing(name) as (connection, old, now):
            _require_upgradable(old.spec)
            spec = _on_network(old.spec, network)
            serving = old.serving_version
            if serving is None and any(versions.latest(connection, old).rounds_trained):
                serving = old.version
            rounds.call_off(connection, old, "an admin has changed the network")
            wake(connection, old, now)
            versions.record_spec(connection, old.id, old.spec)
            versions.add_repairs(connection, old.id, start.repairs, spec.network_id)
            teachers.add(connection, old.id, parts)
            batches.retire(connection, old.id, were_on_trial=old.serving_version is not None)
            devices.forget_rungs(connection, old.id)
            federations.forget_channel_use(connection, old.id)
            # Devices come back at any time, and each needs a round.
            policy = old.policy.model_copy(update={"rounds": None, "average": "mean"})
            new = federations.change(
                connection,
                old.id,
                spec=spec.model_dump_json(),
                policy=policy.model_dump_json(),
                network_from=old.version + 1,
                serving_version=serving,
            )
            validation.follow_input(connection, old.spec, new)
            state = replace(learner_of(spec).half.initial_state(), weights=start.weights)
            publish_at_once(connection, new, state, now, rounds_trained=[0] * len(spec.ladder))
            audit(connection, by, now, "upgrade", name, teacher=bool(spec.teacher))

    def review(self, federation_id: int) -> None:
        """After a device's report."""
        with self._reading(federation_id) as (connection, federation):
            if federation.serving_version is None or why_on_trial(connection, federation):
                return
        self.finish(Actor("the coordinator"), federation.name, is_forced=False)

    def finish(self, by: Actor, name: str, *, is_forced: bool = True) -> None:
        """It publishes a version, which is how devices hear of it."""
        with self._changing(name) as (connection, federation, now):
            if federation.serving_version is None:
                if is_forced:
                    raise RefusedError(Refusal.CONFLICT, f"{name!r} has no network on trial")
                return
            last = versions.latest(connection, federation)
            federation = federations.change(connection, federation.id, serving_version=None)
            state = versions.load(connection, last)
            publish_at_once(connection, federation, state, now, rounds_trained=last.rounds_trained)
            audit(connection, by, now, "finish upgrade", name)
        logger.info("%s: the new network serves from now on", name)


def why_on_trial(connection: Connection, federation: Federation) -> str | None:
    """What the new network still lacks. Each class needs half of the images that it had."""
    if federation.serving_version is None:
        return None
    index = federation.spec.class_index
    found = (batches.by_class(connection, federation.id, old) for old in (False, True))
    now, then = ({label: images for label, (images, _) in one.items()} for one in found)
    # A network that was trained by gradients may know any class.
    needed = {one: (then.get(one, 0) + 1) // 2 if then else 1 for one in index.numbers}
    if lacking := [one for one in index.numbers if now.get(one, 0) < needed[one]]:
        names = [index.roster[one].name for one in lacking]
        return f"the new network waits for more images of {some_of(names)}"
    reports = [
        one
        for one in devices.reports(connection, federation.id)
        if one.version >= federation.network_from
    ]
    if not any(one.version == federation.version for one in reports):
        return "no device has tried the new network's latest version yet"
    pairs = [
        (one.hold_out_images, one.accuracy_after, one.accuracy_in_use)
        for one in reports
        if one.hold_out_images and None not in (one.accuracy_after, one.accuracy_in_use)
    ]
    if not pairs:
        return None
    images, *accuracies = np.array(pairs, float).T
    new, old = np.average(accuracies, axis=1, weights=images).clip(0, 1)
    # By Laplace's rule, or one mistake would count as worse than none, however few the images.
    if wilson_interval(new, count := images.sum())[1] < (old * count + 1) / (count + 2):
        return f"the new network gets {new:.0%} of the devices' images right, and the old {old:.0%}"
    return None


def _require_upgradable(spec: FederationSpec) -> None:
    require_whole_model(spec)
    spec.privacy.require_upgradable()


def _on_network(spec: FederationSpec, network: FederationSpec) -> FederationSpec:
    if network.classes != spec.classes:
        raise RefusedError(Refusal.CONFLICT, f"the classes of {spec.name!r} have changed meanwhile")
    if network.privacy.is_on or network.blueprint.image.kind != spec.blueprint.image.kind:
        raise InputError("an upgrade changes neither the protection nor the kind of input")
    kept = spec.model_dump(include={"name", "seed"}) | {"roster": spec.roster}
    # Devices follow it as they do a change of the classes.
    new_id = secrets.token_hex(8)
    return network.model_copy(update=kept | {"roster_id": new_id, "network_id": new_id})
