"""The statistics of vectors from which the planner estimates the size of a join."""

from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.execution.blocks import TILE_SIZE, Tile
from sqlsim.execution.id_encoding import build_dense_index
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import bytewise
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import pairs
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import RankingConfig


class VectorStatistics(NamedTuple):
    """Some vectors, with stored statistics of their features and entities."""

    vectors: sa.FromClause  # (entity, feature, value)
    features: sa.Table  # the rows of `select_feature_statistics`
    entities: sa.Table  # the rows of `select_entity_statistics`, with `allowed` and any `floor`
    entity_count: int
    feature_count: int
    join_cardinality: int  # the rows of the full self-join
    max_length: int  # of a vector


def analyze_vectors(
    workspace: Workspace,
    vectors: sa.FromClause,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    floors: sa.FromClause | None = None,
) -> VectorStatistics:
    """Store the statistics of `vectors`.

    An entity is `allowed` if `ranking` lets it be a neighbour. `floors` has (entity, floor).
    """
    with log_stage("Analyze vectors") as stage:
        features = workspace.create_table_as(
            "features", select_feature_statistics(vectors), ["feature"]
        )
        statistics = select_entity_statistics(vectors, features, scoring).subquery()
        ctes = CTEBuilder()
        is_allowed = ranking.build_candidate_predicate(ctes, statistics.c.entity)
        query = select_with_columns(statistics, allowed=sa.type_coerce(is_allowed, sa.Boolean))
        if floors is not None:
            query = query.add_columns(floors.c.floor).outerjoin_from(
                statistics, floors, floors.c.entity == statistics.c.entity
            )
        entities = workspace.create_table_as("entities", ctes.build_query(query))
        entity_count, join_cardinality, max_length = fetch_entity_summary(workspace, entities)
        stage.row_count = entity_count
    feature_count = workspace.count_rows(features)
    return VectorStatistics(
        vectors, features, entities, entity_count, feature_count, join_cardinality, max_length
    )


def select_feature_statistics(vectors: sa.FromClause) -> Query:
    """Select (feature, number, degree), where `number` is an index from the commonest feature."""
    degree = sa.func.count()
    number = build_dense_index(degree.desc())
    query = sa.select(vectors.c.feature, number.label("number"), degree.label("degree"))
    return query.group_by(vectors.c.feature)


def select_entity_statistics(
    vectors: sa.FromClause, features: sa.FromClause, scoring: SimilarityConfig
) -> Query:
    """Select each entity's totals, vector `length`, `join_cardinality` and `position` in id order.

    Its join cardinality is the sum of the degrees of its `features`.
    """
    return (
        pairs.select_entity_totals(vectors, scoring.sums)
        .add_columns(
            sa.func.count().label("length"),
            sa.cast(sa.func.sum(features.c.degree), sa.BigInteger).label("join_cardinality"),
            build_dense_index(bytewise(vectors.c.entity)).label("position"),
        )
        .join_from(vectors, features, features.c.feature == vectors.c.feature)
    )


def fetch_entity_summary(workspace: Workspace, entities: sa.FromClause) -> tuple[int, int, int]:
    """Fetch the number of `entities`, their total join cardinality and their greatest length."""
    query = sa.select(
        sa.func.count(),
        sa.func.coalesce(sa.func.sum(entities.c.join_cardinality), 0),
        sa.func.coalesce(sa.func.max(entities.c.length), 0),
    )
    entity_count, join_cardinality, max_length = workspace.fetch_rows(query)[0]
    return entity_count, int(join_cardinality), int(max_length)


def fetch_tiles(workspace: Workspace, entities: sa.FromClause, min_length: int) -> list[Tile]:
    """Fetch the tiles of the indexed `entities`, ignoring vectors shorter than `min_length`."""
    first_index = entities.c.entity - entities.c.entity % TILE_SIZE
    tiled = select_with_columns(entities, tile=first_index).where(entities.c.length >= min_length)
    rows = tiled.subquery()
    query = sa.select(
        rows.c.tile,
        sa.cast(sa.func.sum(rows.c.length), sa.BigInteger),
        sa.cast(sa.func.sum(rows.c.join_cardinality), sa.BigInteger),
    )
    tiles = workspace.fetch_rows(query.group_by(rows.c.tile).order_by(rows.c.tile))
    return [Tile(*tile) for tile in tiles]
