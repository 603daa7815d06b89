"""The declarations of sqlsim's tables at the newest migration. All times are UTC."""

from datetime import UTC, datetime

import sqlalchemy as sa

MAX_ID_LENGTH = 1_000  # the most characters that a loaded id may have

metadata = sa.MetaData()


class _Timestamp(sa.TypeDecorator[datetime]):
    """A timestamp that is selected as an expression, so that no sqlite3 converter applies to it."""

    impl, cache_ok = sa.DateTime, True

    def column_expression(self, column: sa.ColumnElement[datetime]) -> sa.ColumnElement[datetime]:
        return sa.func.coalesce(column, sa.null())


def _build_replication_key(*columns: str) -> sa.PrimaryKeyConstraint:
    """Build a primary key for PostgreSQL only, whose logical replication of DELETE needs one."""
    return sa.PrimaryKeyConstraint(*columns).ddl_if(dialect="postgresql")


# Not in `metadata`: Alembic owns it.
version = sa.table("sqlsim_alembic_version", sa.column("version_num", sa.Text))

ratings = sa.Table(
    "sqlsim_ratings",
    metadata,
    sa.Column("user_id", sa.Text, primary_key=True),
    sa.Column("item_id", sa.Text, primary_key=True),
    sa.Column("rating", sa.Double),
    sa.Column("rated_at", sa.DateTime),
    sqlite_with_rowid=False,
)

# Row stores need this index to find an item's ratings. It is not created on DuckDB.
ratings_by_item = sa.Index(
    "sqlsim_ratings_by_item", ratings.c.item_id, ratings.c.user_id, ratings.c.rating
)

labels = sa.Table(
    "sqlsim_labels",
    metadata,
    sa.Column("side", sa.Text, primary_key=True),  # 'users' or 'items'
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("label", sa.Text, nullable=False),
)

# One row for each load whose data is still stored, with the properties that the ratings lack.
loads = sa.Table(
    "sqlsim_loads",
    metadata,
    sa.Column("loaded_at", sa.DateTime, nullable=False),
    sa.Column("layout", sa.Text, nullable=False),
    sa.Column("has_ratings", sa.Boolean, nullable=False),
    _build_replication_key("loaded_at"),
)

tables = sa.Table(
    "sqlsim_tables",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("definition", sa.Text, nullable=False),  # JSON
    sa.Column("schedule", sa.Text),
    sa.Column("timezone", sa.Text, nullable=False),
    sa.Column("export", sa.Text),
    sa.Column("refreshed_at", _Timestamp, nullable=False),  # when its inputs were read
    sa.Column("digest", sa.Text),  # JSON: the digests of those inputs and of its rows
)

runs = sa.Table(
    "sqlsim_runs",
    metadata,
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("started_at", _Timestamp, nullable=False),
    sa.Column("seconds", sa.Double, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("recomputed", sa.BigInteger, nullable=False),
    sa.Column("entities", sa.BigInteger, nullable=False),
    sa.Column("error", sa.Text),
    _build_replication_key("name", "started_at"),
)

# Each entity's state for an incremental refresh, as described in tables/entity_state.py.
# For a table of recommendations, it lists the users whose list is empty.
fingerprints = sa.Table(
    "sqlsim_fingerprints",
    metadata,
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("fingerprint", sa.BigInteger, nullable=False),
    sa.Column("runner_up", sa.Double),
    sa.Column("runner_up_overlap", sa.BigInteger),
    sa.Column("rating_count", sa.BigInteger),
    sa.Column("totals", sa.Text),
    _build_replication_key("name", "id"),
)

# The items' statistics at each table's last refresh. `place` orders them by popularity, with gaps.
items = sa.Table(
    "sqlsim_items",
    metadata,
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("place", sa.BigInteger, nullable=False),
    sa.Column("bias", sa.Double),
    sa.Column("trend", sa.Double),
    _build_replication_key("name", "place"),
    sa.Index("sqlsim_items_by_place", "name", "place", "id"),
    sa.Index("sqlsim_items_by_id", "name", "id", "bias"),
)


def get_utc_now() -> datetime:
    """Return the current UTC time as a naive datetime, which is how these tables store it."""
    return datetime.now(UTC).replace(tzinfo=None)
