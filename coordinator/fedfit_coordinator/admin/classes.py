"""Add, rename and remove the classes of a running federation."""

from collections.abc import Callable

from sqlalchemy import Connection

from fedfit_coordinator.admin import validation
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.rounds.progress import add_version, begin_round_again, wake
from fedfit_coordinator.store import audit, federations, updates, versions
from fedfit_coordinator.store.audit import Actor
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.federations import Federation
from fedfit_core.class_changes import ClassChange
from fedfit_core.messages.admin import ChangedClasses
from fedfit_core.messages.federation import FederationSpec


class Classes:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    def change(self, by: Actor, name: str, change: ClassChange) -> ChangedClasses:
        """Publishes a version at once.

        Updates that have arrived still count. A device at work keeps its place, and trains again.
        """
        with self._database.write() as connection:
            federation, now = federations.named(connection, name, lock=True), self._clock()
            spec, version = change.applied_to(federation.spec), None
            if not change.dry_run:
                version = _publish(connection, federation, spec, now)
                detail = change.model_dump(mode="json", exclude_defaults=True)
                audit.record(connection, by, now, "change classes", name, **detail)
        return ChangedClasses(classes=spec.classes, version=version)


def _publish(connection: Connection, old: Federation, spec: FederationSpec, now: float) -> int:
    last = versions.get(connection, old.id, old.version)
    state = server_half(spec).state_from(old.spec, versions.load(connection, last))
    if spec.privacy.secure_aggregation:
        begin_round_again(connection, old, "an admin changed the classes", now)
    versions.record_spec(connection, old.id, old.spec)
    updates.record_classes(connection, old.id, old.spec.class_index.numbers)
    wake(connection, old, now)
    new = federations.change(connection, old.id, spec=spec.model_dump_json())
    validation.follow_classes(connection, new)
    return add_version(
        connection,
        new,
        versions.EncodedState.of(spec.layout, state),
        now,
        round=old.rounds_completed,
        caution=old.caution,
        rounds_trained=last.rounds_trained,
    ).version
