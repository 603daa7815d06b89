"""Assigns each rating to the training part or to a test fold."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError, validate_choice, validate_integer, validate_number
from sqlsim.functions import Expression, bytewise, double
from sqlsim.metrics.scoring import parse_timestamp
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns

SPLIT_OPTIONS = ("split", "test_size", "folds", "seed", "cutoff")
OPTIONS_BY_KIND = {
    "random": ("test_size", "seed"),
    "kfold": ("folds", "seed"),
    "time": ("test_size", "cutoff"),
    "user_time": ("test_size",),
}
TEST_FOLD = 0  # the only test fold of every split but kfold
TRAINING_FOLD = -1  # ratings that are never held out
UNORDERED_FOLD = -2  # stored ratings of a pair in the test set, where a time is missing
TIME_TOLERANCE_SECONDS = 0.001  # SQLite rounds a time to milliseconds
HASH_MODULUS = 2**31 - 1  # a prime


@dataclass(frozen=True)
class Split:
    """A validated split. `kind` is a key of `OPTIONS_BY_KIND`, or "given" for a `test=` set."""

    kind: str
    test_size: float = 0.2
    folds: int = 1
    seed: int = 0
    cutoff: float | None = None  # seconds since 1970. It replaces `test_size`

    @classmethod
    def parse(cls, options: Mapping[str, Any], *, has_test_set: bool) -> Split:
        """Validate the `SPLIT_OPTIONS`, and reject any that the chosen split would ignore."""
        options = {name: value for name, value in options.items() if value is not None}
        if has_test_set:
            for name in options:
                raise SqlsimError(f"{name} has no effect when test is passed. Omit {name}.")
            return cls("given")
        default_kind = (
            "kfold" if "folds" in options else "time" if "cutoff" in options else "random"
        )
        kind = validate_choice("split", options.pop("split", default_kind), OPTIONS_BY_KIND)
        for name in options.keys() - OPTIONS_BY_KIND[kind]:
            raise SqlsimError(f"{name} has no effect on split={kind!r}. Omit {name}.")
        if "cutoff" in options:
            if "test_size" in options:
                raise SqlsimError("cutoff and test_size both set the test part. Omit one of them.")
            return cls(kind, cutoff=parse_timestamp("cutoff", options["cutoff"]))
        test_size = _validate_test_size(options.get("test_size", 0.2), kind)
        fold_count = 1
        if kind == "kfold":
            fold_count = validate_integer("folds", options.get("folds", 5), minimum=2)
        seed = options.get("seed", 0)
        validate_integer("seed", seed, minimum=0)  # its result is capped, so it is not used
        return cls(kind, test_size, fold_count, int(seed))

    @property
    def is_temporal(self) -> bool:
        return self.kind in ("time", "user_time")

    def __str__(self) -> str:
        if self.cutoff is not None:
            time = datetime.fromtimestamp(self.cutoff, UTC)
            return f"The ratings from {time:%Y-%m-%d %H:%M:%S} UTC on held out"
        amount = f"{self.test_size * 100:g}%" if self.test_size < 1 else f"{self.test_size:g}"
        return {
            "random": f"A random {amount} held out, seed {self.seed}",
            "kfold": f"Means of {self.folds} folds, seed {self.seed}",
            "time": f"The latest {amount} held out",
            "user_time": f"Each user's latest {amount} held out",
            "given": "The given test set held out",
        }[self.kind]

    def select_counted_rows(self, events: sa.FromClause) -> sa.FromClause:
        """Select the rows that `test_size` is a fraction of: events if temporal, else pairs."""
        pairs = sa.select(events.c.user_id, events.c.item_id).distinct()
        return events if self.is_temporal else pairs.subquery()

    def assign_folds(self, events: sa.FromClause, row_count: int) -> Query:
        """Select the unmerged `events` with a `fold`. `row_count` counts `select_counted_rows`.

        A split never separates the rows of one unit. That is a (user, item, time) in a temporal
        split, and otherwise a (user, item). The result depends on the ids and the seed, but not on
        the engine or the order of the rows.
        """
        if self.cutoff is not None:
            is_later = double(events.c.rated_at) >= self.cutoff
            return sa.select(events, _build_holdout_fold(is_later).label("fold"))
        ctes = CTEBuilder()
        unit_keys: list[Expression] = [bytewise(events.c.user_id), bytewise(events.c.item_id)]
        if self.is_temporal:
            unit_keys.append(events.c.rated_at.asc().nulls_first())
        unit_index = sa.func.dense_rank().over(order_by=unit_keys)
        units = ctes.add_cte("units", select_with_columns(events, unit_index=unit_index))
        # Simultaneous ratings are shuffled too, so that the boundary does not follow their ids.
        sort_keys = [_build_hash(units.c.unit_index, self.seed), units.c.unit_index]
        if self.is_temporal:
            sort_keys.insert(0, units.c.rated_at.desc().nulls_last())
        rank = sa.func.rank if self.is_temporal else sa.func.dense_rank
        partition = units.c.user_id if self.kind == "user_time" else None
        index = rank().over(partition_by=partition, order_by=sort_keys) - 1
        if self.kind == "user_time":
            is_tested = self._is_among_latest_of_user(units, index)
        else:
            is_tested = index < round(row_count * self.test_size)
        fold = _build_holdout_fold(is_tested)
        if self.kind == "kfold":
            fold = sa.cast(index % self.folds, sa.Integer)
        columns = units.c[*events.c.keys()]
        return ctes.build_query(sa.select(*columns, fold.label("fold")))

    def _is_among_latest_of_user(
        self, units: sa.FromClause, index: Expression
    ) -> sa.ColumnElement[bool]:
        """Test whether `user_time` holds out the row at `index`, counted from the user's latest.

        Each user keeps at least one unit for training.
        """
        user_size = sa.func.count().over(partition_by=units.c.user_id)
        unit_size = sa.func.count().over(partition_by=units.c.unit_index)
        size = self.test_size if self.test_size >= 1 else double(user_size) * self.test_size + 0.5
        return (index + 1 <= size) & (index + unit_size < user_size)


def _build_holdout_fold(is_tested: sa.ColumnElement[bool]) -> Expression:
    return sa.cast(sa.case((is_tested, TEST_FOLD), else_=TRAINING_FOLD), sa.Integer)


def _validate_test_size(value: object, kind: str) -> float:
    """Accept a fraction or, for `user_time`, a number of ratings."""
    test_size = validate_number("test_size", value)
    allows_count = kind == "user_time"
    if 0 < test_size < 1 or (allows_count and test_size >= 1 and test_size.is_integer()):
        return test_size
    alternative = ", or an integer number of ratings" if allows_count else ""
    raise SqlsimError(
        f"test_size must be a fraction between 0 and 1, such as 0.2{alternative}, "
        f"got {test_size:g}."
    )


def select_shuffled_users(test: sa.FromClause, training: sa.FromClause) -> Query:
    """Select (user_id, position) for users in both parts, shuffled identically on every engine."""
    user_id = test.c.user_id
    user_index = sa.func.row_number().over(order_by=bytewise(user_id)).label("user_index")
    query = sa.select(user_id, user_index).where(user_id.in_(sa.select(training.c.user_id)))
    users = query.group_by(user_id).subquery()
    sort_keys = [_build_hash(users.c.user_index, seed=0), users.c.user_index]
    position = sa.func.row_number().over(order_by=sort_keys)
    return sa.select(users.c.user_id, position.label("position"))


def _build_hash(number: Expression, seed: int) -> Expression:
    """Build a seeded hash of `number` in 64-bit arithmetic, as no engine's hash is portable."""
    generator = random.Random(seed)
    value: Expression = sa.cast(number, sa.BigInteger)
    for _ in range(2):
        factor, left_offset, right_offset = (
            int(generator.random() * (HASH_MODULUS - 1)) + 1 for _ in range(3)
        )
        left = (value * factor + left_offset) % HASH_MODULUS
        right = (value + right_offset) % HASH_MODULUS
        value = left * right % HASH_MODULUS
    return value


def join_stored_ids(
    ctes: CTEBuilder, events: sa.FromClause, rows: sa.FromClause
) -> tuple[sa.FromClause, dict[str, Expression]]:
    """Outer join `rows` to the ids of `events` as text, since their types may differ.

    Return the join, and its stored `user_id` and `item_id` by name.
    """
    joined = rows
    ids: dict[str, Expression] = {}
    for name in ("user_id", "item_id"):
        stored = ctes.add_cte(f"stored_{name}s", sa.select(events.c[name].label("id")).distinct())
        is_same_text = sa.cast(stored.c.id, sa.Text) == sa.cast(rows.c[name], sa.Text)
        joined, ids[name] = joined.outerjoin(stored, is_same_text), stored.c.id
    return joined, ids


def combine_with_test_set(events: sa.FromClause, test: sa.FromClause) -> Query:
    """Select `test` (one row for each pair) as `TEST_FOLD`, and the stored `events` for training.

    An event of a tested pair may be the test rating itself, so it is kept only if it precedes all
    its user's test ratings. If either time is missing, its fold is `UNORDERED_FOLD`.

    An id that `events` lacks becomes NULL, and `unknown_user` keeps such a user's id.
    """
    ctes = CTEBuilder()
    joined, ids = join_stored_ids(ctes, events, test)
    query = select_with_columns(test, **ids).add_columns(
        sa.case((ids["user_id"].is_(None), sa.cast(test.c.user_id, sa.Text))).label("unknown_user"),
        sa.func.min(test.c.rated_at).over(partition_by=test.c.user_id).label("test_start"),
    )
    test_ratings = ctes.add_cte("test_ratings", query.select_from(joined), materialized=True)
    is_tested = sa.and_(*(test_ratings.c[name] == events.c[name] for name in ids))
    lead_seconds = double(test_ratings.c.test_start) - double(events.c.rated_at)
    fold = sa.case(
        (test_ratings.c.user_id.is_(None) | (lead_seconds > TIME_TOLERANCE_SECONDS), TRAINING_FOLD),
        (lead_seconds.is_(None), UNORDERED_FOLD),
    )
    training_part = sa.select(
        events,
        sa.cast(sa.null(), sa.Text).label("unknown_user"),
        sa.cast(fold, sa.Integer).label("fold"),
    ).outerjoin_from(events, test_ratings, is_tested)
    test_part = sa.select(
        *test_ratings.c[*events.c.keys(), "unknown_user"], sa.cast(TEST_FOLD, sa.Integer)
    )
    both_parts = sa.union_all(training_part.where(fold.is_not(None)), test_part)
    return ctes.build_query(sa.select(ctes.add_cte("both_parts", both_parts)))
