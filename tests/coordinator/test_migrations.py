"""A database of the second schema keeps its rows, and its leases learn their learner."""

import json
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command

from fedfit_coordinator.store import database as databases
from fedfit_coordinator.store.database import Database

SOLVED = {"method": "fedfit", "settings": {"solved_head": True}}
MASKED = SOLVED | {"privacy": {"secure_aggregation": True}}
# A federation of five rounds, a lease's round, the steps of its update if any came, its learner.
LEASES = [
    ({"method": "head", "settings": {}}, 3, None, "statistics"),
    ({"method": "spafl", "settings": {}}, 1, 0, "gradients"),
    (SOLVED, 1, None, "statistics"),
    (SOLVED, 5, None, "statistics"),
    (SOLVED, 3, None, "gradients"),
    (SOLVED, 1, 8, "gradients"),
    (SOLVED, 3, 0, "statistics"),  # It was the last round, until an admin added more.
    (MASKED, 1, 0, "statistics"),
    (MASKED, 3, 0, "gradients"),
]


def insert(connection, table, **given):
    """With a stand-in for each other column that must have a value."""
    stand_ins = {str: f"row {given['id']}", bool: False, int: given["id"], float: 7.0}
    required = (one for one in table.c if not one.nullable and one.server_default is None)
    row = {
        one.name: {} if isinstance(one.type, sa.JSON) else stand_ins[one.type.python_type]
        for one in required
    }
    connection.execute(table.insert(), row | given)


def rows_of(connection):
    (schema := sa.MetaData()).reflect(connection)
    return {
        name: [row._asdict() for row in connection.execute(table.select().order_by(table.c.id))]
        for name, table in schema.tables.items()
        if name != "alembic_version"
    }


def test_the_third_schema_keeps_every_row_and_names_each_leases_learner(location):
    with pytest.MonkeyPatch.context() as patch:
        upgrade = command.upgrade
        patch.setattr(databases.command, "upgrade", lambda config, _: upgrade(config, "2"))
        with closing(Database(location)) as old, old.write() as connection:
            (schema := sa.MetaData()).reflect(connection)
            for id_, (spec, number, steps, _) in enumerate(LEASES, 1):
                rows = {
                    "federations": {"spec": json.dumps(spec), "policy": '{"rounds": 5}'},
                    "tokens": {},
                    "devices": {},
                    "rounds": {"number": number},
                    "leases": {"due_at": 9.0 if id_ == 1 else None},
                }
                for name, values in (
                    rows | ({} if steps is None else {"updates": {"steps": steps}})
                ).items():
                    insert(connection, schema.tables[name], id=id_, **values)
            expected = rows_of(connection)
    for table, dropped in (
        ("federations", "required_features"),
        ("devices", "features"),
        ("updates", "received_at"),
    ):
        for row in expected[table]:
            del row[dropped]
    for row, (*_, learner) in zip(expected["leases"], LEASES, strict=True):
        row.update(learner=learner, due_at=row["due_at"] or row["expires_at"])
    with closing(Database(location)) as new, new.read() as connection:
        assert rows_of(connection) == expected
