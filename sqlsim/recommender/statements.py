"""The complete statements of live calls: one user's list, its reasons, and a few predictions."""

from typing import Any

import sqlalchemy as sa

from sqlsim.functions import Expression, absolute, bytewise, ratio
from sqlsim.query.cte import Query, select_with_columns
from sqlsim.query.pairs import QUERY_ENTITY_ID
from sqlsim.query.ranking import RankingConfig, round_score
from sqlsim.query.source import RatingSource
from sqlsim.recommender import aggregation, live
from sqlsim.recommender.live import (
    CascadeStage,
    RecommendationQueryBuilder,
    UserHistory,
    UserParameter,
)
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.recommender.trend_factors import TrendFactors, apply_trend


def build_list_query(
    source: RatingSource,
    model: RecommenderConfig,
    ranking: RankingConfig,
    user: UserParameter,
    stage: CascadeStage,
    *,
    is_profile: bool,
) -> Query:
    """Build the statement for `stage` of one user's list: (id, score, support, tier) in order."""
    ctes, ratings = live.start_statement(source, model, ranking)
    history = live.build_history(ctes, source, ratings, model, user, is_profile=is_profile)
    ranker = live.create_ranker(ctes, ratings, model, history, ranking, stage)
    return ctes.build_query(ranker.select_user_list(ctes))


def build_history_query(
    source: RatingSource, model: RecommenderConfig, user: UserParameter, *, is_profile: bool
) -> Query:
    """Select the ids of the items whose ratings by `user` contribute."""
    ctes, ratings = live.start_statement(source, model, RankingConfig())
    history = live.build_history(ctes, source, ratings, model, user, is_profile=is_profile)
    return ctes.build_query(sa.select(history.ratings.c.item_id))


def build_join_count_query(
    source: RatingSource,
    model: RecommenderConfig,
    user: UserParameter,
    limit: int,
    *,
    is_profile: bool,
) -> Query:
    """Count, up to `limit`, the rows of the join: user's item → its rater → that rater's item."""
    ctes, ratings = live.start_statement(source, model, RankingConfig())
    history = live.build_history(ctes, source, ratings, model, user, is_profile=is_profile)
    left, right = source.select_rows().subquery(), source.select_rows().subquery()
    joined_rows = (
        sa.select(left.c.user_id)
        .join_from(left, right, left.c.user_id == right.c.user_id)
        .where(left.c.item_id.in_(sa.select(history.ratings.c.item_id)))
        .limit(limit)
    )
    return ctes.build_query(sa.select(sa.func.count()).select_from(joined_rows.subquery()))


def build_reasons_query(
    source: RatingSource,
    model: RecommenderConfig,
    item_ids: tuple[object, ...],
    user: UserParameter,
    *,
    is_profile: bool,
) -> Query:
    """Select (item_id, contributor_id, similarity, rating, share), the largest share first."""
    ranking = RankingConfig(among=item_ids)
    builder = RecommendationQueryBuilder.from_source(
        source, model, ranking, user, is_profile=is_profile
    )
    ctes, deviations = builder.ctes, builder.deviations
    contributions = builder.join_contributions(ranking)
    contributor_id, feature = model.axis.get_columns(deviations)
    is_same_rating = sa.and_(
        contributor_id == contributions.c.contributor_id,
        feature == contributions.c[model.axis.feature],
    )
    term = aggregation.build_contribution(contributions)
    absolute_total = sa.func.sum(absolute(term)).over(partition_by=contributions.c.item_id)
    share = sa.func.coalesce(ratio(term, absolute_total), 0.0)
    query = (
        select_with_columns(contributions, rating=deviations.c.rating, share=share)
        .join_from(contributions, deviations, is_same_rating)
        .where(ranking.build_candidate_predicate(ctes, contributions.c.item_id))
    )
    reasons = ctes.add_cte("reasons", query)
    if model.method == "sum":  # so that Σ similarity·rating is still the score
        factors = TrendFactors.from_model(ctes, builder.ratings, model)
        reasons = apply_trend(ctes, reasons, factors, "similarity")
    query = sa.select(*reasons.c["item_id", "contributor_id", "similarity", "rating", "share"])
    rounded_share = round_score(reasons.c.share, angular=True)
    return ctes.build_query(
        query.order_by(rounded_share.desc(), bytewise(reasons.c.contributor_id))
    )


def build_prediction_query(
    source: RatingSource,
    model: RecommenderConfig,
    user: UserParameter,
    item_id: Expression,
    *,
    is_profile: bool,
    clip: bool,
) -> Query:
    """Select one row of (score, support): the rating that `user` would give `item_id`."""
    builder = RecommendationQueryBuilder.from_source(
        source, model, RankingConfig(), user, is_profile=is_profile
    )
    user_id = QUERY_ENTITY_ID if is_profile else _coerce_parameter(user, source.user)
    item_id = _coerce_parameter(item_id, source.item)
    pair = builder.ctes.add_cte(
        "pair", sa.select(user_id.label("user_id"), item_id.label("item_id"))
    )
    query = builder.select_predictions(pair, clip=clip)
    return builder.ctes.build_query(
        query.with_only_columns(*query.selected_columns["score", "support"])
    )


def _coerce_parameter(parameter: Expression, column: Expression) -> Expression:
    """Give `parameter` the type of `column` without a CAST, which would corrupt text in SQLite."""
    return sa.func.coalesce(parameter, sa.cast(sa.null(), column.type), type_=column.type)


def build_many_predictions_query(
    source: RatingSource, model: RecommenderConfig, json_pairs: sa.BindParameter[str], *, clip: bool
) -> Query:
    """Select (score, support) for each row (position, user_id, item_id) of `json_pairs`."""
    ctes, ratings = live.start_statement(source, model, RankingConfig())
    pairs = ctes.add_json_rows("requested_pairs", get_pair_column_types(source), json_pairs)

    def has_id(user_id: Expression) -> sa.ColumnElement[bool]:
        return user_id.in_(sa.select(pairs.c.user_id))

    user_ratings = ctes.add_cte(
        "user_ratings", sa.select(ratings).where(has_id(ratings.c.user_id)), materialized=True
    )
    history = UserHistory(user_ratings, user_ratings, has_id)
    builder = RecommendationQueryBuilder(ctes, ratings, model, history)
    return ctes.build_query(sort_by_position(builder.select_predictions(pairs, clip=clip)))


def get_pair_column_types(source: RatingSource) -> dict[str, sa.types.TypeEngine[Any]]:
    """Return the columns of a list of requested pairs. `position` is the index in that list."""
    return {"position": sa.Integer(), "user_id": source.user.type, "item_id": source.item.type}


def sort_by_position(predictions: Query) -> Query:
    """Select the (score, support) of `predictions` in the order of the requested pairs."""
    columns = predictions.selected_columns
    return predictions.with_only_columns(columns.score, columns.support).order_by(columns.position)
