"""A database of the second schema keeps its rows, but for the second moments."""

import json
import shutil
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa
from alembic import command

from fedfit_coordinator.store import database as databases
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.listings import DeviceFilter
from fedfit_coordinator.store.paging import Window
from fedfit_core.options import ModelRequest
from fedfit_export import Predictor
from tests.support.harness import ADMIN, Harness
from tests.support.images import patterns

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


@contextmanager
def second_schema(location):
    with pytest.MonkeyPatch.context() as patch:
        upgrade = command.upgrade
        patch.setattr(databases.command, "upgrade", lambda config, _: upgrade(config, "2"))
        with closing(Database(location)) as old, old.write() as connection:
            (schema := sa.MetaData()).reflect(connection)
            yield connection, schema


def test_the_third_schema_keeps_every_row_and_names_each_leases_learner(location):
    with second_schema(location) as (connection, schema):
        for id_, (spec, number, steps, _) in enumerate(LEASES, 1):
            rows = {
                "federations": {
                    "spec": json.dumps(spec | {"classes": []}),
                    "policy": '{"rounds": 5}',
                },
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
        for table, rows in rows_of(connection).items():
            for row, then in zip(rows, expected.get(table, []), strict=True):
                assert row.items() >= then.items()


def test_second_moments_go_and_their_classes_stay_though_the_device_never_returns(location):
    shutil.unpack_archive(Path(__file__).parents[1] / "release/format-2.zip")
    with second_schema("coordinator.db") as (connection, _):
        rows = rows_of(connection)
    with second_schema(location) as (connection, schema):
        for table in schema.sorted_tables:
            if rows.get(table.name):
                connection.execute(table.insert(), rows[table.name])
        if connection.dialect.name == "postgresql":
            for name in rows:
                reset = f"SELECT setval(pg_get_serial_sequence('{name}', 'id'), 1000)"
                connection.execute(sa.text(reset))
    moments = [row["data"] for row in rows["update_tensors"] if row["name"].endswith("/moments")]
    run, photos = Harness(location), patterns(900, seed=9)

    def answers():
        file = run.coordinator.downloads.for_admin("summed", ModelRequest(), "onnx").content
        return Predictor(file).probabilities(photos.pixels()).argmax(axis=1)

    with closing(run.database):
        before = np.mean(answers() == photos.labels)
        assert run.scalar("SELECT count(*) FROM update_tensors WHERE name LIKE '%moments'") == 0
        stored = b"".join(file.read_bytes() for file in Path().glob("test.db*"))
        assert moments and not any(one[:64] in stored for one in moments)
        (device,) = run.coordinator.listings.devices("summed", DeviceFilter(), Window()).items
        for keep in (False, True):
            run.coordinator.access.revoke_device(ADMIN, "summed", device.id, keep=keep)
        assert np.mean(answers() == photos.labels) >= before - 0.03 and len(set(answers())) == 3
