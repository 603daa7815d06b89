"""A snapshot is a copy, in a workspace, of everything that a computation reads.

Its inputs are named queries on the user's database. Their digests tell whether they have changed.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.fingerprints import build_duckdb_row_hash, compute_typed_digest
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace, open_workspace
from sqlsim.functions import Expression
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import decay
from sqlsim.query.attributes import build_attribute_lookup, select_ids
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import ID_FILTERS, RankingConfig
from sqlsim.query.source import RatingSource
from sqlsim.query.types import DOUBLE

type SnapshotInputs = Mapping[str, Query]
type SnapshotTables = Mapping[str, sa.FromClause]


@contextmanager
def open_snapshot(
    backend: Backend,
    inputs: SnapshotInputs,
    *,
    in_place: bool = False,
    directory: Path | None = None,
) -> Iterator[tuple[Workspace, dict[str, sa.Table]]]:
    """Open a workspace, copy each of `inputs` into it, and yield it with the copies by name."""
    with open_workspace(backend, in_place=in_place, directory=directory) as workspace:
        copies = {}
        for name, query in inputs.items():
            with log_stage(f"Copy {name}") as stage:
                copies[name] = workspace.copy_from(name, backend, query)
                if stage.is_logged:
                    stage.row_count = workspace.count_rows(copies[name])
        yield workspace, copies


def build_ratings_query(source: RatingSource, scoring: SimilarityConfig) -> Query:
    """Build the query for the ratings that `scoring` counts, with duplicates resolved."""
    ctes = CTEBuilder()
    ratings = source.build_ratings_for(ctes, scoring)
    query = sa.select(*ratings.c["user_id", "item_id", "rating"])
    if scoring.half_life:
        query = query.add_columns(decay.normalize_future_time(ratings.c.rated_at).label("rated_at"))
    return ctes.build_query(query)


def build_raw_rows_query(source: RatingSource, scoring: SimilarityConfig) -> Query:
    """Build the query for the usable rows with their duplicates, for `build_snapshot_source`."""
    needs_time = source.time is not None and (scoring.uses_time or source.duplicates == "last")
    rows = source.select_rows(include_time=needs_time).subquery()
    _, _, *value_columns = rows.c
    return select_with_columns(
        rows, **{column.name: sa.type_coerce(column, DOUBLE) for column in value_columns}
    )


def build_snapshot_source(source: RatingSource, copy: sa.FromClause) -> RatingSource:
    """Return the equivalent of `source` over the `copy` of its `build_raw_rows_query`."""
    user, item, rating = copy.c["user_id", "item_id", "rating"]
    return RatingSource(copy, user, item, rating, copy.c.get("rated_at"), source.duplicates)


def build_filter_inputs(ranking: RankingConfig, id: Expression) -> dict[str, Query]:
    """Build a snapshot input for each filter of `ranking` that is a query.

    Each selects the matching values of the column `id`, so that ids are compared by the user's
    database and not by the workspace.
    """
    inputs: dict[str, Query] = {}
    for name, query in ranking.queries.items():
        ctes = ranking.create_cte_builder()
        distinct_ids = sa.select(id.label("id")).distinct()
        if name in ID_FILTERS:
            inputs[name] = distinct_ids.where(id.in_(select_ids(ctes, name, query, id.type)))
        else:
            (distinct_id,) = distinct_ids.subquery().c
            value = sa.type_coerce(build_attribute_lookup(ctes, query, distinct_id), sa.Text)
            inputs[name] = sa.select(distinct_id, value.label("value"))
    return inputs


def bind_snapshot_filters(ranking: RankingConfig, copies: SnapshotTables) -> RankingConfig:
    """Return `ranking` with its filter queries replaced by the `copies` of their rows."""
    filters: dict[str, Any] = {name: sa.select(copies[name]) for name in ranking.queries}
    return replace(ranking, **filters)


def build_fingerprint(*columns: Expression) -> Expression:
    """Build a DuckDB aggregate that hashes the distinct rows of `columns`, whatever their order."""
    combined_hash = sa.func.bit_xor(build_duckdb_row_hash(columns))
    fingerprint = sa.func.hash(combined_hash, sa.func.count())  # a row of zeros hashes to 0
    return sa.cast(fingerprint.op(">>")(sa.literal_column("1")), sa.BigInteger)


def compute_digests(backend: Backend, inputs: SnapshotInputs) -> dict[str, str]:
    """Return the current digest of each of `inputs`, computed in the user's database."""
    with backend.read() as connection:
        return {name: compute_typed_digest(connection, query) for name, query in inputs.items()}
