"""The catalog of materialized tables, their runs and their fingerprints."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "sqlsim_tables",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("definition", sa.Text, nullable=False),
        sa.Column("schedule", sa.Text),
        sa.Column("timezone", sa.Text, nullable=False),
        sa.Column("export", sa.Text),
        sa.Column("refreshed_at", sa.DateTime, nullable=False),
        sa.Column("digest", sa.Text),
    )
    op.create_table(
        "sqlsim_runs",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("started_at", sa.DateTime, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("recomputed", sa.BigInteger, nullable=False),
        sa.Column("entities", sa.BigInteger, nullable=False),
        sa.Column("error", sa.Text),
    )
    op.create_table(
        "sqlsim_fingerprints",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("fingerprint", sa.BigInteger, nullable=False),
        sa.Column("runner_up", sa.Double),
    )


def downgrade() -> None:
    for table in ("sqlsim_fingerprints", "sqlsim_runs", "sqlsim_tables"):
        op.drop_table(table)
