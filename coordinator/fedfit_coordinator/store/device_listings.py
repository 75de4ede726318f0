"""Devices, as admins see them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Select, case, func, select

from fedfit_coordinator.store import updates
from fedfit_coordinator.store.devices import LONGEST_HINT_SECONDS
from fedfit_coordinator.store.leases import at_work
from fedfit_coordinator.store.paging import Window, read_page, read_sorted_page
from fedfit_coordinator.store.records import Federation, LeaseState
from fedfit_coordinator.store.tables import devices, leases
from fedfit_coordinator.store.tables import updates as update_rows
from fedfit_core.messages.admin import DeviceOrder, DeviceStatus, Estimate, Holding, Item, Page
from fedfit_core.messages.protocol import PROTOCOL
from fedfit_core.options import DeviceState
from fedfit_core.support.errors import Refusal, RefusedError

AnyRow = Row[*tuple[Any, ...]]


class DeviceFilter(NamedTuple):
    search: str | None = None
    state: DeviceState | None = None
    sort: DeviceOrder | None = None
    descending: bool = False


def page(
    connection: Connection, federation: Federation, now: float, only: DeviceFilter, window: Window
) -> Page[DeviceStatus]:
    return _page(connection, federation, now, only, window, lambda row: _status(federation, row))


def one(connection: Connection, federation: Federation, now: float, device_id: int) -> DeviceStatus:
    row = connection.execute(_query(federation, now).where(devices.c.id == device_id)).first()
    if row is None:
        raise RefusedError(Refusal.NOT_FOUND, f"{federation.name!r} has no device {device_id}")
    return _status(federation, row)


def holdings(
    connection: Connection, federation: Federation, now: float, only: DeviceFilter, window: Window
) -> Page[Holding]:
    def holding(row: AnyRow) -> Holding:
        selection = updates.last_selection(connection, row.id)
        return Holding.model_validate(
            {"device_id": row.id, "device": row.name, "selection": selection}
        )

    return _page(connection, federation, now, only, window, holding)


def _page(
    connection: Connection,
    federation: Federation,
    now: float,
    only: DeviceFilter,
    window: Window,
    build: Callable[[AnyRow], Item],
) -> Page[Item]:
    query = _filtered(federation, now, only)
    if only.sort is None:
        return read_page(connection, query, devices.c.id, window, build)
    keys: dict[str, ColumnElement[Any]] = {
        "name": func.lower(devices.c.name),
        "round_seconds": query.selected_columns.round_seconds,
        "trains": -devices.c.rung,
        "predicts": devices.c.report[("used", "macs_fraction")].as_float(),
        "version": devices.c.report["version_in_use"].as_integer(),
        "last_seen": devices.c.last_seen_at,
    }
    key = keys[only.sort].desc() if only.descending else keys[only.sort].asc()
    return read_sorted_page(
        connection, query.order_by(key.nulls_last(), devices.c.id), window, build
    )


def _filtered(federation: Federation, now: float, only: DeviceFilter) -> Select[*tuple[Any, ...]]:
    query = _query(federation, now)
    if only.search:
        query = query.where(devices.c.name.icontains(only.search, autoescape=True))
    if only.state == "training":
        # Says no more than the next line, but lets an index skip the rest of a large fleet.
        query = query.where(devices.c.id.in_(select(leases.c.device_id).where(at_work(now))))
    return query.where(query.selected_columns.state == only.state) if only.state else query


def _query(federation: Federation, now: float) -> Select[*tuple[Any, ...]]:
    last = leases.alias("last")
    last_id = select(func.max(leases.c.id)).where(leases.c.device_id == devices.c.id)
    in_queue = devices.c.waiting_since.is_not(None) & (
        devices.c.last_seen_at > now - LONGEST_HINT_SECONDS
    )
    state = case(
        (devices.c.revoked_at.is_not(None), "revoked"),
        (at_work(now, last), "training"),
        ((devices.c.expected_until > now) | in_queue, "waiting"),
        else_="idle",
    )
    lease = (last.c.granted_at, last.c.refusal, last.c.state.label("lease_state"))
    seconds = (
        select(update_rows.c.seconds)
        .join_from(leases, update_rows)
        .where(leases.c.device_id == devices.c.id, update_rows.c.seconds > 0)
        .order_by(leases.c.id.desc())
        .limit(1)
        .correlate(devices)
    )
    return (
        select(
            devices, *lease, state.label("state"), seconds.scalar_subquery().label("round_seconds")
        )
        .outerjoin_from(devices, last, last.c.id == last_id.correlate(devices).scalar_subquery())
        .where(devices.c.federation_id == federation.id)
    )


def _status(federation: Federation, row: AnyRow) -> DeviceStatus:
    report = row.report or {}
    derived = {
        "reason": _reason(federation, row),
        "training_since": row.granted_at if row.state == "training" else None,
        "budget": row.budget or {},
        "used": report.get("used", {}),
        "version": report.get("version_in_use"),
        "hold_out_before": report.get("accuracy_before"),
        "hold_out_in_use": report.get("accuracy_in_use"),
        "hold_out": Estimate.of(report.get("accuracy_in_use"), report.get("hold_out_images", 0)),
    }
    return DeviceStatus.model_validate(row._asdict() | derived)


def _reason(federation: Federation, row: AnyRow) -> str | None:
    if row.state == "training":
        return None
    causes = (
        (row.state == "revoked", "an admin revoked it"),
        (row.protocol < PROTOCOL, "its SDK needs an upgrade"),
        (federation.finished, "the federation has finished"),
        (row.reason, row.reason),
        (federation.paused, "the federation is paused"),
        (row.lease_state == LeaseState.REFUSED, f"its last update was refused: {row.refusal}"),
        (row.state == "idle" and row.lease_state == LeaseState.WORKING, "it left a task undone"),
        (row.state == "idle" and row.rung is None, "it has never asked for work"),
        (row.state == "idle", "it has stopped calling"),
        (row.waiting_since, "it waits for a place in a round"),
        (row.lease_state == LeaseState.DONE, "it waits for the next round"),
    )
    return next((str(text) for applies, text in causes if applies), "it is getting ready")
