"""Published versions of a federation's shared model, and what devices report of them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from sqlalchemy import Column, Connection, Select, bindparam, delete, insert, select, update

from fedfit_coordinator.store import federations
from fedfit_coordinator.store.federations import parse_spec
from fedfit_coordinator.store.paging import Window, read_page
from fedfit_coordinator.store.records import BatchChoice, Federation, SharedState, Version
from fedfit_coordinator.store.tables import repairs, reports, version_states, versions
from fedfit_core.formats import wire
from fedfit_core.messages.admin import Page
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import ModelReport
from fedfit_core.model.blueprint import Layout
from fedfit_core.model.repairs import REPAIR
from fedfit_core.model.tensors import Arrays
from fedfit_core.support.errors import Refusal, RefusedError

_NETWORK_END = ":"


@dataclass(frozen=True)
class EncodedState:
    weights: bytes
    method_state: bytes
    batches: dict[str, Any] | None

    @classmethod
    def of(cls, layout: Layout, state: SharedState) -> "EncodedState":
        weights = wire.Payload.of(layout, layout.widths, state.weights)
        extras = wire.Payload().with_extras(state.extras, "state")
        choice = state.batches and {"ids": sorted(state.batches.ids), "mark": state.batches.mark}
        return cls(wire.encode(weights), wire.encode(extras), choice)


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
    .where(versions.c.number != bindparam("serving"))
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
    rows, following = read_page(connection, query, versions.c.number, window, newest_first=True)
    return Page(items=[Version(*row) for row in rows], next=following)


def load(connection: Connection, version: Version) -> SharedState:
    """One part after the other, as each is held twice while it is decoded."""

    def part(column: Column[bytes]) -> Arrays:
        query = select(column).where(version_states.c.version_id == version.id)
        return wire.decode(connection.execute(query).scalar_one())[0].arrays

    weights, extras = part(version_states.c.weights), part(version_states.c.method_state)
    spec = (
        earlier_spec(connection, version) or federations.get(connection, version.federation_id).spec
    )
    own_repairs = {
        name.rpartition(_NETWORK_END)[2]: array
        for name, array in _all_repairs(connection, version.federation_id).items()
        if name.rpartition(_NETWORK_END)[0] == spec.network_id
    }
    own = select(version_states.c.batches).where(version_states.c.version_id == version.id)
    listed = connection.scalar(own)
    choice = listed and BatchChoice(frozenset(listed["ids"]), listed["mark"], {})
    return SharedState(weights, extras, own_repairs, choice)


def take_out(connection: Connection, federation: Federation, batch_ids: Collection[int]) -> None:
    """A kept version that holds one of these loses its heads. They are solved again on demand."""
    query = select(*version_states.c["id", "batches"]).join(versions)
    empty = wire.encode(wire.Payload())
    for state_id, listed in connection.execute(
        query.where(versions.c.federation_id == federation.id)
    ).all():
        if (
            listed
            and (ids := [one for one in listed["ids"] if one not in batch_ids]) != listed["ids"]
        ):
            statement = update(version_states).where(version_states.c.id == state_id)
            connection.execute(
                statement.values(method_state=empty, batches={"ids": ids, "mark": ""})
            )


def drop_unlisted(connection: Connection, federation: Federation, before: int) -> None:
    """The versions that cannot be solved again, pinned or not. The first has learnt nothing."""
    own = select(versions.c.id).where(versions.c.federation_id == federation.id)
    own = own.where(versions.c.number.between(1, min(before, federation.version) - 1))
    statement = delete(version_states).where(version_states.c.version_id.in_(own))
    connection.execute(statement.where(version_states.c.batches.is_(None)))


def add_repairs(
    connection: Connection, federation_id: int, arrays: Arrays, network_id: str = ""
) -> None:
    """Of a pre-trained network's smaller sizes. They are stored once, for all its versions."""
    prefix = network_id and network_id + _NETWORK_END
    every = _all_repairs(connection, federation_id) | {prefix + n: one for n, one in arrays.items()}
    payload = wire.encode(wire.Payload().with_extras(every, REPAIR))
    connection.execute(delete(repairs).where(repairs.c.federation_id == federation_id))
    connection.execute(insert(repairs).values(federation_id=federation_id, payload=payload))


def _all_repairs(connection: Connection, federation_id: int) -> Arrays:
    stored = select(repairs.c.payload).where(repairs.c.federation_id == federation_id)
    return wire.decode(payload)[0].arrays if (payload := connection.scalar(stored)) else {}


def earlier_spec(connection: Connection, version: Version) -> FederationSpec | None:
    """The federation as it then was, if its classes or its network have changed since."""
    query = select(version_states.c.spec).where(version_states.c.version_id == version.id)
    return parse_spec(text) if (text := connection.scalar(query)) else None


def record_spec(connection: Connection, federation_id: int, spec: FederationSpec) -> None:
    """Before they change."""
    own = select(versions.c.id).where(versions.c.federation_id == federation_id)
    statement = update(version_states).where(
        version_states.c.version_id.in_(own), version_states.c.spec.is_(None)
    )
    connection.execute(statement.values(spec=spec.model_dump_json()))


def change(connection: Connection, version: Version, **values: Any) -> None:
    connection.execute(update(versions).where(versions.c.id == version.id).values(values))


def drop_states(connection: Connection, federation: Federation, before: int) -> None:
    """Of the versions that are not pinned, and do not serve."""
    serving = -1 if federation.serving_version is None else federation.serving_version
    connection.execute(
        _DROP_STATES, {"federation": federation.id, "before": before, "serving": serving}
    )


class ReportSums(NamedTuple):
    """Of what devices report after personalising one size of one version."""

    devices: int = 0
    images_before: int = 0
    correct_before: float = 0
    images_after: int = 0
    correct_after: float = 0


_REPORT_KEYS = ("federation_id", "version", "rung")
_ADD_TO_SUMS = (
    update(reports)
    .where(*(reports.c[key] == bindparam(f"_{key}") for key in _REPORT_KEYS))
    .values({key: reports.c[key] + bindparam(f"_{key}") for key in ReportSums._fields})
)


def add_report(connection: Connection, federation_id: int, report: ModelReport) -> None:
    """The caller holds the federation's lock."""
    images, before, after = report.hold_out_images, report.accuracy_before, report.accuracy_after
    sums = ReportSums(
        devices=1,
        images_before=0 if before is None else images,
        correct_before=images * (before or 0),
        images_after=0 if after is None else images,
        correct_after=images * (after or 0),
    )
    row = {"federation_id": federation_id, "version": report.version, "rung": report.rung}
    row |= sums._asdict()
    if not connection.execute(
        _ADD_TO_SUMS, {f"_{key}": value for key, value in row.items()}
    ).rowcount:
        connection.execute(insert(reports), row)


def reported(
    connection: Connection, federation_id: int, versions: Collection[int]
) -> dict[int, dict[int, ReportSums]]:
    """By version and rung."""
    query = select(
        reports.c.version, reports.c.rung, *(reports.c[key] for key in ReportSums._fields)
    )
    query = query.where(reports.c.federation_id == federation_id, reports.c.version.in_(versions))
    found = defaultdict[int, dict[int, ReportSums]](dict)
    for version, rung, *sums in connection.execute(query):
        found[version][rung] = ReportSums(*sums)
    return found
