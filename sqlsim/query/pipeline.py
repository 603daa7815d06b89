"""The whole pipeline as one statement, for each kind of request."""

from typing import Any

import sqlalchemy as sa

from sqlsim.functions import Expression, bytewise, double, if_indexed
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import arrays, decay, pairs
from sqlsim.query.attributes import select_ids
from sqlsim.query.cte import MATERIALIZE_UNLESS_INDEXED, CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import RankingConfig, select_top_k, select_top_k_per_entity
from sqlsim.query.source import Axis, RatingSource
from sqlsim.query.vectors import VectorBuilder

type Profile = sa.BindParameter[str] | Query  # rows of (feature, value), as JSON or as a query


class SimilarityQueryBuilder:
    """Builds the CTEs from ratings to scores, for one statement."""

    def __init__(
        self, ctes: CTEBuilder, ratings: sa.FromClause, axis: Axis, scoring: SimilarityConfig
    ) -> None:
        self.ctes, self.ratings, self.axis, self.scoring = ctes, ratings, axis, scoring
        self.vectors = VectorBuilder(ctes, ratings, axis, scoring)

    @classmethod
    def from_source(
        cls,
        source: RatingSource,
        axis: Axis,
        scoring: SimilarityConfig,
        ranking: RankingConfig | None = None,
    ) -> SimilarityQueryBuilder:
        ctes = (ranking or RankingConfig()).create_cte_builder()
        return cls(ctes, source.build_ratings_for(ctes, scoring), axis, scoring)

    @property
    def entity(self) -> Expression:
        """The entity id column of the stored vectors."""
        return self.vectors.stored.c.entity

    def filter_vectors(
        self, condition: sa.ColumnElement[bool], name: str = "query_vectors"
    ) -> sa.FromClause:
        """Add a CTE with the stored vectors that satisfy `condition`."""
        return self.ctes.add_cte(
            name, sa.select(self.vectors.stored).where(condition), materialized=False
        )

    def filter_by_ids(self, ids: tuple[Any, ...]) -> sa.FromClause:
        """Add a CTE with the stored vectors of the entities `ids`."""
        return self.filter_vectors(
            self.entity.in_(select_ids(self.ctes, "ids", ids, self.entity.type))
        )

    def build_profile_ratings(self, data: Profile) -> sa.FromClause:
        """Build a profile's rows as the ratings of the entity `QUERY_ENTITY_ID`."""
        rows = _build_profile_rows(self.ctes, data, self.ratings.c[self.axis.feature].type)
        query = sa.select(
            pairs.QUERY_ENTITY_ID.label(self.axis.entity),
            rows.c.feature.label(self.axis.feature),
            double(rows.c.value).label("rating"),
            double(decay.FUTURE_EPOCH_SECONDS).label("rated_at"),
        )
        return self.ctes.add_cte("profile_ratings", query)

    def build_pair_statistics(
        self, left: sa.FromClause, right: sa.FromClause, *, single_entity: bool = False
    ) -> sa.FromClause:
        """Build the formula's inputs for each pair of an entity in `left` and one in `right`."""
        ctes, sums = self.ctes, self.scoring.sums
        shared = pairs.build_shared_features(ctes, left, right)
        pair_sums = pairs.build_pair_sums(ctes, shared, self.scoring, single_entity=single_entity)
        if sums.entity_totals:
            # Only the entities that share a feature need totals.
            has_shared_feature = if_indexed(right.c.entity.in_(sa.select(pair_sums.c.neighbor_id)))
            left = ctes.add_cte(
                "left_totals", pairs.select_entity_totals(left, sums), materialized=True
            )
            right = ctes.add_cte(
                "right_totals",
                pairs.select_entity_totals(right, sums).where(has_shared_feature),
                materialized=True,
            )
        totals = pairs.EntityTotals(left, right, pairs.build_feature_count(self.vectors.stored))
        return pairs.join_entity_totals(ctes, pair_sums, sums, totals)

    def score_pairs(
        self, left: sa.FromClause, right: sa.FromClause, *, single_entity: bool = False
    ) -> sa.FromClause:
        """Build (id, neighbor_id, score, overlap). The score is NULL where it is undefined."""
        return pairs.apply_formula(
            self.ctes,
            self.build_pair_statistics(left, right, single_entity=single_entity),
            self.scoring,
        )

    def score_candidates(
        self, left: sa.FromClause, ranking: RankingConfig, *, is_stored: bool = True
    ) -> sa.FromClause:
        """Score `left` against all the entities that `ranking` allows as neighbours.

        With `is_stored=False`, `left` is one vector whose entity is `QUERY_ENTITY_ID`.
        """
        right = self.vectors.stored
        if ranking.among is not None or ranking.exclude is not None:
            right = self.filter_vectors(
                ranking.build_candidate_predicate(self.ctes, self.entity), "candidate_vectors"
            )
        scores = self.score_pairs(left, right, single_entity=not is_stored)
        if not is_stored:
            return scores
        return self.ctes.add_cte(
            "candidate_scores", sa.select(scores).where(scores.c.id != scores.c.neighbor_id)
        )

    def select_neighbors_per_entity(self, left: sa.FromClause, ranking: RankingConfig) -> Query:
        """Select (id, neighbor_id, rank, score, overlap) for each entity in `left`, in order."""
        query = select_top_k_per_entity(
            self.ctes, self.score_candidates(left, ranking), self.scoring.metric, ranking
        )
        return query.order_by(bytewise(query.selected_columns.id), query.selected_columns.rank)


def _build_profile_rows(ctes: CTEBuilder, data: Profile, feature_type: Any) -> sa.FromClause:
    """Add a CTE of (feature, value) from a profile's query or JSON parameter."""
    if isinstance(data, sa.Select):
        ctes.reserve_names(data)
        return ctes.add_cte("profile", data, materialized=True)
    return ctes.add_json_rows("profile", {"feature": feature_type, "value": sa.Double()}, data)


def _select_array_neighbors(
    ctes: CTEBuilder,
    left: Query,
    stored_arrays: sa.FromClause,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    id: Expression | None,
) -> Query:
    """Select the top k of `stored_arrays` for the one array in `left`, without a join."""
    right = sa.select(stored_arrays).where(
        ranking.build_candidate_predicate(ctes, stored_arrays.c.entity)
    )
    query_vectors = ctes.add_cte("query_vectors", left, materialized=True)
    candidate_vectors = ctes.add_cte("candidate_vectors", right)
    return select_top_k(
        ctes,
        arrays.build_array_scores(ctes, query_vectors, candidate_vectors, scoring),
        scoring.metric,
        ranking,
        id,
    )


def build_neighbors_query(
    source: RatingSource,
    axis: Axis,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    id: sa.BindParameter[Any],
) -> Query:
    """Build the statement for one entity's neighbours: (id, score, overlap), best first."""
    stored_arrays = source.arrays
    if stored_arrays is not None and arrays.can_score(scoring):
        ctes = ranking.create_cte_builder()
        ctes.reserve_names(stored_arrays)
        left = sa.select(stored_arrays).where(stored_arrays.c.entity == id)
        return ctes.build_query(
            _select_array_neighbors(ctes, left, stored_arrays, scoring, ranking, id)
        )
    builder = SimilarityQueryBuilder.from_source(source, axis, scoring, ranking)
    left = select_with_columns(builder.vectors.stored, entity=pairs.QUERY_ENTITY_ID).where(
        builder.entity == id
    )
    is_read_twice = bool(scoring.sums.entity_totals) or scoring.metric.shift_invariant
    query_vectors = builder.ctes.add_cte(
        "query_vectors", left, materialized=MATERIALIZE_UNLESS_INDEXED if is_read_twice else False
    )
    scores = builder.score_candidates(query_vectors, ranking, is_stored=False)
    return builder.ctes.build_query(select_top_k(builder.ctes, scores, scoring.metric, ranking, id))


def build_profile_neighbors_query(
    source: RatingSource,
    axis: Axis,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    data: Profile,
) -> Query:
    """Build the statement for the neighbours of a vector that is not stored."""
    if source.arrays is not None and arrays.can_score(scoring):
        ctes = ranking.create_cte_builder()
        ctes.reserve_names(source.arrays)
        rows = _build_profile_rows(ctes, data, source.user.type)
        array = arrays.aggregate_into_arrays(
            select_with_columns(rows, entity=pairs.QUERY_ENTITY_ID).subquery()
        )
        return ctes.build_query(
            _select_array_neighbors(ctes, array, source.arrays, scoring, ranking, None)
        )
    builder = SimilarityQueryBuilder.from_source(source, axis, scoring, ranking)
    left = builder.vectors.build_profile_vector(builder.build_profile_ratings(data))
    scores = builder.score_candidates(left, ranking, is_stored=False)
    return builder.ctes.build_query(
        select_top_k(builder.ctes, scores, scoring.metric, ranking, None)
    )


def build_many_neighbors_query(
    source: RatingSource, axis: Axis, scoring: SimilarityConfig, ranking: RankingConfig
) -> Query:
    """Build the statement for the neighbours of `ranking.ids`, or of all entities."""
    builder = SimilarityQueryBuilder.from_source(source, axis, scoring, ranking)
    left = builder.vectors.stored
    if ranking.ids is not None:
        left = builder.filter_vectors(ranking.build_entity_predicate(builder.ctes, builder.entity))
    return builder.ctes.build_query(builder.select_neighbors_per_entity(left, ranking))


def build_similarity_query(
    source: RatingSource,
    axis: Axis,
    scoring: SimilarityConfig,
    a: sa.BindParameter[Any],
    b: sa.BindParameter[Any],
) -> Query:
    """Build the statement for the (score, overlap) of the entities `a` and `b`."""
    builder = SimilarityQueryBuilder.from_source(source, axis, scoring)
    left, right = (
        builder.filter_vectors(builder.entity == a),
        builder.filter_vectors(builder.entity == b, "right_vectors"),
    )
    return builder.ctes.build_query(select_single_score(builder.score_pairs(left, right), scoring))


def select_single_score(scores: sa.FromClause, scoring: SimilarityConfig) -> Query:
    """Select (score, overlap) as exactly one row, also for a pair that shares no feature."""
    score: Expression = sa.func.max(scores.c.score)
    if scoring.metric.undefined is not None:
        score = sa.func.coalesce(score, double(scoring.metric.undefined))
    overlap = sa.func.coalesce(sa.func.max(scores.c.overlap), 0)
    return sa.select(score.label("score"), overlap.label("overlap"))


def build_matrix_query(
    source: RatingSource, axis: Axis, scoring: SimilarityConfig, ids: tuple[Any, ...]
) -> Query:
    """Build (id, neighbor_id, score, overlap) for the pairs among `ids` that share a feature."""
    builder = SimilarityQueryBuilder.from_source(source, axis, scoring)
    selected_vectors = builder.ctes.add_cte(
        "selected_vectors", sa.select(builder.filter_by_ids(ids)), materialized=True
    )
    return builder.ctes.build_query(
        sa.select(builder.score_pairs(selected_vectors, selected_vectors))
    )
