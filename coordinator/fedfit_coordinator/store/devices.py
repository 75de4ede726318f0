"""Enrolled devices."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, func, insert, select, update

from fedfit_coordinator.store.tables import devices, leases


@dataclass(frozen=True)
class Device:
    id: int
    federation_id: int
    name: str


def enrol(
    connection: Connection, federation_id: int, key_hash: str, now: float, **fields: str | int
) -> None:
    """Add the device, or give one that has enrolled with this key before its new token."""
    known = (devices.c.federation_id == federation_id) & (devices.c.key_hash == key_hash)
    values = {"last_seen_at": now, **fields}
    if not connection.execute(update(devices).where(known).values(values)).rowcount:
        connection.execute(
            insert(devices).values(
                federation_id=federation_id, key_hash=key_hash, enrolled_at=now, **values
            )
        )


def find_by_token(connection: Connection, token_hash: str) -> Device | None:
    query = select(devices.c.id, devices.c.federation_id, devices.c.name)
    row = connection.execute(query.where(devices.c.token_hash == token_hash)).first()
    return Device(*row) if row else None


def record_contact(connection: Connection, device: Device, now: float, **fields: Any) -> None:
    connection.execute(
        update(devices).where(devices.c.id == device.id).values(last_seen_at=now, **fields)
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


def count_by_rung(connection: Connection, federation_id: int) -> dict[int | None, int]:
    """Under None, the devices that have never asked for work."""
    query = select(devices.c.rung, func.count()).where(devices.c.federation_id == federation_id)
    return dict(connection.execute(query.group_by(devices.c.rung)).all())
