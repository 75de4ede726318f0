"""The devices' sparse updates."""

from collections.abc import Iterator

import numpy as np
from sqlalchemy import Connection, delete, func, insert, select

from fedfit_coordinator.methods import Update
from fedfit_coordinator.store.rounds import Lease
from fedfit_coordinator.store.tables import rounds, update_tensors, updates
from fedfit_core.protocol import UpdateReport
from fedfit_core.slicing import Selection
from fedfit_core.wire import FLOAT32, Payload


def add(
    connection: Connection, lease: Lease, update: Update, digest: str, size_bytes: int, now: float
) -> None:
    payload = update.payload
    statement = insert(updates).values(
        lease_id=lease.id,
        round_id=lease.round_id,
        digest=digest,
        selection=payload.selection,
        size_bytes=size_bytes,
        received_at=now,
        **update.report.model_dump(),
    )
    update_id = connection.execute(statement.returning(updates.c.id)).scalar_one()
    tensors = [
        {
            "update_id": update_id,
            "name": name,
            "kind": payload.kinds[name],
            "encoding": FLOAT32,
            "shape": array.shape,
            "data": array.tobytes(),
        }
        for name, array in payload.arrays.items()
    ]
    if tensors:
        connection.execute(insert(update_tensors), tensors)


def digest_for_lease(connection: Connection, lease_id: int) -> str | None:
    query = select(updates.c.digest).where(updates.c.lease_id == lease_id)
    digest: str | None = connection.scalar(query)
    return digest


def selections(connection: Connection, round_id: int) -> list[Selection]:
    return list(
        connection.scalars(select(updates.c.selection).where(updates.c.round_id == round_id))
    )


def stream(connection: Connection, round_id: int) -> Iterator[Update]:
    """One update in memory at a time, in id order so that a round's result repeats."""
    query = select(updates).where(updates.c.round_id == round_id).order_by(updates.c.id)
    for row in connection.execute(query).all():
        tensors = connection.execute(
            select(update_tensors).where(update_tensors.c.update_id == row.id)
        ).all()
        arrays = {t.name: np.frombuffer(t.data, "<f4").reshape(t.shape) for t in tensors}
        payload = Payload(row.selection, arrays, {tensor.name: tensor.kind for tensor in tensors})
        yield Update(payload, UpdateReport.model_validate(row._asdict()))


def count(connection: Connection, federation_id: int) -> int:
    query = select(func.count()).select_from(updates.join(rounds))
    return connection.execute(query.where(rounds.c.federation_id == federation_id)).scalar_one()


def mean_loss(connection: Connection, round_id: int) -> float | None:
    query = select(func.avg(updates.c.loss)).where(updates.c.round_id == round_id)
    loss: float | None = connection.scalar(query)
    return loss


def drop_tensors(connection: Connection, round_id: int) -> None:
    """Free a round's payloads. Their reports and selections stay."""
    in_round = select(updates.c.id).where(updates.c.round_id == round_id)
    connection.execute(delete(update_tensors).where(update_tensors.c.update_id.in_(in_round)))
