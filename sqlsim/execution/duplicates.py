"""Finds entities with identical vectors, whose pairs would take quadratic time to score."""

from typing import Any

import sqlalchemy as sa

from sqlsim.execution.snapshot import build_fingerprint
from sqlsim.query.cte import Query


def select_duplicate_vectors(vectors: sa.FromClause) -> Query:
    """Select (entity, representative, ordinal) for each entity of `vectors`.

    `representative` is the smallest entity with the same vector, and has the `ordinal` 1.
    """
    entity, *columns = vectors.c
    fingerprint = build_fingerprint(*columns).label("fingerprint")
    fingerprints = sa.select(entity, fingerprint).group_by(entity).subquery()
    entity = fingerprints.c.entity
    window: dict[str, Any] = {"partition_by": fingerprints.c.fingerprint, "order_by": entity}
    representative = sa.func.first_value(entity, type_=entity.type).over(**window)
    ordinal = sa.func.row_number().over(**window)
    return sa.select(entity, representative.label("representative"), ordinal.label("ordinal"))


def mask_unshared_features(vectors: sa.FromClause, other_vectors: sa.FromClause) -> sa.FromClause:
    """Replace the features of `vectors` that `other_vectors` lacks by the count of each value.

    Such a feature adds only to its entity's totals. So entities that are duplicates in the result
    have the same score against any of `other_vectors`.
    """
    entity, feature, *values = vectors.c
    is_shared = feature.in_(sa.select(other_vectors.c.feature))
    shared = sa.select(vectors, sa.literal(0).label("unshared_count")).where(is_shared)
    unshared = sa.select(entity, sa.null(), *values, sa.func.count()).where(~is_shared)
    return sa.union_all(shared, unshared.group_by(entity, *values)).subquery()
