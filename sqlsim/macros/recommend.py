"""One user's recommendations from a table of item neighbours."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from sqlsim.functions import Expression
from sqlsim.macros import checks, fragments
from sqlsim.macros.macro import REQUIRED, Macro, build_table_reference, define_helper_macro
from sqlsim.macros.metric import DUPLICATE_DEFAULTS, MacroArguments
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import ITEMS
from sqlsim.recommender.aggregation import DOT_PRODUCT_METRIC, convert_distance_to_similarity
from sqlsim.recommender.live import CascadeStage, UserHistory, create_ranker
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.tables.catalog import RESULT_COLUMNS
from sqlsim.tables.statistics import select_popularity_ranks

type ItemPredicate = Callable[[Expression], sa.ColumnElement[bool]]


def convert_to_similarities(
    ctes: CTEBuilder, lists: sa.FromClause, distance: Expression
) -> sa.FromClause:
    score = sa.case((distance, convert_distance_to_similarity(lists.c.score)), else_=lists.c.score)
    ids = {name: fragments.to_exact_id(lists.c[name]) for name in ("id", "neighbor_id")}
    return ctes.add_cte(
        "similarities", select_with_columns(lists, score=score, **ids), materialized=False
    )


def resolve_user(
    ctes: CTEBuilder,
    rows: Any,
    arguments: MacroArguments,
    add_checks: Callable[[Expression], Expression],
) -> tuple[Expression, sa.FromClause]:
    """Return the name of the deduplicated ratings, and a CTE with the validated user id."""
    ratings = fragments.deduplicate_rows(ctes, rows, arguments["duplicates"])
    error_message = add_checks(
        checks.check_arguments(rows, arguments["duplicates"], arguments["k"])
    )
    return ratings, ctes.add_cte(
        "ids", sa.select(fragments.resolve_ids(rows, arguments["id"], False, error_message))
    )


def select_recommendations(
    ctes: CTEBuilder,
    ratings: Query,
    query_ids: sa.FromClause,
    model: RecommenderConfig,
    k: Any,
    is_eligible: ItemPredicate | None = None,
    trend_items: sa.FromClause | None = None,
) -> Query:
    """Select (user_id, item_id, rank, score, support), best first.

    A table of neighbours may have been built with `among` or `exclude`. So the fallback offers
    only the items that it lists as neighbours, and those for which `is_eligible` holds. If the
    table has a trend, `trend_items` has its rows (id, place, trend) of `sqlsim_items`.
    """

    def has_id(id: Expression) -> sa.ColumnElement[bool]:
        return id.in_(sa.select(query_ids))

    rated = ctes.add_cte("ratings", ratings, materialized=False)
    user_ratings = ctes.add_cte(
        "own_ratings", sa.select(rated).where(has_id(rated.c.user_id)), materialized=True
    )
    if model.table is not None:
        popular = ctes.add_cte("popular", select_popularity_ranks(rated))
        predicate: sa.ColumnElement[bool]
        predicate = popular.c.item_id.in_(sa.select(model.table.c.neighbor_id))
        if is_eligible is not None:
            predicate |= is_eligible(popular.c.item_id)
        items = ctes.add_cte("eligible", sa.select(popular).where(predicate))
        if trend_items is not None:
            items = _prefer_trend_items(ctes, items, trend_items)
        model = replace(model, item_statistics=items)
    history, stage = (
        UserHistory(user_ratings, user_ratings, has_id),
        CascadeStage(range(len(model.tiers) + 1)),
    )
    rows = create_ranker(ctes, rated, model, history, RankingConfig(k), stage).select_lists(ctes)
    rows = fragments.force_argument_checks(
        sa.select(*rows.c[RESULT_COLUMNS["recommendations"]]), query_ids
    ).subquery()
    return ctes.build_query(sa.select(rows).order_by(rows.c.rank))


def _prefer_trend_items(
    ctes: CTEBuilder, popular_items: sa.FromClause, trend_items: sa.FromClause
) -> sa.FromClause:
    """Select (item_id, place, trend, key) from `trend_items`, or if it is empty `popular_items`."""
    item_id = popular_items.c.item_id
    stored_rows = sa.select(
        item_id,
        sa.case((item_id.is_not(None), trend_items.c.place)).label("place"),
        trend_items.c.trend,
        trend_items.c.id.label("key"),
    ).outerjoin_from(trend_items, popular_items, trend_items.c.id == sa.cast(item_id, sa.Text))
    has_trend = sa.select(trend_items.c.id).exists()
    live_rows = sa.select(popular_items, sa.null(), sa.null()).where(~has_trend)
    return ctes.add_cte("item_statistics", sa.union_all(stored_rows, live_rows))


@define_helper_macro
def recommend_items(ratings: Any, query_ids: Any, lists: Any, k: Any, distance: Any) -> Query:
    """Σ s·r over the user's items, padded to k with the most rated neighbours, without scores."""
    ctes = fragments.create_cte_builder()
    table: Any = convert_to_similarities(
        ctes, build_table_reference(lists, *RESULT_COLUMNS["neighbors"]), distance
    )
    model = RecommenderConfig(ITEMS, SimilarityConfig(DOT_PRODUCT_METRIC), "sum", table=table)
    return select_recommendations(
        ctes,
        fragments.rename_to_user_item(ratings),
        build_table_reference(query_ids, "entity"),
        model,
        k,
    )


def _build_recommend_query(**arguments: Any) -> Query:
    ctes = fragments.create_cte_builder()
    valid_rows = fragments.select_valid_rows(
        *(arguments[name] for name in ("source", "user", "item", "rating", "rated_at"))
    )
    rows = ctes.add_cte("rows", sa.select(valid_rows), materialized=False)
    add_checks = partial(
        sa.func.coalesce,
        checks.check_columns(arguments["source"], rows),
        checks.check_shadowing(arguments["k"]),
        checks.check_score_direction(arguments["lists"], arguments["distance"]),
    )
    ratings, query_ids = resolve_user(ctes, rows, arguments, add_checks)
    return ctes.build_query(
        sa.select(
            recommend_items(ratings, query_ids, *map(arguments.get, ("lists", "k", "distance")))
        )
    )


RECOMMEND_MACRO = Macro(
    "sqlsim_recommend",
    dict.fromkeys(("source", "user", "item", "rating", "lists", "id"), REQUIRED)
    | {"k": 10, "distance": False, **DUPLICATE_DEFAULTS},
    _build_recommend_query,
)
