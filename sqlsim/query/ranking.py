"""Ranking: filters the scores, orders them and keeps the top k."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError, validate_integer, validate_number
from sqlsim.functions import (
    Expression,
    absolute,
    bytewise,
    double,
    floor,
    greatest,
    kth_largest,
    power,
)
from sqlsim.metrics import Metric
from sqlsim.metrics.gower import GOWER
from sqlsim.query.attributes import (
    ParsedFilter,
    build_attribute_lookup,
    parse_attribute,
    parse_id_set,
    select_ids,
)
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.types import ColumnType

SIGNIFICANT_DIGITS = 9
ROUNDING_MARGIN = 2e-8  # two scores that differ by this fraction do not round to the same
MIN_SCORE_MAGNITUDE = 1e-290  # smaller scores are rounded as this one is
NO_THRESHOLD = -1e307
LOG_ROUNDING_OFFSET = 2.18e-10  # just over log₁₀(10 / 9.999999995)

MAX_HEAP_SIZE = 1024  # beyond this k, finding the k-th best costs more than it saves

ID_FILTERS = ("among", "exclude", "ids")
ATTRIBUTE_RULES = ("same", "different", "per")


@dataclass(frozen=True)
class RankingConfig:
    """Which of the scored entities are returned. `k=None` keeps all."""

    k: Any = 10
    min_score: Any = None  # the worst score that is kept, so for a distance the largest
    among: ParsedFilter | None = None
    exclude: ParsedFilter | None = None
    ids: ParsedFilter | None = None  # the entities that get a list; None means all
    same: ParsedFilter | None = None
    different: ParsedFilter | None = None
    per: ParsedFilter | None = None  # the attribute of `limit_per`
    max_per_value: int = 0  # the count of `limit_per`

    @classmethod
    def parse(cls, metric: Metric, id_type: ColumnType, k: object, **options: Any) -> RankingConfig:
        """Validate `k` and the filter and rule options of a call."""
        min_score, max_distance = options.get("min_score"), options.get("max_distance")
        if min_score is not None and metric.distance:
            raise SqlsimError(
                f"min_score would drop the nearest neighbours under {metric.name}, where smaller "
                "is better. Use max_distance, or a similarity such as euclidean_sqrt."
            )
        match options.get("limit_per"):
            case None:
                per, max_per_value = None, 0
            case (values, count) if values is not None:
                per = parse_attribute("limit_per", values, id_type)
                max_per_value = validate_integer("The count of limit_per", count)
            case _:
                raise SqlsimError("limit_per takes a pair, such as ('products.brand', 2).")
        return cls(
            None if k is None else validate_integer("k", k),
            cls.parse_threshold(metric, None, min_score, max_distance).min_score,
            **{name: parse_id_set(name, options.get(name), id_type) for name in ID_FILTERS},
            **{
                name: parse_attribute(name, options.get(name), id_type)
                for name in ("same", "different")
            },
            per=per,
            max_per_value=max_per_value,
        )

    @property
    def queries(self) -> dict[str, sa.SelectBase]:
        """The filters that are queries. These keys are stored, as the names of their digests."""
        filters = {
            "among": self.among,
            "exclude": self.exclude,
            "ids": self.ids,
            "same": self.same,
            "different": self.different,
            "per": self.per,
        }
        return {key: value for key, value in filters.items() if isinstance(value, sa.SelectBase)}

    @property
    def id_count(self) -> int:
        """The number of listed ids, which is what a cached statement's size depends on."""
        return sum(len(value) for value in vars(self).values() if isinstance(value, tuple))

    @property
    def has_rules(self) -> bool:
        """Whether it has `same`, `different` or `limit_per`, which depend on attributes."""
        return any(getattr(self, name) is not None for name in ATTRIBUTE_RULES)

    def apply_attribute_rules(
        self,
        ctes: CTEBuilder,
        query: Query,
        candidate_column: str,
        build_order: Callable[[sa.FromClause], Sequence[Any]],
        query_id: Expression | str | None,
    ) -> sa.FromClause:
        """Build the rows of `query` that satisfy `same`, `different` and `limit_per`.

        `query_id` is the id whose list it is, or the name of that column. `limit_per` keeps the
        first rows in the order of `build_order`.
        """
        candidates = ctes.add_cte("rule_candidates", query)
        candidate_id, filtered = candidates.c[candidate_column], sa.select(candidates)
        for attribute, compare in ((self.same, operator.eq), (self.different, operator.ne)):
            if attribute is None:
                continue
            if query_id is None:
                raise SqlsimError("same and different need a stored id, which has attributes.")
            entity_id = candidates.c[query_id] if isinstance(query_id, str) else query_id
            entity_value, candidate_value = (
                build_attribute_lookup(ctes, attribute, id, candidate_id.type)
                for id in (entity_id, candidate_id)
            )
            filtered = filtered.where(compare(entity_value, candidate_value))
        if self.per is None:
            return ctes.add_cte("rule_matches", filtered)

        value = build_attribute_lookup(ctes, self.per, candidate_id).label("limit_value")
        with_values = ctes.add_cte("limit_values", filtered.add_columns(value), materialized=True)
        list_key = [with_values.c[query_id]] if isinstance(query_id, str) else []
        value_rank = sa.func.row_number().over(
            partition_by=[*list_key, with_values.c.limit_value], order_by=build_order(with_values)
        )
        ranked = ctes.add_cte(
            "limit_ranks", select_with_columns(with_values, value_rank=value_rank)
        )
        is_within_limit = ranked.c.limit_value.is_(None) | (
            ranked.c.value_rank <= self.max_per_value
        )
        columns = (ranked.c[column.name] for column in candidates.c)
        return ctes.add_cte("rule_matches", sa.select(*columns).where(is_within_limit))

    @classmethod
    def parse_threshold(
        cls, metric: Metric, k: object, min_score: object, max_distance: object
    ) -> RankingConfig:
        """Validate `k` and the threshold: `max_distance` for a distance, or else `min_score`."""
        if metric is GOWER and max_distance is not None:
            if min_score is not None:
                raise SqlsimError("Pass only one of min_score and max_distance.")
            min_score, max_distance = 1 - validate_number("max_distance", max_distance), None
        thresholds = {"min_score": min_score, "max_distance": max_distance}
        name, unsuitable_name = reversed(thresholds) if metric.distance else thresholds
        if thresholds[unsuitable_name] is not None:
            kind = "distance" if metric.distance else "similarity"
            raise SqlsimError(
                f"{metric.name} is a {kind}, so pass {name} in place of {unsuitable_name}."
            )
        threshold = None if thresholds[name] is None else validate_number(name, thresholds[name])
        return cls(None if k is None else validate_integer("k", k), threshold)

    def create_cte_builder(self) -> CTEBuilder:
        """Create a builder whose CTE names hide no table that the filters read."""
        ctes = CTEBuilder()
        for query in self.queries.values():
            ctes.reserve_names(query)
        return ctes

    def build_entity_predicate(self, ctes: CTEBuilder, id: Expression) -> sa.ColumnElement[bool]:
        """Build the condition that `id` is among the entities that get a list."""
        return sa.true() if self.ids is None else id.in_(select_ids(ctes, "ids", self.ids, id.type))

    def build_candidate_predicate(self, ctes: CTEBuilder, id: Expression) -> sa.ColumnElement[bool]:
        """Build the condition that `among` and `exclude` allow `id` to be returned."""
        is_allowed: sa.ColumnElement[bool] = sa.true()
        if self.among is not None:
            is_allowed &= id.in_(select_ids(ctes, "among", self.among, id.type))
        if self.exclude is not None:
            is_allowed &= id.not_in(select_ids(ctes, "excluded", self.exclude, id.type))
        return is_allowed


def round_score(score: Expression, angular: bool) -> Expression:
    """Round `score` for comparison, so that no engine's last digits decide the order."""
    scale: Expression | float = 10.0**SIGNIFICANT_DIGITS
    if not angular:
        # A score that rounds up to a power of ten takes its scale, and so gives the same double.
        magnitude = floor(
            sa.func.log10(greatest(absolute(score), MIN_SCORE_MAGNITUDE)) + LOG_ROUNDING_OFFSET
        )
        scale = power(double(10), SIGNIFICANT_DIGITS - 1 - magnitude)
    # Not round(): the engines round halves differently.
    return floor(score * scale + 0.5) / scale


def is_positive_score(score: Expression, angular: bool) -> sa.ColumnElement[bool]:
    """Build the condition that `score` is positive after rounding."""
    return score >= 0.5 / 10**SIGNIFICANT_DIGITS if angular else score > 0


def subtract_rounding_margin(value: Expression, *, angular: bool = False) -> Expression:
    """Build a value that is lower than every value that rounds to the same as `value`."""
    return value - (
        2e-9 + absolute(value) * ROUNDING_MARGIN if angular else absolute(value) * ROUNDING_MARGIN
    )


def aggregate_kth_largest(value: Expression, k: Any) -> Expression:
    """Build an aggregate of the k-th largest value. It is NULL if k exceeds `MAX_HEAP_SIZE`."""
    is_small = isinstance(k, int) and k <= MAX_HEAP_SIZE
    return kth_largest(value, k) if is_small else sa.func.max(double(sa.null()))


def filter_by_kth_score(
    ctes: CTEBuilder,
    rows: sa.FromClause,
    keys: Sequence[str],
    value: Expression,
    k: Any,
    angular: bool,
) -> Query:
    """Select the rows that may be among their group's k largest, far cheaper than a window can."""
    if not isinstance(k, int) or k > MAX_HEAP_SIZE:
        return sa.select(rows)
    group = [rows.c[key] for key in keys]
    threshold = sa.func.coalesce(
        subtract_rounding_margin(aggregate_kth_largest(value, k), angular=angular), NO_THRESHOLD
    )
    thresholds = ctes.add_cte(
        "thresholds", sa.select(*group, threshold.label("threshold")).group_by(*group)
    )
    same_group = sa.and_(*(thresholds.c[key] == rows.c[key] for key in keys))
    return (
        sa.select(rows)
        .join_from(rows, thresholds, same_group)
        .where(value >= thresholds.c.threshold)
    )


def build_sort_keys(
    metric: Metric, score: Expression, overlap: Expression, id: Expression
) -> list[Any]:
    """Build the order of a list: best rounded score, then larger overlap, then smaller id."""
    key = round_score(score, metric.angular)
    return [key if metric.distance else key.desc(), overlap.desc(), bytewise(id)]


def build_score_predicate(
    metric: Metric, score: Expression, min_score: Any
) -> sa.ColumnElement[bool]:
    """Build the condition that `score` is defined, and after rounding no worse than `min_score`."""
    if min_score is None:
        return score.is_not(None)
    rounded_score, threshold = (
        round_score(value, metric.angular) for value in (score, double(min_score))
    )
    return score.is_not(None) & (
        rounded_score <= threshold if metric.distance else rounded_score >= threshold
    )


def select_top_k(
    ctes: CTEBuilder,
    scores: sa.FromClause,
    metric: Metric,
    ranking: RankingConfig,
    query_id: Expression | None,
) -> Query:
    """Select one entity's top k as (id, score, overlap). A profile has no `query_id`."""

    def build_order(rows: sa.FromClause) -> list[Any]:
        return build_sort_keys(metric, rows.c.score, rows.c.overlap, rows.c.neighbor_id)

    meets_threshold = build_score_predicate(metric, scores.c.score, ranking.min_score)
    query = sa.select(scores).where(meets_threshold)
    if query_id is not None:
        query = query.where(scores.c.neighbor_id != query_id)
    if ranking.has_rules:
        scores = ranking.apply_attribute_rules(ctes, query, "neighbor_id", build_order, query_id)
        query = sa.select(scores)
    columns = scores.c.neighbor_id.label("id"), scores.c.score, scores.c.overlap
    return query.with_only_columns(*columns).order_by(*build_order(scores)).limit(ranking.k)


def select_top_k_per_entity(
    ctes: CTEBuilder,
    scores: sa.FromClause,
    metric: Metric,
    ranking: RankingConfig,
    tiebreak: str | None = None,
    column_names: Sequence[str] = ("id", "neighbor_id", "overlap"),
) -> Query:
    """Select (id, neighbor_id, rank, score, overlap): each entity's top k, in no order.

    `column_names` renames three of those. If `scores` has a `tier`, that is sorted before the
    score, which may then be NULL. The column `tiebreak` is the last key, in place of the id.
    """
    id_name, neighbor_name, overlap_name = column_names
    tier_names = ["tier"] if "tier" in scores.c else []

    def build_order(rows: sa.FromClause) -> list[Any]:
        last_key = rows.c[tiebreak or neighbor_name]
        sort_keys = build_sort_keys(metric, rows.c.score, rows.c[overlap_name], last_key)
        return [*(rows.c[name] for name in tier_names), *sort_keys]

    query = sa.select(scores)
    if not tier_names:
        query = query.where(build_score_predicate(metric, scores.c.score, ranking.min_score))
    if ranking.has_rules:
        scores = ranking.apply_attribute_rules(ctes, query, neighbor_name, build_order, id_name)
        query = sa.select(scores)
    rank = sa.func.row_number().over(partition_by=scores.c[id_name], order_by=build_order(scores))
    columns = (
        *scores.c[id_name, neighbor_name],
        rank.label("rank"),
        *scores.c["score", overlap_name, *tier_names],
    )
    ranked = ctes.add_cte("ranked", query.with_only_columns(*columns))
    query = sa.select(ranked)
    return query if ranking.k is None else query.where(ranked.c.rank <= ranking.k)


def select_top_k_with_threshold(
    ctes: CTEBuilder, scores: sa.FromClause, metric: Metric, ranking: RankingConfig
) -> Query:
    """Select as `select_top_k_per_entity` does, but first drop the rows below each k-th score."""
    if isinstance(ranking.k, int) and not ranking.has_rules:
        rows = ctes.add_cte("all_scores", sa.select(scores), materialized=True)
        sort_score = -rows.c.score if metric.distance else rows.c.score
        scores = ctes.add_cte(
            "top_candidates",
            filter_by_kth_score(ctes, rows, ["id"], sort_score, ranking.k, metric.angular),
        )
    return select_top_k_per_entity(ctes, scores, metric, ranking)
