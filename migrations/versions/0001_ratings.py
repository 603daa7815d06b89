"""Loaded ratings, their labels and the log of loads."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "sqlsim_ratings",
        sa.Column("user_id", sa.Text, primary_key=True),
        sa.Column("item_id", sa.Text, primary_key=True),
        sa.Column("rating", sa.Double),
        sa.Column("rated_at", sa.DateTime),
        sqlite_with_rowid=False,
    )
    # DuckDB scans faster than it would use this index, and could not alter an indexed table.
    if op.get_context().dialect.name != "duckdb":
        op.create_index(
            "sqlsim_ratings_by_item", "sqlsim_ratings", ["item_id", "user_id", "rating"]
        )
    op.create_table(
        "sqlsim_labels",
        sa.Column("side", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("label", sa.Text, nullable=False),
    )
    op.create_table(
        "sqlsim_loads",
        sa.Column("loaded_at", sa.DateTime, nullable=False),
        sa.Column("layout", sa.Text, nullable=False),
        sa.Column("has_ratings", sa.Boolean, nullable=False),
    )


def downgrade() -> None:
    for table in ("sqlsim_loads", "sqlsim_labels", "sqlsim_ratings"):
        op.drop_table(table)
