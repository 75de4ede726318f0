"""Federations."""

import secrets
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from fedfit_coordinator.store.paging import Window, read_page
from fedfit_coordinator.store.records import Federation
from fedfit_coordinator.store.tables import federations, tokens
from fedfit_core.creation import NewFederation
from fedfit_core.messages.admin import Page
from fedfit_core.messages.federation import FederationSpec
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


def get(connection: Connection, federation_id: int, *, lock: bool = False) -> Federation:
    """`lock` makes writers to one federation take turns, where the database has row locks."""
    row = connection.execute(_LOCKED if lock else _BY_ID, {"federation": federation_id}).first()
    if row is None:
        raise FederationGoneError(Refusal.UNAUTHORISED, DELETED, Cause.SHUT_OUT)
    return _from_row(row)


def named(connection: Connection, name: str, *, lock: bool = False) -> Federation:
    query = select(federations).where(federations.c.name == name)
    row = connection.execute(query.with_for_update() if lock else query).first()
    if row is None:
        raise RefusedError(Refusal.NOT_FOUND, f"there is no federation named {name!r}")
    return _from_row(row)


def page(connection: Connection, window: Window) -> Page[Federation]:
    return read_page(connection, select(federations), federations.c.id, window, _from_row)


def change(connection: Connection, federation_id: int, **values: Any) -> Federation:
    return _from_row(connection.execute(_CHANGE, {"federation": federation_id, **values}).one())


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
