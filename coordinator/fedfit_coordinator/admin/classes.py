"""Add, rename and remove the classes of a running federation."""

from sqlalchemy import Connection

from fedfit_coordinator.admin import validation
from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.operations import Operations
from fedfit_coordinator.rounds.progress import publish_at_once, wake
from fedfit_coordinator.store import audit, federations, updates, versions
from fedfit_coordinator.store.audit import Actor
from fedfit_coordinator.store.records import Federation
from fedfit_core.class_changes import ClassChange
from fedfit_core.messages.admin import ChangedClasses
from fedfit_core.messages.federation import FederationSpec


class Classes(Operations):
    def change(self, by: Actor, name: str, change: ClassChange) -> ChangedClasses:
        """Publishes a version at once.

        Updates that have arrived still count. A device at work keeps its place, and trains again.
        """
        with self._changing(name) as (connection, federation, now):
            spec, version = change.applied_to(federation.spec), None
            if not change.dry_run:
                version = _publish(connection, federation, spec, now)
                detail = change.model_dump(mode="json", exclude_defaults=True)
                audit.record(connection, by, now, "change classes", name, **detail)
        return ChangedClasses(classes=spec.classes, version=version)


def _publish(connection: Connection, old: Federation, spec: FederationSpec, now: float) -> int:
    last, learner = versions.latest(connection, old), learner_of(spec)
    state = learner.half.state_from(old.spec, versions.load(connection, last))
    learner.channel.change_classes(connection, old, now)
    versions.record_spec(connection, old.id, old.spec)
    updates.record_classes(connection, old.id, old.spec.class_index.numbers)
    wake(connection, old, now)
    new = federations.change(connection, old.id, spec=spec.model_dump_json())
    validation.follow_classes(connection, new)
    kept = {"caution": old.caution, "rounds_trained": last.rounds_trained}
    return publish_at_once(connection, new, state, now, **kept).version
