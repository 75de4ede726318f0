"""Federations and their join tokens."""

import secrets
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Row, insert, select, update

from fedfit_coordinator.store.tables import federations, join_tokens
from fedfit_core.errors import Refusal, RefusedError
from fedfit_core.federation import FederationSpec, NewFederation


@dataclass(frozen=True)
class Federation:
    id: int
    public_id: str
    name: str
    spec: FederationSpec
    rounds: int | None
    updates_per_round: int | None
    quorum: int
    deadline_seconds: float
    rounds_completed: int
    version: int
    created_at: float

    @property
    def finished(self) -> bool:
        return self.rounds is not None and self.rounds_completed >= self.rounds


@lru_cache(maxsize=64)
def _parse_spec(text: str) -> FederationSpec:
    return FederationSpec.model_validate_json(text)


def _from_row(row: Row[Any]) -> Federation:
    fields = row._asdict()
    return Federation(spec=_parse_spec(fields.pop("spec")), **fields)


def add(
    connection: Connection, request: NewFederation, spec: FederationSpec, now: float
) -> Federation:
    statement = insert(federations).values(
        public_id=secrets.token_hex(16),
        spec=spec.model_dump_json(),
        rounds_completed=0,
        version=0,
        created_at=now,
        **request.model_dump(
            include={"name", "rounds", "updates_per_round", "quorum", "deadline_seconds"}
        ),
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


def add_join_token(connection: Connection, federation_id: int, token_hash: str, now: float) -> None:
    connection.execute(
        insert(join_tokens).values(
            federation_id=federation_id, token_hash=token_hash, created_at=now
        )
    )


def id_for_join_token(connection: Connection, token_hash: str) -> int | None:
    query = select(join_tokens.c.federation_id).where(join_tokens.c.token_hash == token_hash)
    federation_id: int | None = connection.scalar(query)
    return federation_id
