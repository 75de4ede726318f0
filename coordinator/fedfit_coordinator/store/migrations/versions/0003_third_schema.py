"""The third schema: it drops what served only earlier devices, and keeps all the rest."""

from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.drop_column("federations", "required_features")
    op.drop_column("devices", "features")
    op.drop_column("updates", "received_at")
    op.execute("UPDATE leases SET due_at = expires_at WHERE due_at IS NULL")
