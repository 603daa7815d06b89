"""The items' statistics, and the primary keys that PostgreSQL needs to replicate DELETE."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

KEYS = {
    "sqlsim_loads": ["loaded_at"],
    "sqlsim_runs": ["name", "started_at"],
    "sqlsim_fingerprints": ["name", "id"],
    "sqlsim_items": ["name", "place"],
}


def upgrade() -> None:
    op.create_table(
        "sqlsim_items",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("place", sa.BigInteger, nullable=False),
        sa.Column("bias", sa.Double),
    )
    if op.get_context().dialect.name in ("sqlite", "postgresql"):
        op.create_index("sqlsim_items_by_place", "sqlsim_items", ["name", "place", "id"])
        op.create_index("sqlsim_items_by_id", "sqlsim_items", ["name", "id", "bias"])
    if op.get_context().dialect.name == "postgresql":
        for table, columns in KEYS.items():
            op.create_primary_key(f"{table}_pkey", table, columns)


def downgrade() -> None:
    if op.get_context().dialect.name == "postgresql":
        for table in KEYS:
            op.drop_constraint(f"{table}_pkey", table)
    op.drop_table("sqlsim_items")
