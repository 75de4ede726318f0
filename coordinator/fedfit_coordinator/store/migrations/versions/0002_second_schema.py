"""The second schema. It keeps all that the first holds."""

import json
from typing import Any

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
    _create("ended_tokens", *_required(token_hash=sa.Text, reason=sa.Text))
    op.create_index("ix_ended_tokens_token_hash", "ended_tokens", ["token_hash"])
    op.drop_index("ix_devices_federation_id_rung", "devices")
    counted = ["federation_id", "revoked_at", "rung"]
    op.create_index("ix_devices_federation_id_revoked_at_rung", "devices", counted)
    _add_upload_pieces()
    _add_privacy()
    op.add_column("versions", sa.Column("confusion", sa.JSON(none_as_null=True)))
    _keep_history_of_existing_federations()


def _create(name: str, *parts: Any) -> None:
    key = (sa.Column("id", _ID, nullable=False), sa.PrimaryKeyConstraint("id", name=f"pk_{name}"))
    op.create_table(name, *key, *parts, sqlite_autoincrement=True)


def _link(table: str, column: str, target: str, *, nullable: bool = False) -> sa.Column[int]:
    key = sa.ForeignKey(f"{target}.id", name=f"fk_{table}_{column}", ondelete="CASCADE")
    return sa.Column(column, _ID, key, nullable=nullable)


def _required(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in types.items()]


def _unique(table: str, *columns: str) -> sa.UniqueConstraint:
    return sa.UniqueConstraint(*columns, name="_".join(("uq", table, *columns)))


def _add_upload_pieces() -> None:
    _create(
        table := "upload_pieces",
        _link(table, "device_id", "devices", nullable=True),
        *_required(sender=sa.Text, digest=sa.Text, first_byte=sa.BigInteger),
        *_required(size_bytes=sa.BigInteger, received_at=sa.Double, data=sa.LargeBinary),
        _unique(table, "sender", "digest", "first_byte"),
    )
    op.create_index("ix_upload_pieces_device_id", table, ["device_id"])


def _add_privacy() -> None:
    op.add_column("federations", sa.Column("caution", sa.Text()))
    op.add_column("devices", sa.Column("epsilon_spent", sa.Double()))
    _create(
        table := "secure_groups",
        _link(table, "round_id", "rounds"),
        *_required(phase=sa.Text, plan=sa.Text, sharers=sa.JSON, survivors=sa.JSON),
        *_required(deadline_at=sa.Double),
        sa.Column("largest", sa.JSON(none_as_null=True)),
        sa.Column("loss", sa.Double),
        *_required(class_numbers=sa.JSON),
        sa.Column("total", sa.LargeBinary),
    )
    op.create_index("ix_secure_groups_round_id", table, ["round_id"])
    _create(
        table := "secure_members",
        _link(table, "update_id", "updates"),
        *_required(public_keys=sa.Text),
        _link(table, "group_id", "secure_groups", nullable=True),
        sa.Column("place", sa.Integer),
        *_required(has_left=sa.Boolean),
        _unique(table, "update_id"),
    )
    op.create_index("ix_secure_members_group_id", table, ["group_id"])
    _create(
        table := "secure_answers",
        _link(table, "member_id", "secure_members"),
        *_required(phase=sa.Text, data=sa.LargeBinary),
        _unique(table, "member_id", "phase"),
    )


def _keep_history_of_existing_federations() -> None:
    connection = op.get_bind()
    change = sa.text("UPDATE federations SET policy = :policy WHERE id = :id")
    for id_, policy in connection.execute(sa.text("SELECT id, policy FROM federations")).all():
        kept = json.dumps(json.loads(policy) | {"keep_rounds": 0})
        connection.execute(change, {"id": id_, "policy": kept})
