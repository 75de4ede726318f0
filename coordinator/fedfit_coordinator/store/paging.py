"""Lists in pages, by key: a page costs the same wherever it lies, and new rows shift nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, Row, Select, literal

from fedfit_core.messages.admin import Item, Page


class Window(NamedTuple):
    cursor: int | None = None
    limit: int = 100


def read_page(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    key: ColumnElement[Any],
    window: Window,
    build: Callable[[Row[*tuple[Any, ...]]], Item],
    *,
    newest_first: bool = False,
) -> Page[Item]:
    if window.cursor is not None:
        cursor = literal(window.cursor, BigInteger)
        query = query.where(key < cursor if newest_first else key > cursor)
    query = query.order_by(key.desc() if newest_first else key).limit(window.limit + 1)
    rows = connection.execute(query).all()
    shown = rows[: window.limit]
    following = shown[-1]._mapping[key] if len(rows) > len(shown) else None
    return Page(items=[build(row) for row in shown], next=following)


def read_sorted_page(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    window: Window,
    build: Callable[[Row[*tuple[Any, ...]]], Item],
) -> Page[Item]:
    """For an order that changes all the time. The cursor is then a position."""
    start = window.cursor or 0
    rows = connection.execute(
        query.offset(literal(start, BigInteger)).limit(window.limit + 1)
    ).all()
    following = start + window.limit if len(rows) > window.limit else None
    return Page(items=[build(row) for row in rows[: window.limit]], next=following)
