"""The recommender's CTEs: scores → similarities → contributions → aggregates → predictions.

The *target* is the entity that is scored. A *contributor* is a neighbour of the target, and its
*contribution* is its similarity times the deviation of its rating from the baseline. These CTEs
are the same whether the scores are live, stored or those of a block.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from sqlsim.functions import Expression, greatest, least, net_sum, ratio
from sqlsim.metrics import find_metric
from sqlsim.query import decay
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import build_sort_keys, filter_by_kth_score, is_positive_score
from sqlsim.query.source import ITEMS, collate_id
from sqlsim.recommender.baseline import BaselinePredictor
from sqlsim.recommender.model import RecommenderConfig

PAIR_COLUMNS = ("user_id", "item_id")
# Recommendations sort as this metric does: descending, on nine significant digits.
DOT_PRODUCT_METRIC = find_metric("dot")
MIN_CONTRIBUTION_WEIGHT = 1e-290  # a smaller decayed similarity may underflow


def is_same_pair(
    left: sa.FromClause, right: sa.FromClause, keys: Sequence[str] = PAIR_COLUMNS
) -> sa.ColumnElement[bool]:
    """Test whether `left` and `right` are equal in the columns `keys`."""
    return sa.and_(*(left.c[key] == right.c[key] for key in keys))


def is_pair_absent(rows: sa.FromClause, other_rows: sa.FromClause) -> sa.ColumnElement[bool]:
    """Test whether the (user_id, item_id) of a row of `rows` is missing from `other_rows`."""
    return ~sa.exists().where(is_same_pair(other_rows, rows)).correlate(rows)


def select_distinct_pairs(pairs: sa.FromClause) -> Query:
    """Select each (user_id, item_id) once, omitting those with an unknown (NULL) id."""
    ids = pairs.c[PAIR_COLUMNS]
    return sa.select(*ids).where(*(id.is_not(None) for id in ids)).distinct()


def convert_distance_to_similarity(distance: Expression) -> Expression:
    """Build 1 / (1 + `distance`)."""
    return ratio(1, 1 + distance)


def select_similarities(
    ctes: CTEBuilder, scores: sa.FromClause, model: RecommenderConfig
) -> sa.FromClause:
    """Select (target_id, contributor_id, similarity, overlap) for the positive `scores`.

    By items, a score's `id` is the rated item and its `neighbor_id` the target. A distance d
    becomes the similarity 1 / (1 + d).
    """
    metric = model.similarity_metric
    id, neighbor_id = collate_id(scores.c.id), collate_id(scores.c.neighbor_id)
    target_id, contributor_id = (neighbor_id, id) if model.axis is ITEMS else (id, neighbor_id)
    score = sa.type_coerce(scores.c.score, sa.Double)  # a stored table types it as an id column
    similarity = convert_distance_to_similarity(score) if metric.distance else score
    query = sa.select(
        target_id.label("target_id"),
        contributor_id.label("contributor_id"),
        similarity.label("similarity"),
        scores.c.overlap,
    ).where(is_positive_score(similarity, metric.angular))
    if model.limits_neighbors:
        query = query.where(scores.c.rank <= model.neighbors)
    return ctes.add_cte("positive_similarities", query, materialized=False)


def select_self_similarities(
    ctes: CTEBuilder, neighbors: sa.FromClause, model: RecommenderConfig
) -> sa.FromClause:
    """Select each item's similarity to itself, defined as its score with its nearest neighbour."""
    query = select_with_columns(neighbors, neighbor_id=neighbors.c.id).where(
        neighbors.c.rank == 1, model.is_eligible(collate_id(neighbors.c.id))
    )
    return select_similarities(ctes, ctes.add_cte("self_scores", query, materialized=False), model)


def add_recency_weights(
    ctes: CTEBuilder, deviations: sa.FromClause, model: RecommenderConfig
) -> sa.FromClause:
    """Under `half_life`, add to `deviations` the `recency` that multiplies each contribution.

    By items, a user's own ratings contribute, and their age counts from that user's newest.
    """
    half_life = model.scoring.half_life
    if half_life is None:
        return deviations
    group_keys = ["user_id"] if model.axis is ITEMS else []
    time_range = decay.build_time_range(ctes, deviations, *group_keys)
    ages = ctes.add_cte(
        "deviation_ages", decay.add_age_column(deviations, time_range), materialized=False
    )
    query = select_with_columns(ages, recency=decay.build_decay_weight(ages.c.age, half_life))
    return ctes.add_cte("decayed_deviations", query, materialized=False)


def join_contributions(
    ctes: CTEBuilder,
    similarity_tables: Sequence[sa.FromClause],
    deviations: sa.FromClause,
    model: RecommenderConfig,
    requested_pairs: sa.FromClause | None = None,
) -> sa.FromClause:
    """Select (user_id, item_id, contributor_id, similarity, overlap, deviation) to aggregate.

    `requested_pairs`, which must be distinct, limits the result to those (user_id, item_id).
    """
    queries = [
        _join_deviations(similarities, deviations, model, requested_pairs)
        for similarities in similarity_tables
    ]
    query = sa.union_all(*queries) if len(queries) > 1 else queries[0]
    if not model.limits_contributions:
        return ctes.add_cte("contributions", query)
    contributions = ctes.add_cte("all_contributions", query, materialized=True)
    return _select_top_contributions(ctes, contributions, model)


def _join_deviations(
    similarities: sa.FromClause,
    deviations: sa.FromClause,
    model: RecommenderConfig,
    requested_pairs: sa.FromClause | None,
) -> Query:
    """Join each similarity to the rating deviations of its contributor."""
    axis = model.axis
    contributor_id, feature = axis.get_columns(deviations)
    rows, condition = deviations, similarities.c.contributor_id == contributor_id
    if requested_pairs is not None:
        rows = rows.join(requested_pairs, requested_pairs.c[axis.feature] == feature)
        condition &= similarities.c.target_id == requested_pairs.c[axis.entity]
    pair = {axis.entity: similarities.c.target_id, axis.feature: feature}
    query = sa.select(
        *(pair[name].label(name) for name in PAIR_COLUMNS),
        *similarities.c["contributor_id", "similarity", "overlap"],
        deviations.c.deviation,
    ).select_from(rows.join(similarities, condition))
    if "recency" in deviations.c:
        similarity, recency = similarities.c.similarity, deviations.c.recency
        query = query.add_columns((similarity * recency).label("weight"))
        query = query.where(similarity > ratio(MIN_CONTRIBUTION_WEIGHT, recency))
    return query


def _select_top_contributions(
    ctes: CTEBuilder, contributions: sa.FromClause, model: RecommenderConfig
) -> sa.FromClause:
    """Keep each pair's `model.neighbors` most similar contributors. Only ties are sorted."""
    metric, k = model.scoring.metric, model.neighbors
    query = filter_by_kth_score(
        ctes, contributions, PAIR_COLUMNS, contributions.c.similarity, k, metric.angular
    )
    candidates = ctes.add_cte("candidate_contributions", query, materialized=True)
    pair = candidates.c[PAIR_COLUMNS]
    query = sa.select(*pair).group_by(*pair).having(sa.func.count() > k)
    tied_pairs = ctes.add_cte("tied_pairs", query, materialized=True)

    sort_keys = build_sort_keys(
        DOT_PRODUCT_METRIC if metric.distance else metric,
        *candidates.c["similarity", "overlap", "contributor_id"],
    )
    rank = sa.func.row_number().over(partition_by=pair, order_by=sort_keys)
    query = select_with_columns(candidates, rank=rank).join_from(
        candidates, tied_pairs, is_same_pair(candidates, tied_pairs)
    )
    ranked = ctes.add_cte("ranked_contributions", query)
    untied_rows = sa.select(candidates).where(is_pair_absent(candidates, tied_pairs))
    tied_rows = sa.select(*ranked.c[*candidates.c.keys()]).where(ranked.c.rank <= k)
    return ctes.add_cte("contributions", sa.union_all(untied_rows, tied_rows))


def _get_weight(contributions: sa.FromClause) -> Expression:
    """Return the similarity column, or under `half_life` the decayed similarity."""
    return contributions.c["weight" if "weight" in contributions.c else "similarity"]


def build_contribution(contributions: sa.FromClause) -> Expression:
    """Build one row's term of the score: its weight times its deviation."""
    return _get_weight(contributions) * contributions.c.deviation


def aggregate_contributions(
    contributions: sa.FromClause, model: RecommenderConfig, *, signed: bool = True
) -> Query:
    """Select (user_id, item_id, score, support), where the score lacks the baseline.

    Pass `signed=False` if no deviation is negative, which skips the check for cancellation.
    """
    term = build_contribution(contributions)
    score = net_sum(term) if signed else sa.func.sum(term, type_=sa.Double)
    if model.method != "sum":
        score = ratio(score, sa.func.sum(_get_weight(contributions)) + model.damping)
    # The feature comes first so that a block's groups are filled in the order they are stored.
    feature, entity = model.axis.opposite.get_columns(contributions)
    return sa.select(
        *contributions.c[PAIR_COLUMNS], score.label("score"), sa.func.count().label("support")
    ).group_by(feature, entity)


def select_predictions(
    ctes: CTEBuilder,
    pairs: sa.FromClause,
    aggregates: sa.FromClause,
    baseline: BaselinePredictor,
    rating_range: Query | None,
) -> Query:
    """Select `pairs` with a score and its support, clipped to any `rating_range` (low, high)."""
    support = sa.func.coalesce(aggregates.c.support, 0)
    query = select_with_columns(pairs, score=aggregates.c.score, support=support).outerjoin_from(
        pairs, aggregates, is_same_pair(pairs, aggregates)
    )
    pair_aggregates = ctes.add_cte("pair_aggregates", query)
    predictions = ctes.add_cte("predictions", baseline.add_baseline(pair_aggregates))
    if rating_range is None:
        return sa.select(predictions)
    limits = ctes.add_cte("rating_range", rating_range, materialized=True)
    clipped_score = least(greatest(predictions.c.score, limits.c.low), limits.c.high)
    score = sa.case((predictions.c.score.is_not(None), clipped_score))
    return select_with_columns(predictions, score=score).join_from(predictions, limits, sa.true())
