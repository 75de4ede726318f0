"""Published versions of a federation's shared model."""

from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import Column, Connection, Select, bindparam, delete, insert, select, update

from fedfit_coordinator.store.federations import parse_spec
from fedfit_coordinator.store.paging import Window, read_page
from fedfit_coordinator.store.records import Federation, SharedState, Version
from fedfit_coordinator.store.tables import repairs, version_states, versions
from fedfit_core.formats import wire
from fedfit_core.messages.admin import Page
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.blueprint import Layout
from fedfit_core.model.repairs import REPAIR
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


_VERSION: Select[*tuple[Any, ...]] = select(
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
    return Version(*row)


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
    return read_page(
        connection, query, versions.c.number, window, lambda row: Version(*row), newest_first=True
    )


def load(connection: Connection, version: Version) -> SharedState:
    """One part after the other, as each is held twice while it is decoded."""

    def part(column: Column[bytes]) -> Arrays:
        query = select(column).where(version_states.c.version_id == version.id)
        return wire.decode(connection.execute(query).scalar_one())[0].arrays

    weights, extras = part(version_states.c.weights), part(version_states.c.method_state)
    stored = select(repairs.c.payload).where(repairs.c.federation_id == version.federation_id)
    payload = connection.scalar(stored)
    return SharedState(weights, extras, wire.decode(payload)[0].arrays if payload else {})


def add_repairs(connection: Connection, federation_id: int, arrays: Arrays) -> None:
    """Of a pre-trained federation's smaller sizes. They are stored once, for all its versions."""
    payload = wire.encode(wire.Payload().with_extras(arrays, REPAIR))
    connection.execute(insert(repairs).values(federation_id=federation_id, payload=payload))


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
