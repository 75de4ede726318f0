"""The third schema: each lease names its learner, and what served only earlier devices goes."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.drop_column("federations", "required_features")
    op.drop_column("devices", "features")
    op.drop_column("updates", "received_at")
    op.execute("UPDATE leases SET due_at = expires_at WHERE due_at IS NULL")
    op.add_column(
        "leases", sa.Column("learner", sa.Text(), nullable=False, server_default="gradients")
    )
    connection = op.get_bind()
    for id_, *texts in connection.execute(
        sa.text("SELECT id, spec, policy FROM federations")
    ).all():
        spec, policy = map(json.loads, texts)
        if which := _took_statistics(spec, policy):
            own = "round_id IN (SELECT id FROM rounds WHERE federation_id = :id)"
            change = f"UPDATE leases SET learner = 'statistics' WHERE {own} AND {which}"
            connection.execute(sa.text(change), {"id": id_})


def _took_statistics(spec: dict[str, Any], policy: dict[str, Any]) -> str | None:
    """A condition on a federation's leases, or None if all of them took gradients."""
    if spec["method"] == "head":
        return "1 = 1"
    if not spec["settings"].get("solved_head"):
        return None
    last = int(policy.get("rounds") or 1)
    scheduled = f"round_id IN (SELECT id FROM rounds WHERE number IN (1, {last}))"
    # Under masks every update reports no steps. Otherwise one that has come says what it is.
    if spec.get("privacy", {}).get("secure_aggregation"):
        return scheduled
    return f"coalesce((SELECT steps = 0 FROM updates WHERE lease_id = leases.id), {scheduled})"
