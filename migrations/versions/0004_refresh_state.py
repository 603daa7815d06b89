"""The per-entity state of an incremental refresh, and the items' trends."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

NEW_COLUMNS = (
    ("sqlsim_fingerprints", "runner_up_overlap", sa.BigInteger),
    ("sqlsim_fingerprints", "rating_count", sa.BigInteger),
    ("sqlsim_fingerprints", "totals", sa.Text),
    ("sqlsim_items", "trend", sa.Double),
)


def upgrade() -> None:
    for table_name, column_name, column_type in NEW_COLUMNS:
        op.add_column(table_name, sa.Column(column_name, column_type))


def downgrade() -> None:
    for table_name, column_name, _ in NEW_COLUMNS:
        op.drop_column(table_name, column_name)
