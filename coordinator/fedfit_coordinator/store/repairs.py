"""The repairs of a pre-trained federation's smaller sizes."""

from sqlalchemy import Connection, insert, select

from fedfit_coordinator.store.tables import repairs
from fedfit_core.formats import wire
from fedfit_core.model.repairs import REPAIR
from fedfit_core.model.tensors import Arrays


def add(connection: Connection, federation_id: int, arrays: Arrays) -> None:
    payload = wire.encode(wire.Payload().with_extras(arrays, REPAIR))
    connection.execute(insert(repairs).values(federation_id=federation_id, payload=payload))


def load(connection: Connection, federation_id: int) -> Arrays:
    """Empty for a federation that has none."""
    query = select(repairs.c.payload).where(repairs.c.federation_id == federation_id)
    payload = connection.scalar(query)
    return wire.decode(payload)[0].arrays if payload else {}
