"""Admin, read-only and join tokens, by their hashes. A device's token is in its own row."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, insert, select, update

from fedfit_coordinator.store.paging import Window, read_page
from fedfit_coordinator.store.tables import federations, tokens
from fedfit_core.messages.admin import Page, TokenStatus
from fedfit_core.options import NewToken
from fedfit_core.support.errors import Refusal, RefusedError

_COLUMNS = select(tokens, federations.c.name.label("federation")).outerjoin(federations)


def add(
    connection: Connection,
    request: NewToken,
    token_hash: str,
    federation_id: int | None,
    now: float,
) -> int:
    statement = insert(tokens).values(
        **request.model_dump(include={"role", "label", "max_uses"}),
        token_hash=token_hash,
        federation_id=federation_id,
        uses=0,
        created_at=now,
        expires_at=now + 86_400 * request.lifetime_days if request.lifetime_days else None,
    )
    return int(connection.execute(statement.returning(tokens.c.id)).scalar_one())


def find(connection: Connection, token_id: int) -> TokenStatus | None:
    return _one_where(connection, tokens.c.id == token_id)


def get(connection: Connection, token_id: int) -> TokenStatus:
    if (token := find(connection, token_id)) is None:
        raise RefusedError(Refusal.NOT_FOUND, f"there is no token {token_id}")
    return token


def find_by_hash(connection: Connection, token_hash: str) -> TokenStatus | None:
    return _one_where(connection, tokens.c.token_hash == token_hash)


def page(connection: Connection, window: Window, federation: str | None) -> Page[TokenStatus]:
    query = _COLUMNS.where(federations.c.name == federation) if federation else _COLUMNS
    return read_page(connection, query, tokens.c.id, window, _status)


def count_use(connection: Connection, token_id: int) -> None:
    connection.execute(update(tokens).where(tokens.c.id == token_id).values(uses=tokens.c.uses + 1))


def revoke(connection: Connection, token_id: int, now: float) -> bool:
    """False if it changed nothing."""
    valid = (tokens.c.id == token_id) & tokens.c.revoked_at.is_(None)
    return connection.execute(update(tokens).where(valid).values(revoked_at=now)).rowcount == 1


def _one_where(connection: Connection, condition: ColumnElement[bool]) -> TokenStatus | None:
    row = connection.execute(_COLUMNS.where(condition)).first()
    return _status(row) if row else None


def _status(row: Row[*tuple[Any, ...]]) -> TokenStatus:
    return TokenStatus.model_validate(row._asdict())
