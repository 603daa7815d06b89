"""The CTEs that all metrics share, each as a macro that takes its input CTEs by name."""

from functools import cache
from typing import Any

import sqlalchemy as sa

from sqlsim import functions
from sqlsim.functions import Expression, is_present, to_number
from sqlsim.macros.macro import (
    MACRO_PREFIX,
    REQUIRED,
    Macro,
    build_table_reference,
    define_helper_macro,
)
from sqlsim.query import biases, pairs, ranking
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.source import DUPLICATE_AGGREGATES, ITEMS, USERS, Axis, is_valid_rating
from sqlsim.query.types import ColumnType

ENTITY_AXIS = Axis("entities", "entity", "feature")
RATING_COLUMNS = ("entity", "feature", "rating")
SOURCE_COLUMNS = (*RATING_COLUMNS, "rated_at")
SCORE_COLUMNS = ("id", "neighbor_id", "score", "overlap")


# The CTE that calls `resolve_ids`.
QUERY_IDS = sa.table(f"{MACRO_PREFIX}ids", sa.column("entity"))


def create_cte_builder() -> CTEBuilder:
    return CTEBuilder(MACRO_PREFIX)


@define_helper_macro
def is_id(value: Expression) -> Expression:
    return is_present(sa.column(value.name))


@define_helper_macro
def to_exact_id(value: Expression) -> Expression:
    """Give a text id the binary collation, and leave an id of any other type unchanged."""
    text = sa.cast(sa.null(), ColumnType("VARCHAR", str))
    bits = sa.cast(sa.null(), ColumnType("BIT", object))
    # COLLATE rejects other types, and DuckDB skips a replacement of VARCHAR by VARCHAR. So the
    # target type is derived on a NULL, by way of a type that no id has.
    template = sa.func.replace_type(sa.func.cast_to_type(sa.null(), value), text, bits)
    return sa.func.cast_to_type(value, sa.func.replace_type(template, bits, text.collate("binary")))


@define_helper_macro
def select_valid_rows(source: Any, entities: Any, features: Any, ratings: Any, times: Any) -> Query:
    """The rows that have two ids and a finite rating."""
    named_columns = zip(
        (to_exact_id(entities), to_exact_id(features), to_number(ratings), times),
        SOURCE_COLUMNS,
        strict=True,
    )
    columns = (
        sa.select(*(column.label(name) for column, name in named_columns))
        .select_from(build_table_reference(source))
        .subquery()
        .c
    )
    return sa.select(*columns).where(
        is_id(columns.entity), is_id(columns.feature), is_valid_rating(columns.rating)
    )


@define_helper_macro
def net_sum(term: Expression) -> Expression:
    return functions.net_sum(term)


@define_helper_macro
def merge_duplicates(valid_rows: Expression, duplicates: Expression) -> Query:
    """One row for each pair. Under 'last', rows that share the latest time are averaged."""
    columns = build_table_reference(valid_rows, *SOURCE_COLUMNS).c
    variants = DUPLICATE_AGGREGATES | {"sum": net_sum}
    mean = variants.pop("mean")(columns.rating)
    rating = sa.case(
        {n: aggregate(columns.rating) for n, aggregate in variants.items()},
        value=duplicates,
        else_=mean,
    )
    time = sa.func.max(columns.rated_at).label("rated_at")
    grouped = sa.select(columns.entity, columns.feature, rating.label("rating"), time)
    columns = (
        grouped.group_by(
            columns.entity, columns.feature, sa.case((duplicates == "last", columns.rated_at))
        )
        .subquery()
        .c
    )
    latest = sa.func.arg_max_nulls_last(columns.rating, columns.rated_at).label("rating")
    time = sa.func.max(columns.rated_at).label("rated_at")
    return sa.select(columns.entity, columns.feature, latest, time).group_by(
        columns.entity, columns.feature
    )


def deduplicate_rows(ctes: CTEBuilder, rows: sa.FromClause, duplicates: Expression) -> Expression:
    """Return the name of the CTE without duplicates. DuckDB plans only the CTE that is read."""
    merged = ctes.add_cte(
        "merged", sa.select(merge_duplicates(rows, duplicates)), materialized=True
    )
    is_valid = duplicates.in_(["none", "error"])
    return sa.case((is_valid, rows.description), else_=merged.description)


@define_helper_macro
def resolve_ids(
    valid_rows: Expression, id: Expression, all_ids: Expression, error_message: Expression
) -> Query:
    """The stored form of `id`, or all ids. Every query reads it, so it raises `error_message`."""
    arguments = sa.select(id.label("query_id"), error_message.label("message")).subquery()
    entity, (query_id, message) = build_table_reference(valid_rows, "entity").c.entity, arguments.c
    cast = sa.func.TRY(sa.func.cast_to_type(query_id, entity))
    # The cast alone would take '007' and 6.5 for 7.
    texts = [sa.func.lower(sa.cast(value, sa.Text)) for value in (entity, query_id)]
    is_equal = to_number(entity).is_not_distinct_from(to_number(query_id))
    is_exact = sa.func.IF(sa.func.typeof(query_id) == "VARCHAR", texts[0] == texts[1], is_equal)
    is_requested = sa.or_(to_boolean(all_ids), (entity == cast) & is_exact)
    ids = sa.select(sa.func.list(entity.distinct()).label("ids")).where(is_requested)
    matches = ids.correlate(arguments).lateral()
    unknown = sa.func.format("Unknown id '{}'. Check it, and the source.", query_id)
    is_valid = message.is_(None) & (query_id.is_(None) | matches.c.ids.is_not(None))
    checked = sa.func.IF(is_valid, matches.c.ids, sa.func.error(sa.func.coalesce(message, unknown)))
    return sa.select(sa.func.unnest(checked).label("entity")).select_from(arguments, matches)


def force_argument_checks(query: Query, query_ids: sa.FromClause) -> sa.CompoundSelect[Any]:
    """Make `query` read `query_ids`, so that errors surface even if it provably has no rows."""
    ids, names = ("id", "neighbor_id", "user_id"), query.selected_columns.keys()
    empty_query = sa.select(
        *(query_ids.c.entity.label(name) if name in ids else sa.null() for name in names)
    )
    return sa.union_all(query, empty_query.where(query_ids.c.entity.is_(None)))


def to_boolean(parameter: Expression) -> sa.ColumnElement[bool]:
    """Reference a macro parameter as a boolean."""
    return sa.column(parameter.name, sa.Boolean)


@define_helper_macro
def join_features(vectors: Expression, query_ids: Expression, is_triangular: Expression) -> Query:
    """The self-join: a row for each feature that two entities share. `is_triangular` halves it."""
    rows = build_table_reference(vectors, "entity", "feature", "value")

    def build_pair_predicate(a: Expression, b: Expression) -> sa.ColumnElement[bool]:
        # Through coalesce, or DuckDB makes it a part of the join, which is slower.
        is_first = sa.func.IF(is_triangular, sa.func.coalesce(a < b, False), True)
        return a.in_(sa.select(build_table_reference(query_ids, "entity"))) & is_first

    return pairs.join_on_feature(rows, rows, build_pair_predicate)


@define_helper_macro
def adjust_score(
    raw: Expression,
    n: Expression,
    min_overlap: Any = 1,
    shrinkage: Any = 0,
    low: Any = "-inf",
    high: Any = "inf",
    noise: Any = 0,
    lost: Any = 0,
) -> Expression:
    """A formula's value within its range and after shrinkage, or NULL where there is none."""
    limits = pairs.ScoreAdjustment(min_overlap, 1, low, high, noise, shrinkage, lost)
    return limits.apply_to(raw, n)


@cache
def get_rounding_macro(angular: bool) -> Macro:
    return Macro(
        f"{MACRO_PREFIX}round_{'decimals' if angular else 'digits'}",
        {"score": REQUIRED},
        lambda score: ranking.round_score(score, angular),
        "A score as it is compared, so that rounding errors never decide the order.",
    )


@define_helper_macro
def select_top_k(
    scores: Any, query_ids: Any, is_triangular: Any, k: Any, min_sort_score: Any
) -> sa.CompoundSelect[Any]:
    """Each entity's top k: by sort_score, then larger overlap, then smaller id."""
    score_columns = build_table_reference(scores, *SCORE_COLUMNS, "sort_score").c
    variants = sa.func.unnest(sa.func.IF(is_triangular, sa.func.range(2), sa.func.range(1)))
    is_reversed = variants.table_valued("is_reversed").render_derived("directions").c.is_reversed
    pair_ids = score_columns.id, score_columns.neighbor_id
    id, other = (sa.func.IF(is_reversed, b, a) for a, b in (pair_ids, pair_ids[::-1]))
    # With one key, DuckDB keeps a heap for each entity, and sorts nothing.
    sort_key = sa.func.row(-score_columns.sort_score, -score_columns.overlap, other)
    rank = sa.func.row_number().over(partition_by=id, order_by=sort_key).label("rank")
    query = sa.select(
        id.label("id"), other.label("neighbor_id"), rank, score_columns.score, score_columns.overlap
    )
    passes_threshold = score_columns.sort_score >= sa.func.coalesce(
        min_sort_score, -pairs.MAX_FINITE_DOUBLE
    )
    score_columns = (
        query.where(score_columns.id != score_columns.neighbor_id, passes_threshold).subquery().c
    )
    top_k = force_argument_checks(
        sa.select(*score_columns).where(score_columns.rank <= k),
        build_table_reference(query_ids, "entity"),
    )
    return top_k.order_by(top_k.selected_columns.id, top_k.selected_columns.rank)


@cache
def _get_fit_macro(axis: Axis) -> Macro:
    """Return the macro for one round of fitting the biases of `axis`."""

    def build(ratings: Expression, others: Expression) -> Query:
        rows = build_table_reference(ratings, "user_id", "item_id", "rating")
        return biases.select_fitted_biases(
            rows, axis, build_table_reference(others, "id", "bias", "mean")
        )

    parameters = dict.fromkeys(("ratings", "others"), REQUIRED)
    return Macro(f"{MACRO_PREFIX}fit_{axis.name}", parameters, build)


class _MacroBiasModel(biases.BiasModel):
    """Emits each round after the first as one macro call."""

    def fit_axis(self, ratings: sa.FromClause, axis: Axis) -> sa.FromClause:
        if (others := self._last_round_inputs[axis]) is None:
            return super().fit_axis(ratings, axis)
        return self._ctes.add_cte(axis.name, sa.select(_get_fit_macro(axis)(ratings, others)))


@define_helper_macro
def select_residuals(source: Expression, users: Expression, items: Expression) -> Query:
    """Each rating minus the mean and both biases, which ten alternating rounds fit from zero."""
    ctes, table = create_cte_builder(), build_table_reference(source, "rating")
    input_ratings = sa.select(users.label("user_id"), items.label("item_id"), table.c.rating)
    ratings = ctes.add_cte("input_ratings", input_ratings)
    return ctes.build_query(sa.select(_MacroBiasModel(ctes, ratings).build_residuals(ratings)))


def build_residuals(ctes: CTEBuilder, ratings: Expression, side: Expression) -> sa.FromClause:
    """Users and items are fitted differently, so `side` says which the entities are."""
    names = {}
    for axis in (USERS, ITEMS):
        columns = [sa.column(name, sa.Text) for name in RATING_COLUMNS[:2]]
        columns = select_residuals(ratings, *(columns if axis is USERS else reversed(columns))).c
        entity, feature = (
            columns[axis.entity].label("entity"),
            columns[axis.feature].label("feature"),
        )
        cte = ctes.add_cte(
            f"by_{axis.name}", sa.select(entity, feature, columns.rating), materialized=True
        )
        names[axis] = cte.description
    return build_table_reference(
        sa.case((side == "users", names[USERS]), else_=names[ITEMS]), *RATING_COLUMNS
    )


def rename_to_user_item(ratings: Expression) -> Query:
    columns = build_table_reference(ratings, *RATING_COLUMNS).c
    return sa.select(
        columns.entity.label("user_id"), columns.feature.label("item_id"), columns.rating
    )
