"""Federations, and their running totals."""

import secrets
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from fedfit_coordinator.store.paging import Window, read_page
from fedfit_coordinator.store.records import Federation
from fedfit_coordinator.store.tables import channel_use, federations, tokens
from fedfit_core.creation import NewFederation
from fedfit_core.messages.admin import Page
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.slicing import Selection
from fedfit_core.model.tensors import Widths
from fedfit_core.options import Policy
from fedfit_core.support.errors import Cause, Refusal, RefusedError

DELETED = "an admin has deleted the federation"

_COLUMNS = [str(column.name) for column in federations.columns]
_BY_ID = select(federations).where(federations.c.id == bindparam("federation"))
_LOCKED = _BY_ID.with_for_update()
_UPDATE = update(federations).where(federations.c.id == bindparam("federation"))
_CHANGE = _UPDATE.returning(federations)
_TOTALS = ("updates", "uploaded_bytes", "downloaded_bytes", "served_bytes")
_COUNT_ON = _UPDATE.values({name: federations.c[name] + bindparam(f"_{name}") for name in _TOTALS})

Counts = dict[str, NDArray[np.int64]]
"""How often each channel has been trained."""

_OWN_USE = channel_use.c.federation_id == bindparam("federation")
_LOAD_USE = select(channel_use.c.counts).where(_OWN_USE)
_SAVE_USE = update(channel_use).where(_OWN_USE)


class FederationGoneError(RefusedError):
    """It was deleted while this was under way."""


@lru_cache(maxsize=64)
def parse_spec(text: str) -> FederationSpec:
    return FederationSpec.model_validate_json(text)


@lru_cache(maxsize=64)
def _parse_policy(text: str) -> Policy:
    return Policy.model_validate_json(text)


def _from_row(row: Row[*tuple[Any, ...]]) -> Federation:
    fields = dict(zip(_COLUMNS, row, strict=True))
    policy = _parse_policy(fields.pop("policy"))
    return Federation(spec=parse_spec(fields.pop("spec")), policy=policy, **fields)


def add(
    connection: Connection, request: NewFederation, spec: FederationSpec, now: float
) -> Federation:
    statement = insert(federations).values(
        public_id=secrets.token_hex(16),
        spec=spec.model_dump_json(),
        rounds_completed=0,
        version=0,
        created_at=now,
        name=request.name,
        policy=request.policy.model_dump_json(),
    )
    return _from_row(connection.execute(statement.returning(federations)).one())


def get(connection: Connection, which: int | str, *, lock: bool = False) -> Federation:
    """By id or by name. `lock` makes its writers take turns, where the database has row locks."""
    if isinstance(which, str):
        return named(connection, which, lock=lock)
    row = connection.execute(_LOCKED if lock else _BY_ID, {"federation": which}).first()
    if row is None:
        raise FederationGoneError(Refusal.UNAUTHORISED, DELETED, Cause.SHUT_OUT)
    return _from_row(row)


def named(connection: Connection, name: str, *, lock: bool = False) -> Federation:
    query = select(federations).where(federations.c.name == name)
    row = connection.execute(query.with_for_update() if lock else query).first()
    if row is None:
        raise RefusedError(Refusal.NOT_FOUND, f"there is no federation named {name!r}")
    return _from_row(row)


def exists(connection: Connection, name: str) -> bool:
    return connection.scalar(select(federations.c.id).where(federations.c.name == name)) is not None


def page(connection: Connection, window: Window) -> Page[Federation]:
    rows, following = read_page(connection, select(federations), federations.c.id, window)
    return Page(items=list(map(_from_row, rows)), next=following)


def change(connection: Connection, federation_id: int, **values: Any) -> Federation:
    return _from_row(connection.execute(_CHANGE, {"federation": federation_id, **values}).one())


def revise(connection: Connection, federation: Federation, **values: Any) -> Federation:
    """Something that was kept has been taken out or put back, and a version has to follow."""
    return change(connection, federation.id, revision=federation.revision + 1, **values)


def unsettled(connection: Connection) -> list[int]:
    is_behind = federations.c.revision != federations.c.settled_revision
    return list(connection.scalars(select(federations.c.id).where(is_behind)))


def all_ids(connection: Connection) -> list[int]:
    return list(connection.scalars(select(federations.c.id)))


def count_on(connection: Connection, federation_id: int, **amounts: int) -> None:
    sums = {f"_{name}": amounts.get(name, 0) for name in _TOTALS}
    connection.execute(_COUNT_ON, {"federation": federation_id, **sums})


def remove(connection: Connection, federation_id: int) -> None:
    connection.execute(delete(federations).where(federations.c.id == federation_id))


def of_token(connection: Connection, token_id: int) -> Federation:
    """Locked."""
    query = select(tokens.c.federation_id).where(tokens.c.id == token_id)
    return get(connection, connection.scalar(query) or 0, lock=True)


def check_rung(federation: Federation, rung: int) -> None:
    if rung >= (rungs := len(federation.spec.ladder)):
        raise RefusedError(Refusal.INVALID, f"the ladder has rungs 0 to {rungs - 1}")


def load_channel_use(connection: Connection, federation_id: int, full: Widths) -> Counts:
    unused = bytes(8 * sum(full.values()))
    stored = connection.scalar(_LOAD_USE, {"federation": federation_id}) or unused
    parts = np.split(np.frombuffer(stored, "<i8").copy(), np.cumsum(list(full.values()), dtype=int))
    return dict(zip(full, parts[:-1], strict=True))


def with_channels_counted(counts: Counts, selections: Iterable[Selection]) -> Counts:
    for selection in selections:
        for group in selection.keys() & counts.keys():
            kept = selection[group]
            counts[group][slice(kept) if isinstance(kept, int) else list(kept)] += 1
    return counts


def save_channel_use(connection: Connection, federation_id: int, counts: Counts) -> None:
    stored = b"".join(part.tobytes() for part in counts.values())
    if not connection.execute(_SAVE_USE, {"federation": federation_id, "counts": stored}).rowcount:
        connection.execute(insert(channel_use).values(federation_id=federation_id, counts=stored))


def forget_channel_use(connection: Connection, federation_id: int) -> None:
    connection.execute(delete(channel_use).where(_OWN_USE), {"federation": federation_id})
