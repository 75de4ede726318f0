"""The second schema. It only adds to the first."""

import json

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    for table, column in (("federations", "required_features"), ("devices", "features")):
        op.add_column(table, sa.Column(column, sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("federations", sa.Column("paused_at", sa.Double()))
    op.add_column("federations", sa.Column("rollback_id", sa.Text()))
    op.add_column("leases", sa.Column("due_at", sa.Double()))
    op.add_column("version_states", sa.Column("spec", sa.Text()))
    op.add_column("updates", sa.Column("class_numbers", sa.JSON(none_as_null=True)))
    for table, required in (
        ("federations", sa.Column("resting", sa.Boolean(), server_default=sa.false())),
        ("federations", sa.Column("awake_from", sa.Integer(), server_default="0")),
        ("devices", sa.Column("namesake", sa.BigInteger(), server_default="0")),
    ):
        required.nullable = False
        op.add_column(table, required)
    op.execute(
        "UPDATE devices SET namesake = id "
        "WHERE id NOT IN (SELECT min(id) FROM devices GROUP BY federation_id, name)"
    )
    op.create_table(
        "ended_tokens",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("token_hash", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_ended_tokens"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_ended_tokens_token_hash", "ended_tokens", ["token_hash"])
    _keep_history_of_existing_federations()


def _keep_history_of_existing_federations() -> None:
    connection = op.get_bind()
    change = sa.text("UPDATE federations SET policy = :policy WHERE id = :id")
    for id_, policy in connection.execute(sa.text("SELECT id, policy FROM federations")).all():
        kept = json.dumps(json.loads(policy) | {"keep_rounds": 0})
        connection.execute(change, {"id": id_, "policy": kept})
