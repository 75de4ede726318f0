"""The second schema. It keeps all that the first holds."""

import json

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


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
        sa.Column("id", _ID, nullable=False),
        sa.Column("token_hash", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_ended_tokens"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_ended_tokens_token_hash", "ended_tokens", ["token_hash"])
    op.drop_index("ix_devices_federation_id_rung", "devices")
    counted = ["federation_id", "revoked_at", "rung"]
    op.create_index("ix_devices_federation_id_revoked_at_rung", "devices", counted)
    _add_upload_pieces()
    op.add_column("versions", sa.Column("confusion", sa.JSON(none_as_null=True)))
    _keep_history_of_existing_federations()


def _add_upload_pieces() -> None:
    op.create_table(
        "upload_pieces",
        sa.Column("id", _ID, nullable=False),
        sa.Column("device_id", _ID),
        sa.Column("sender", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("first_byte", sa.BigInteger(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("received_at", sa.Double(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_upload_pieces"),
        sa.ForeignKeyConstraint(
            ["device_id"], ["devices.id"], "fk_upload_pieces_device_id", ondelete="CASCADE"
        ),
        sa.UniqueConstraint(
            "sender", "digest", "first_byte", name="uq_upload_pieces_sender_digest_first_byte"
        ),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_upload_pieces_device_id", "upload_pieces", ["device_id"])


def _keep_history_of_existing_federations() -> None:
    connection = op.get_bind()
    change = sa.text("UPDATE federations SET policy = :policy WHERE id = :id")
    for id_, policy in connection.execute(sa.text("SELECT id, policy FROM federations")).all():
        kept = json.dumps(json.loads(policy) | {"keep_rounds": 0})
        connection.execute(change, {"id": id_, "policy": kept})
