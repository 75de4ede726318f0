"""Enrolled devices."""

from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import Connection, func, insert, select, update

from fedfit_coordinator.store.tables import devices, leases
from fedfit_core.admin import DeviceStatus


@dataclass(frozen=True)
class Device:
    id: int
    federation_id: int
    name: str
    protocol: int
    join_token_id: int
    revoked_at: float | None
    run_number: int
    run_hash: str | None


_DEVICE = select(*(devices.c[field.name] for field in fields(Device)))


def add(
    connection: Connection, federation_id: int, key_hash: str, now: float, **values: Any
) -> None:
    times = {"enrolled_at": now, "last_seen_at": now}
    identity = {"federation_id": federation_id, "key_hash": key_hash, "run_number": 0}
    connection.execute(insert(devices).values(identity | times | values))


def get(connection: Connection, device_id: int) -> Device:
    return Device(*connection.execute(_DEVICE.where(devices.c.id == device_id)).one())


def find_by_token(connection: Connection, token_hash: str) -> Device | None:
    row = connection.execute(_DEVICE.where(devices.c.token_hash == token_hash)).first()
    return Device(*row) if row else None


def find_by_key(connection: Connection, federation_id: int, key_hash: str) -> Device | None:
    known = (devices.c.federation_id == federation_id) & (devices.c.key_hash == key_hash)
    row = connection.execute(_DEVICE.where(known)).first()
    return Device(*row) if row else None


def list_after(
    connection: Connection, federation_id: int, after: int, limit: int
) -> list[DeviceStatus]:
    query = select(devices).where(devices.c.federation_id == federation_id, devices.c.id > after)
    rows = connection.execute(query.order_by(devices.c.id).limit(limit))
    return [DeviceStatus.model_validate(row._asdict()) for row in rows]


def revoke(connection: Connection, federation_id: int, device_id: int, now: float) -> bool:
    """False if the federation has no such device."""
    own = (devices.c.id == device_id) & (devices.c.federation_id == federation_id)
    absent = {"expected_until": None, "waiting_since": None}
    since = func.coalesce(devices.c.revoked_at, now)
    return (
        connection.execute(update(devices).where(own).values(revoked_at=since, **absent)).rowcount
        == 1
    )


def record_contact(connection: Connection, device: Device, now: float, **values: Any) -> None:
    connection.execute(
        update(devices).where(devices.c.id == device.id).values(last_seen_at=now, **values)
    )


def waiting_since(connection: Connection, device: Device) -> float | None:
    query = select(devices.c.waiting_since).where(devices.c.id == device.id)
    since: float | None = connection.scalar(query)
    return since


def count_expected(
    connection: Connection,
    federation_id: int,
    round_id: int,
    now: float,
    *,
    waiting_before: float | None = None,
) -> int:
    """Devices that are about to ask for work and have no lease in this round."""
    leased = select(leases.c.device_id).where(leases.c.round_id == round_id)
    query = select(func.count()).where(
        devices.c.federation_id == federation_id,
        devices.c.expected_until > now,
        devices.c.id.not_in(leased),
    )
    if waiting_before is not None:
        query = query.where(devices.c.waiting_since < waiting_before)
    return connection.execute(query).scalar_one()


def place_in_queue(
    connection: Connection, federation_id: int, since: float, seen_after: float, most: int
) -> int:
    """Those that were told to come back later count too."""
    ahead = select(devices.c.id).where(
        devices.c.federation_id == federation_id,
        devices.c.waiting_since < since,
        devices.c.last_seen_at > seen_after,
    )
    return connection.execute(
        select(func.count()).select_from(ahead.limit(most).subquery())
    ).scalar_one()


def count_by_rung(connection: Connection, federation_id: int) -> dict[int | None, int]:
    """Under None, the devices that have never asked for work."""
    query = select(devices.c.rung, func.count()).where(devices.c.federation_id == federation_id)
    return dict(connection.execute(query.group_by(devices.c.rung)).all())
