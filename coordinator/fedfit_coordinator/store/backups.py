"""Copy everything from one database to another. A backup is itself a SQLite database."""

from sqlalchemy import Connection, LargeBinary, Table, delete, exists, insert, select

from fedfit_coordinator.store.database import Database, catch_up_ids
from fedfit_coordinator.store.tables import metadata
from fedfit_core.support.errors import InputError

_ROWS_AT_ONCE = 1000


def copy_database(source: Database, target: Database, *, replace: bool) -> dict[str, int]:
    """As the source was at one moment, and in one transaction. Returns the rows of each table."""
    tables = metadata.sorted_tables
    with source.read() as reading, target.write(exclusive=True) as writing:
        if not replace and any(writing.scalar(select(exists(table.select()))) for table in tables):
            raise InputError(f"{target.label} is not empty; --replace overwrites all that it holds")
        for table in reversed(tables):
            writing.execute(delete(table))
        counts = {table.name: _copy_table(table, reading, writing) for table in tables}
        catch_up_ids(writing)
    return counts


def _copy_table(table: Table, reading: Connection, writing: Connection) -> int:
    # A row with bytes in it can be as large as a model.
    is_large = any(isinstance(column.type, LargeBinary) for column in table.c)
    page = select(table).order_by(table.c.id).limit(1 if is_large else _ROWS_AT_ONCE)
    count, last = 0, 0
    while rows := reading.execute(page.where(table.c.id > last)).all():
        writing.execute(insert(table), [row._asdict() for row in rows])
        count, last = count + len(rows), rows[-1].id
    return count
