"""Federations."""

import secrets
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Row, insert, select, update

from fedfit_coordinator.store.tables import federations, tokens
from fedfit_core.errors import Refusal, RefusedError
from fedfit_core.federation import FederationSpec, NewFederation
from fedfit_core.policy import Policy


@dataclass(frozen=True)
class Federation:
    id: int
    public_id: str
    name: str
    spec: FederationSpec
    policy: Policy
    rounds_completed: int
    version: int
    created_at: float

    @property
    def finished(self) -> bool:
        return self.policy.rounds is not None and self.rounds_completed >= self.policy.rounds


@lru_cache(maxsize=64)
def _parse_spec(text: str) -> FederationSpec:
    return FederationSpec.model_validate_json(text)


def _from_row(row: Row[Any]) -> Federation:
    fields = row._asdict()
    policy = Policy.model_validate_json(fields.pop("policy"))
    return Federation(spec=_parse_spec(fields.pop("spec")), policy=policy, **fields)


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
    query = select(federations).where(federations.c.id == federation_id)
    return _from_row(connection.execute(query.with_for_update() if lock else query).one())


def named(connection: Connection, name: str) -> Federation:
    row = connection.execute(select(federations).where(federations.c.name == name)).first()
    if row is None:
        raise RefusedError(Refusal.NOT_FOUND, f"there is no federation named {name!r}")
    return _from_row(row)


def list_all(connection: Connection) -> list[Federation]:
    rows = connection.execute(select(federations).order_by(federations.c.name))
    return [_from_row(row) for row in rows]


def advance(
    connection: Connection, federation_id: int, rounds_completed: int, version: int
) -> None:
    connection.execute(
        update(federations)
        .where(federations.c.id == federation_id)
        .values(rounds_completed=rounds_completed, version=version)
    )


def of_token(connection: Connection, token_id: int) -> Federation:
    """Locked."""
    query = select(tokens.c.federation_id).where(tokens.c.id == token_id)
    return get(connection, connection.execute(query).scalar_one(), lock=True)
