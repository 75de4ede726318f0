"""Published versions of a federation's shared model."""

from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import Column, Connection, Row, bindparam, delete, insert, select, update

from fedfit_coordinator.store import repairs
from fedfit_coordinator.store.federations import Federation, parse_spec
from fedfit_coordinator.store.paging import Window, read_page
from fedfit_coordinator.store.records import SharedState
from fedfit_coordinator.store.tables import version_states, versions
from fedfit_core.formats import wire
from fedfit_core.messages.admin import Page
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.layout import Layout
from fedfit_core.model.tensors import Arrays
from fedfit_core.support.errors import Refusal, RefusedError


@dataclass(frozen=True)
class EncodedState:
    weights: bytes
    method_state: bytes

    @classmethod
    def of(cls, layout: Layout, state: SharedState) -> "EncodedState":
        weights = wire.Payload.of(layout, layout.widths, state.weights)
        extras = wire.Payload().with_extras(state.extras, "state")
        return cls(wire.encode(weights), wire.encode(extras))


@dataclass(frozen=True)
class Version:
    id: int
    federation_id: int
    number: int
    round: int
    rounds_trained: list[int]
    created_at: float
    pinned: bool
    rollback_of: int | None
    scores: list[float] | None
    kept: bool


_VERSION = select(
    *(versions.c[field.name] for field in fields(Version) if field.name != "kept"),
    version_states.c.id.is_not(None).label("kept"),
).outerjoin(version_states)
_WITH_STATE = select(version_states.c.version_id).correlate(None)
_BY_NUMBER = _VERSION.where(
    versions.c.federation_id == bindparam("federation"), versions.c.number == bindparam("number")
)
_ADD, _ADD_STATE = insert(versions).returning(versions.c.id), insert(version_states)
_DROP_STATES = delete(version_states).where(
    select(versions.c.id)
    .where(versions.c.id == version_states.c.version_id, ~versions.c.pinned)
    .where(versions.c.federation_id == bindparam("federation"))
    .where(versions.c.number < bindparam("before"))
    .exists()
)


def add(connection: Connection, state: EncodedState, **values: Any) -> None:
    version_id = connection.execute(_ADD, values).scalar_one()
    connection.execute(_ADD_STATE, {"version_id": version_id, **vars(state)})


def get(connection: Connection, federation_id: int, number: int) -> Version:
    row = connection.execute(_BY_NUMBER, {"federation": federation_id, "number": number}).first()
    if row is None:
        raise RefusedError(Refusal.NOT_FOUND, f"there is no version {number}")
    return _from_row(row)


def latest(connection: Connection, federation: Federation) -> Version:
    return get(connection, federation.id, federation.version)


def get_kept(connection: Connection, federation_id: int, number: int) -> Version:
    if not (version := get(connection, federation_id, number)).kept:
        message = f"version {number} is no longer kept: only recent and pinned ones are"
        raise RefusedError(Refusal.NOT_FOUND, message)
    return version


def page(
    connection: Connection, federation_id: int, window: Window, *, kept: bool
) -> Page[Version]:
    query = _VERSION.where(versions.c.federation_id == federation_id)
    query = query.where(versions.c.id.in_(_WITH_STATE)) if kept else query
    return read_page(connection, query, versions.c.number, window, _from_row, newest_first=True)


def load(connection: Connection, version: Version) -> SharedState:
    """One part after the other, as each is held twice while it is decoded."""

    def part(column: Column[bytes]) -> Arrays:
        query = select(column).where(version_states.c.version_id == version.id)
        return wire.decode(connection.execute(query).scalar_one())[0].arrays

    weights, extras = part(version_states.c.weights), part(version_states.c.method_state)
    return SharedState(weights, extras, repairs.load(connection, version.federation_id))


def earlier_spec(connection: Connection, version: Version) -> FederationSpec | None:
    """The federation as it then was, if its classes have changed since."""
    query = select(version_states.c.spec).where(version_states.c.version_id == version.id)
    return parse_spec(text) if (text := connection.scalar(query)) else None


def record_spec(connection: Connection, federation_id: int, spec: FederationSpec) -> None:
    """Before its classes change."""
    own = select(versions.c.id).where(versions.c.federation_id == federation_id)
    statement = update(version_states).where(
        version_states.c.version_id.in_(own), version_states.c.spec.is_(None)
    )
    connection.execute(statement.values(spec=spec.model_dump_json()))


def change(connection: Connection, version: Version, **values: Any) -> None:
    connection.execute(update(versions).where(versions.c.id == version.id).values(values))


def drop_states(connection: Connection, federation_id: int, before: int) -> None:
    """Of the versions that are not pinned."""
    connection.execute(_DROP_STATES, {"federation": federation_id, "before": before})


def _from_row(row: Row[*tuple[Any, ...]]) -> Version:
    return Version(**row._asdict())
