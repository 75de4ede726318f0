"""The devices' sparse updates."""

from collections.abc import Iterator

from sqlalchemy import Connection, delete, func, insert, select, true

from fedfit_coordinator.methods import Update
from fedfit_coordinator.protection import Effort
from fedfit_coordinator.store.rounds import Lease, Round
from fedfit_coordinator.store.tables import leases, rounds, update_tensors, updates
from fedfit_core.protocol import UpdateReport
from fedfit_core.slicing import Selection
from fedfit_core.wire import Payload, pack, unpack


def add(
    connection: Connection,
    lease: Lease,
    round_id: int,
    update: Update,
    digest: str,
    size_bytes: int,
    now: float,
) -> None:
    payload = update.payload
    statement = insert(updates).values(
        lease_id=lease.id,
        round_id=round_id,
        staleness=update.staleness,
        change_size=update.size,
        digest=digest,
        selection=payload.selection,
        size_bytes=size_bytes,
        received_at=now,
        **update.report.model_dump(exclude={"base_version"}),
    )
    update_id = connection.execute(statement.returning(updates.c.id)).scalar_one()
    tensors = []
    for name, array in payload.arrays.items():
        encoding, data = pack(payload, name)
        form = {"kind": payload.kinds[name], "encoding": encoding, "shape": array.shape}
        tensors.append({"update_id": update_id, "name": name, "data": data, **form})
    if tensors:
        connection.execute(insert(update_tensors), tensors)


def digest_for_lease(connection: Connection, lease_id: int) -> str | None:
    query = select(updates.c.digest).where(updates.c.lease_id == lease_id)
    digest: str | None = connection.scalar(query)
    return digest


def rungs(connection: Connection, round_id: int) -> list[int]:
    query = select(leases.c.rung).join(updates).where(updates.c.round_id == round_id)
    return list(connection.scalars(query))


def last_selection(connection: Connection, device_id: int) -> Selection | None:
    query = select(updates.c.selection).join(leases).where(leases.c.device_id == device_id)
    selection: Selection | None = connection.scalar(query.order_by(updates.c.id.desc()).limit(1))
    return selection


def stream(connection: Connection, round_id: int, only: str | None = None) -> Iterator[Update]:
    """One update in memory at a time, in id order so that a round's result repeats.

    With `only`, each has just that tensor, and those without it are left out.
    """
    query = select(updates).where(updates.c.round_id == round_id).order_by(updates.c.id)
    wanted = select(update_tensors).where(update_tensors.c.name == only if only else true())
    for row in connection.execute(query).all():
        tensors = connection.execute(wanted.where(update_tensors.c.update_id == row.id)).all()
        if only and not tensors:
            continue
        payload = Payload(row.selection, {}, {tensor.name: tensor.kind for tensor in tensors})
        for tensor in tensors:
            payload.arrays[tensor.name], mask = unpack(tensor.encoding, tensor.shape, tensor.data)
            if mask is not None:
                payload.masks[tensor.name] = mask
        yield Update(
            payload, UpdateReport.model_validate(row._asdict()), row.change_size, row.staleness
        )


def count_in(connection: Connection, round_id: int) -> int:
    query = select(func.count()).where(updates.c.round_id == round_id)
    return connection.execute(query).scalar_one()


def has_one_from(connection: Connection, round_id: int, device_id: int) -> bool:
    own = select(updates.c.id).join(leases).where(leases.c.device_id == device_id)
    return connection.scalar(own.where(updates.c.round_id == round_id).limit(1)) is not None


def recent(connection: Connection, round_: Round, most: int) -> list[Effort]:
    """The updates up to this round, the latest first."""
    query = (
        select(updates.c.change_size, updates.c.samples, updates.c.steps)
        .join(rounds)
        .where(rounds.c.federation_id == round_.federation_id)
        .where(rounds.c.number.between(round_.number - most, round_.number))
    )
    rows = connection.execute(query.order_by(updates.c.id.desc()).limit(most))
    return [Effort(*row) for row in rows]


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
