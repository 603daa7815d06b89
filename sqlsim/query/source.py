"""The pipeline's source: any relation as (user_id, item_id, rating), without duplicate pairs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.choices import DuplicatePolicy
from sqlsim.errors import SqlsimError, get_literal_values, validate_number
from sqlsim.functions import (
    Expression,
    Portable,
    double,
    epoch_seconds,
    exact,
    is_present,
    net_sum,
    rewrite,
    to_number,
    to_seconds,
)
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.attributes import select_ids
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.types import ColumnType

type RatingMap = Mapping[str, float | None]

DUPLICATE_POLICIES = get_literal_values(DuplicatePolicy)
DUPLICATE_AGGREGATES: dict[str, Callable[[Expression], Expression]] = {
    "mean": sa.func.avg,
    "sum": net_sum,
    "max": sa.func.max,
}

# Beyond this a rating's square overflows. The test also keeps out NULL, NaN and infinity.
MAX_RATING_MAGNITUDE = 1e150
MIN_RATING_MAGNITUDE = 1e-150  # below this its square vanishes
NUMERIC_TYPES = (int, float, Decimal)

UNIX_EPOCH_JULIAN_DAY = 2440587.5
JULIAN_DAY_RANGE = (2415020.5, 2488069.5)  # the years 1900 to 2099


class number_to_seconds(Portable):
    """A numeric time column as seconds since 1970."""


rewrite(number_to_seconds)(lambda time: epoch_seconds(double(time)))


class Axis(NamedTuple):
    """The names of the column whose ids are compared, and of the column of their features."""

    name: str
    entity: str
    feature: str

    @property
    def noun(self) -> str:
        return self.name[:-1]

    @property
    def opposite(self) -> Axis:
        return {USERS: ITEMS, ITEMS: USERS, RECORDS: FEATURES, FEATURES: RECORDS}[self]

    def __reduce__(self) -> str:
        return self.name.upper()  # by its name here, since axes are compared by identity

    def get_columns(self, ratings: sa.FromClause) -> tuple[Expression, Expression]:
        return ratings.c[self.entity], ratings.c[self.feature]


USERS = Axis("users", "user_id", "item_id")
ITEMS = Axis("items", "item_id", "user_id")
AXES = {axis.name: axis for axis in (USERS, ITEMS)}

# The pipeline reads records through the same columns: item_id is the entity, user_id the feature.
RECORDS = Axis("records", "item_id", "user_id")
FEATURES = Axis("features", "user_id", "item_id")


@dataclass(frozen=True, eq=False)
class RatingSource:
    """Where the ratings are. The columns belong to `relation` and carry a `ColumnType`."""

    relation: sa.FromClause
    user: Expression
    item: Expression
    rating: Expression | None = None
    time: Expression | None = None
    duplicates: str = "none"
    conditions: tuple[sa.ColumnElement[bool], ...] = ()  # further predicates for a usable row
    users_with_duplicates: tuple[Any, ...] | None = None  # None if they are not known
    values: RatingMap | None = None  # for a rating column of words
    arrays: sa.FromClause | None = None  # the items as (entity, vector), where they are stored so

    def get_id_column(self, axis: Axis) -> Expression:
        return self.user if axis.entity == USERS.entity else self.item

    def get_id_type(self, axis: Axis) -> ColumnType:
        type_ = self.get_id_column(axis).type
        assert isinstance(type_, ColumnType)
        return type_

    def select_rows(self, *, include_time: bool = False) -> Query:
        """Select the usable rows, with duplicates. `include_time` adds `rated_at` in Unix time."""
        rating = double(1) if self.rating is None else _build_rating(self.rating, self.values)
        query = sa.select(
            collate_id(self.user).label("user_id"),
            collate_id(self.item).label("item_id"),
            rating.label("rating"),
        ).where(is_present(self.user), is_present(self.item), *self.conditions)
        if self.rating is not None:
            # Check the column itself where possible: SQLite would cast text in it to 0.
            checked_value = (
                self.rating
                if _get_python_type(self.rating) in NUMERIC_TYPES and not self.values
                else rating
            )
            query = query.where(is_valid_rating(checked_value))
        if include_time:
            query = query.add_columns(self.build_seconds().label("rated_at"))
        return query

    def build_seconds(self) -> Expression:
        """Build a row's time in seconds since 1970, or NULL."""
        if self.time is None:
            return double(sa.null())
        return (number_to_seconds if _get_python_type(self.time) in NUMERIC_TYPES else to_seconds)(
            self.time
        )

    def build_ratings(
        self,
        ctes: CTEBuilder,
        *,
        include_time: bool = False,
        since: float | None = None,
        until: float | None = None,
    ) -> sa.FromClause:
        """Build one row for each (user, item) that was rated in [since, until)."""
        ctes.reserve_names(self.relation)
        by_time = self.duplicates == "last" and self.time is not None
        query = self.select_rows(
            include_time=include_time or by_time or (since, until) != (None, None)
        )
        if since is not None:
            query = query.where(query.selected_columns.rated_at >= since)
        if until is not None:
            query = query.where(query.selected_columns.rated_at < until)
        rows = ctes.add_cte("source_rows", query, materialized=False)
        # Under "error", the caller has checked that there are no duplicates.
        if self.duplicates in ("none", "error") or self.users_with_duplicates == ():
            return rows
        if self.users_with_duplicates is None:
            return self._merge_rows(ctes, rows, by_time)
        has_duplicates = rows.c.user_id.in_(
            select_ids(ctes, "users_with_duplicates", self.users_with_duplicates, self.user.type)
        )
        duplicate_rows = ctes.add_cte(
            "duplicate_rows", sa.select(rows).where(has_duplicates), materialized=True
        )
        all_ratings = sa.union_all(
            sa.select(rows).where(~has_duplicates),
            sa.select(self._merge_rows(ctes, duplicate_rows, by_time)),
        )
        return ctes.add_cte("all_ratings", all_ratings, materialized=False)

    def _merge_rows(self, ctes: CTEBuilder, rows: sa.FromClause, by_time: bool) -> sa.FromClause:
        """Build one row for each pair in `rows`, by the `duplicates` policy."""
        if by_time and self.rating is not None:
            return ctes.add_cte(
                "merged_ratings", select_latest_ratings(ctes, rows), materialized=True
            )
        aggregate = DUPLICATE_AGGREGATES.get(self.duplicates, sa.func.avg)
        return ctes.add_cte(
            "merged_ratings", merge_duplicates(rows, aggregate(rows.c.rating)), materialized=True
        )

    def build_ratings_for(self, ctes: CTEBuilder, scoring: SimilarityConfig) -> sa.FromClause:
        """Build the ratings in the time window of `scoring`, with times if it has a half-life."""
        include_time = scoring.half_life is not None
        return self.build_ratings(
            ctes, include_time=include_time, since=scoring.since, until=scoring.until
        )

    def select_duplicates(self) -> Query:
        """Select (user_id, item_id, times) for the pairs that occur more than once."""
        rows = self.select_rows().subquery()
        pair = (rows.c.user_id, rows.c.item_id)
        count = sa.func.count()
        return sa.select(*pair, count.label("times")).group_by(*pair).having(count > 1)


def is_valid_rating(rating: Expression) -> sa.ColumnElement[bool]:
    """Build the condition that `rating` is a number whose square is finite."""
    low, high = (sa.literal(sign * MAX_RATING_MAGNITUDE, sa.Double) for sign in (-1, 1))
    return rating.between(low, high)


def merge_duplicates(rows: sa.FromClause, rating: Expression) -> Query:
    """Select one row for each pair, with the aggregate `rating` and the latest time."""
    pair = (rows.c.user_id, rows.c.item_id)
    query = sa.select(*pair, double(rating).label("rating")).group_by(*pair)
    if "rated_at" in rows.c:
        query = query.add_columns(sa.func.max(rows.c.rated_at).label("rated_at"))
    return query


def select_latest_ratings(ctes: CTEBuilder, rows: sa.FromClause) -> sa.CompoundSelect[Any]:
    """Select each pair's latest rating, or the mean of those that share its latest time."""
    means = merge_duplicates(rows, sa.func.avg(rows.c.rating))
    counted = means.add_columns(sa.func.count().label("times"))
    pairs = ctes.add_cte("pairs", counted, materialized=True)
    # Duplicates are usually few, so only they are joined to their rows again.
    is_duplicate = (pairs.c.times > 1) & pairs.c.rated_at.is_not(None)
    duplicate_pairs = ctes.add_cte(
        "duplicate_pairs", sa.select(pairs).where(is_duplicate), materialized=True
    )
    is_latest = sa.and_(
        *(rows.c[name] == duplicate_pairs.c[name] for name in ("user_id", "item_id", "rated_at"))
    )
    return sa.union_all(
        sa.select(*(pairs.c[column.name] for column in means.selected_columns)).where(
            ~is_duplicate
        ),
        means.join_from(rows, duplicate_pairs, is_latest),
    )


def _get_python_type(column: Expression) -> type | None:
    return column.type.kind if isinstance(column.type, ColumnType) else None


def collate_id(column: Expression) -> Expression:
    """Make a text id compare exactly, whatever its column's collation."""
    return exact(column) if _get_python_type(column) is str else column


def parse_rating_map(values: object) -> RatingMap | None:
    """Validate the option `values`, which maps the words of a rating column to numbers."""
    if values is None:
        return None
    if not (isinstance(values, Mapping) and values):
        raise SqlsimError("values takes a dict such as {'view': 1, 'purchase': 5}.")
    if len({str(word).strip().lower() for word in values}) < len(values):
        raise SqlsimError("values has a word twice, in two letter cases. Keep one of them.")
    return {
        str(word).strip(): None
        if number is None
        else validate_number(
            f"The value of {word!r}", number, -MAX_RATING_MAGNITUDE, MAX_RATING_MAGNITUDE
        )
        for word, number in values.items()
    }


def build_rating_lookup(cell: Expression, values: Mapping[str, Any]) -> Expression:
    """Build the number that `values` has for `cell`, ignoring case and outer spaces, or NULL."""
    text = exact(sa.cast(cell, sa.Text))
    results = {
        word: double(sa.null() if number is None else number) for word, number in values.items()
    }
    lowercase_results = {word.lower(): number for word, number in results.items()}
    case_insensitive_lookup = sa.case(lowercase_results, value=sa.func.lower(sa.func.trim(text)))
    return sa.case(results, value=text, else_=case_insensitive_lookup)


def _build_rating(column: Expression, values: RatingMap | None) -> Expression:
    """Build the rating as a double, from a column of numbers, booleans, text or words."""
    if values:
        return build_rating_lookup(column, values)
    if _get_python_type(column) is bool:
        return double(sa.cast(column, sa.Integer))
    # A double, because the squares of play counts overflow integers.
    return double(column) if _get_python_type(column) in NUMERIC_TYPES else to_number(column)
