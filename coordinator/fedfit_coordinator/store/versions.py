"""Published versions of a federation's shared model."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, insert, select, update

from fedfit_coordinator.methods import SharedState
from fedfit_coordinator.store.tables import versions
from fedfit_core import wire
from fedfit_core.layout import Layout


@dataclass(frozen=True)
class EncodedState:
    weights: bytes
    method_state: bytes

    @classmethod
    def of(cls, layout: Layout, state: SharedState) -> "EncodedState":
        weights = wire.Payload.of(layout, layout.widths, state.weights)
        extras = wire.Payload().with_extras(state.extras, "state")
        return cls(wire.encode(weights), wire.encode(extras))


def add(
    connection: Connection,
    federation_id: int,
    number: int,
    state: EncodedState,
    rounds_trained: list[int],
    now: float,
) -> None:
    connection.execute(
        insert(versions).values(
            federation_id=federation_id,
            number=number,
            rounds_trained=rounds_trained,
            weights=state.weights,
            method_state=state.method_state,
            created_at=now,
        )
    )


def load(connection: Connection, federation_id: int, number: int) -> SharedState:
    query = select(versions.c.weights, versions.c.method_state).where(_is(federation_id, number))
    weights, extras = (wire.decode(data)[0].arrays for data in connection.execute(query).one())
    return SharedState(weights, extras)


def rounds_trained(connection: Connection, federation_id: int, number: int) -> list[int]:
    query = select(versions.c.rounds_trained).where(_is(federation_id, number))
    return list(connection.execute(query).scalar_one())


def stamp(connection: Connection, federation_id: int, number: int) -> float | None:
    """When it was published. None once its weights have been dropped."""
    query = select(versions.c.created_at).where(_is(federation_id, number))
    created_at: float | None = connection.scalar(query.where(versions.c.weights.is_not(None)))
    return created_at


def drop_weights(connection: Connection, federation_id: int, number: int) -> None:
    statement = update(versions).where(_is(federation_id, number))
    connection.execute(statement.values(weights=None, method_state=None))


def _is(federation_id: int, number: int) -> ColumnElement[bool]:
    return (versions.c.federation_id == federation_id) & (versions.c.number == number)
