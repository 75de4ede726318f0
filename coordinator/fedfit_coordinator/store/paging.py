"""Lists in pages, by key: a page costs the same wherever it lies, and new rows shift nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, Row, Select, literal

AnyRow = Row[*tuple[Any, ...]]
AnySelect = Select[*tuple[Any, ...]]
Rows = tuple[Sequence[AnyRow], int | None]
"""Of one page, with the cursor of the next if there is one."""


class Window(NamedTuple):
    cursor: int | None = None
    limit: int = 100


def read_page(
    connection: Connection,
    query: AnySelect,
    key: ColumnElement[Any],
    window: Window,
    *,
    newest_first: bool = False,
) -> Rows:
    if window.cursor is not None:
        cursor = literal(window.cursor, BigInteger)
        query = query.where(key < cursor if newest_first else key > cursor)
    query = query.order_by(key.desc() if newest_first else key).limit(window.limit + 1)
    rows = connection.execute(query).all()
    shown = rows[: window.limit]
    return shown, shown[-1]._mapping[key] if len(rows) > len(shown) else None


def read_sorted_page(connection: Connection, query: AnySelect, window: Window) -> Rows:
    """For an order that changes all the time. The cursor is then a position."""
    start = window.cursor or 0
    query = query.offset(literal(start, BigInteger)).limit(window.limit + 1)
    rows = connection.execute(query).all()
    return rows[: window.limit], start + window.limit if len(rows) > window.limit else None
