"""Batch work on all the rows of one or two tables: their vectors in a workspace, and matches."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution import id_encoding
from sqlsim.execution.matching import match_one_to_one, match_top_k
from sqlsim.execution.stages import log_stage
from sqlsim.execution.top_k import prepare_vectors
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, bytewise
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import RECORDS
from sqlsim.records import cells, checks, encoding, fields
from sqlsim.records.sources import STRING_SUFFIX, RecordSource, get_within_columns
from sqlsim.results.columns import IdLabels

FEATURES_PER_PARTITION = 2**31  # features are 32-bit integers


class RecordTable(NamedTuple):
    """A copy of `record_source.select_rows()`. `entity` identifies a row in the vectors."""

    record_source: RecordSource
    table: sa.FromClause
    entity: Expression

    @property
    def within(self) -> list[Expression]:
        return get_within_columns(self.table)


def load_record_table(
    workspace: Workspace, source: RecordSource, within: Sequence[str], first_entity: int
) -> RecordTable:
    """Copy the rows of `source`, and number them in id order from `first_entity`.

    Two tables need such numbers, since they may have the same ids, or ids of different types.
    """
    with log_stage("Copy records") as stage:
        copy = workspace.copy_from("rows", source.backend, source.select_rows(within))
        rows = number_rows(workspace, source, copy, first_entity)
        workspace.drop_tables(copy)
        if stage.is_logged:
            stage.row_count = workspace.count_rows(rows.table)
    return rows


def number_rows(
    workspace: Workspace, source: RecordSource, copy: sa.FromClause, first_entity: int = 0
) -> RecordTable:
    """Store `copy` with the column `entity`, which counts from `first_entity` in id order."""
    entity = id_encoding.build_dense_index(bytewise(copy.c.id), first_entity)
    table = workspace.create_table_as("indexed_rows", select_with_columns(copy, entity=entity))
    return RecordTable(source, table, table.c.entity)


def compute_vectors(
    workspace: Workspace, tables: Sequence[RecordTable], scoring: SimilarityConfig
) -> sa.FromClause:
    """Validate `tables` and store (entity, feature, value), weighted and scaled over them all."""
    inputs = [fields.build_fields(*table) for table in tables]
    with log_stage("Validate records"):
        lengths = {
            checks.validate_records(workspace.connection, table.record_source, table.table)
            for table in tables
        } - {None}
        if len(lengths) > 1:
            listing = " and ".join(map(str, sorted(lengths, key=str)))
            raise SqlsimError(
                f"The two tables' vectors have {listing} values. Give all the same length."
            )
        for encoder_input in inputs:
            checks.validate_metric(workspace.connection, encoder_input, scoring)
    with log_stage("Encode records") as stage:
        ctes = CTEBuilder()
        values, _ = encoding.encode_records(ctes, tables[0].record_source.features, inputs)
        query = sa.select(
            values.c.entity.label(RECORDS.entity),
            values.c.feature.label(RECORDS.feature),
            values.c[encoding.get_value_column_name(scoring)].label("rating"),
        )
        encoded = workspace.create_table_as("encoded", ctes.build_query(query))
        if stage.is_logged:
            stage.row_count = workspace.count_rows(encoded)
    vectors = prepare_vectors(workspace, encoded, RECORDS, scoring)
    if not tables[0].within:
        return vectors
    if scoring.sums.counts_features:
        raise SqlsimError(f"within would change the scores of {scoring.metric.name}. Use jaccard.")
    # Each partition gets features of its own, so rows of two partitions share none.
    partitions = select_partitions(tables).subquery()
    feature = partitions.c.partition * FEATURES_PER_PARTITION + vectors.c.feature
    partitioned = select_with_columns(vectors, feature=feature)
    return workspace.create_table_as(
        "partitioned_vectors", partitioned.where(partitions.c.entity == vectors.c.entity)
    )


def build_within_keys(tables: Sequence[RecordTable]) -> list[list[Expression]]:
    """Return the canonical values of each table's `within` columns, with NULL for missing ones."""
    # "3.10" differs from "3.1" only where no table has the column as numbers.
    are_strings = [
        sa.literal(all(column.name.endswith(STRING_SUFFIX) for column in paired_columns))
        for paired_columns in zip(*(table.within for table in tables), strict=True)
    ]
    return [
        [
            cells.canonicalize(
                cells.format_cell(column), table.record_source.features.missing, is_string
            )
            for column, is_string in zip(table.within, are_strings, strict=True)
        ]
        for table in tables
    ]


def select_partitions(tables: Sequence[RecordTable]) -> Query:
    """Select (entity, partition), where rows with equal `within` values have the same partition.

    A row with a missing `within` value is left out.
    """
    queries = (
        sa.select(table.entity.label("entity"), *(key.label(None) for key in keys)).where(
            *(key.is_not(None) for key in keys)
        )
        for table, keys in zip(tables, build_within_keys(tables), strict=True)
    )
    entity, *keys = sa.union_all(*queries).subquery().c
    return sa.select(entity, sa.func.dense_rank().over(order_by=keys).label("partition"))


def compute_matches(
    workspace: Workspace,
    left: RecordTable,
    right: RecordTable,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    one_to_one: bool,
) -> sa.Table:
    """Store (id, neighbor_id, rank, score, overlap), with entity numbers in place of the ids.

    `right` must be numbered from 0, and `left` after it.
    """
    vectors = compute_vectors(workspace, [left, right], scoring)
    compute = match_one_to_one if one_to_one else match_top_k
    with log_stage("Match records") as stage:
        matches = compute(workspace, vectors, scoring, ranking, workspace.count_rows(right.table))
        if stage.is_logged:
            stage.row_count = workspace.count_rows(matches)
    return matches


def decode_match_ids(
    matches: sa.FromClause, left: RecordTable, right: RecordTable, *, unmatched: bool
) -> Query:
    """Select (id, match_id, rank, score, overlap) with the rows' own ids, by id and rank."""
    return (
        sa.select(
            left.table.c.id,
            right.table.c.id.label("match_id"),
            sa.type_coerce(matches.c.rank, sa.BigInteger()).label("rank"),
            sa.type_coerce(matches.c.score, sa.Double()).label("score"),
            sa.type_coerce(matches.c.overlap, sa.BigInteger()).label("overlap"),
        )
        .join_from(left.table, matches, matches.c.id == left.entity, isouter=unmatched)
        .outerjoin(right.table, matches.c.neighbor_id == right.entity)
        .order_by(left.entity, matches.c.rank)
    )


def fetch_labels(workspace: Workspace, rows: RecordTable, ids: Query) -> IdLabels:
    """Fetch the display text of the `rows` whose ids the query `ids` selects."""
    label, id = fields.build_label(rows.record_source, rows.table), rows.table.c.id
    if label is None:
        return IdLabels(rows.record_source.id_type)
    labels = workspace.fetch_rows(sa.select(id, label).where(id.in_(ids), label.is_not(None)))
    return IdLabels(rows.record_source.id_type, labels, has_labels=True)
