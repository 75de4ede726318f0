"""The second schema. It only adds to the first."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    for table, column in (("federations", "required_features"), ("devices", "features")):
        op.add_column(table, sa.Column(column, sa.JSON(), nullable=False, server_default="[]"))
