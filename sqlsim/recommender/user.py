"""The active user, for whom a prediction or a recommendation is computed."""

from collections.abc import Sequence, Sized
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import encode_json_rows
from sqlsim.query.source import ITEMS, USERS
from sqlsim.recommender.aggregation import DOT_PRODUCT_METRIC
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.profiles import is_profile, parse_profile

# The placeholder for `ActiveUser.value` in cached statements.
USER_PARAMETER: sa.BindParameter[Any] = sa.bindparam("sqlsim_user")
EMPTY_PROFILE = "[]"


class ActiveUser(NamedTuple):
    """`value` is a profile's JSON rows, or `requested_id` in the type of the user column."""

    dataset: Dataset
    requested_id: object
    value: object
    is_profile: bool
    skip_unknown: bool = False

    @property
    def is_empty(self) -> bool:
        return self.is_profile and self.value == EMPTY_PROFILE

    def resolve_id(self) -> ActiveUser:
        """Look up the stored id. An unknown id raises, or under `skip_unknown` has no ratings."""
        if self.is_profile:
            return self
        (stored_id,) = self.dataset.resolve_ids(
            USERS, [self.requested_id], skip_unknown=self.skip_unknown
        )
        if stored_id is None:
            return self._replace(value=EMPTY_PROFILE, is_profile=True)
        return self._replace(value=stored_id)

    def to_parameter(self) -> sa.BindParameter[Any]:
        """Bind `value`, for a statement that is not cached."""
        type_ = sa.Text() if self.is_profile else self.dataset.source.get_id_type(USERS)
        return sa.literal(self.value, type_)


def parse_active_user(
    dataset: Dataset, model: RecommenderConfig, user: Any, *, skip_unknown: bool = False
) -> ActiveUser:
    """Validate a user id, a profile or a basket. `skip_unknown` omits unknown ids."""
    if not is_profile(user):
        user_id = dataset.source.get_id_type(USERS).parse_id(user)
        return ActiveUser(dataset, user, user_id, is_profile=False, skip_unknown=skip_unknown)
    if isinstance(user, Sized) and not len(user):
        return ActiveUser(dataset, None, EMPTY_PROFILE, is_profile=True)
    if all(tier.axis is USERS for tier in model.tiers) and model.table is not None:
        raise SqlsimError(
            f"using={model.using!r} holds the neighbours of stored users, and a profile is none. "
            "Pass a table of item neighbours, or remove using."
        )
    if not hasattr(user, "items") and model.method != "sum" and dataset.source_info.has_ratings:
        raise SqlsimError(
            f"method={model.method!r} needs ratings, and a list has none. "
            "Pass {item: rating}, or recommend with method='sum'."
        )
    # By items the profile is not compared with anything, so any metric can take a basket.
    is_compared = model.axis is USERS and model.table is None
    scoring = model.scoring if is_compared else SimilarityConfig(DOT_PRODUCT_METRIC)
    resolve_item_ids = partial(_resolve_item_ids, dataset, model, skip_unknown=skip_unknown)
    rows = parse_profile(dataset, USERS, user, scoring, resolve_item_ids)
    return ActiveUser(dataset, None, encode_json_rows(rows), is_profile=True)


def _resolve_item_ids(
    dataset: Dataset, model: RecommenderConfig, ids: Sequence[object], *, skip_unknown: bool
) -> list[Any]:
    """Return the stored form of `ids`. An unrated item exists if a table of `model` has it."""
    stored_ids = dataset.find_ids(ITEMS, ids)
    for column_name, table in product(("id", "neighbor_id"), model.item_tables):
        if None not in stored_ids:
            break
        if skip_unknown and column_name == "neighbor_id" and model.method == "sum":
            # An item without a list contributes nothing, whether or not it exists.
            table_ids = list(map(dataset.source.get_id_type(ITEMS).parse_id, ids))
            return _coalesce_ids(stored_ids, table_ids)
        table_ids = dataset.find_ids_in_column(table.c[column_name], ids)
        stored_ids = _coalesce_ids(stored_ids, table_ids)
    return stored_ids if skip_unknown else dataset.require_existing_ids(ITEMS, ids, stored_ids)


def _coalesce_ids(ids: Sequence[object], fallback_ids: Sequence[object]) -> list[object]:
    """Replace each None in `ids` by the element of `fallback_ids` at the same index."""
    return [fallback if id is None else id for id, fallback in zip(ids, fallback_ids, strict=True)]
