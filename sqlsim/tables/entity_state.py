"""What an incremental refresh stores about each entity, as one row of `sqlsim_fingerprints`.

- `fingerprint` is the hash of its ratings, complemented if `among` or `exclude` rejects it.
- `rating_count` is the number of its ratings, without duplicates.
- `totals` lists the sums over its whole vector that the formula uses. It is NULL without a vector.
- `runner_up` and `runner_up_overlap` bound the sort key of every pair that its list omits. They are
  NULL if the list omits none. To find them, a build ranks one neighbour more than it stores.
"""

import sqlalchemy as sa

from sqlsim.functions import Expression
from sqlsim.metrics import Metric, SimilarityConfig
from sqlsim.query import pairs
from sqlsim.query.cte import Query
from sqlsim.query.ranking import (
    MIN_SCORE_MAGNITUDE,
    RankingConfig,
    round_score,
    subtract_rounding_margin,
)
from sqlsim.query.source import Axis
from sqlsim.query.types import DOUBLE_ARRAY
from sqlsim.storage import schema

RUNNER_UP_COLUMNS = ("runner_up", "runner_up_overlap")
STATE_COLUMNS = ("fingerprint", "rating_count", "totals", *RUNNER_UP_COLUMNS)


def build_sort_score(score: Expression, metric: Metric) -> Expression:
    """Build the rounded `score`, negated for a distance, so that a larger value ranks first."""
    rounded_score = round_score(score, metric.angular)
    return -rounded_score if metric.distance else rounded_score


def select_stored_states(name: str) -> Query:
    """Select the states of the materialized table `name`, with their ids as text."""
    states = schema.fingerprints
    return sa.select(*states.c["id", *STATE_COLUMNS]).where(states.c.name == name)


def select_signed_fingerprints(fingerprints: sa.FromClause, ranking: RankingConfig) -> Query:
    """Select (id, row_count, fingerprint), which is negative for the ids that `ranking` rejects."""
    ctes = ranking.create_cte_builder()
    id, row_count, fingerprint = fingerprints.c
    is_allowed = ranking.build_candidate_predicate(ctes, id)
    signed_fingerprint = sa.case((is_allowed, fingerprint), else_=-1 - fingerprint)
    return ctes.build_query(sa.select(id, row_count, signed_fingerprint.label("fingerprint")))


def compare_states(
    fingerprints: sa.FromClause, stored_states: sa.FromClause, metric: Metric
) -> Query:
    """Select each current or removed entity with its new fingerprint and its stored state.

    `is_refiltered` means that `among` or `exclude` now decides otherwise about it. A pair whose
    unrounded sort score is below `threshold` ranks below the entity's runner-up.
    """
    stored_id = sa.cast(stored_states.c.id, fingerprints.c.id.type)
    is_changed = fingerprints.c.fingerprint.is_distinct_from(stored_states.c.fingerprint)
    runner_up = sa.case((~is_changed, stored_states.c.runner_up))
    threshold = subtract_rounding_margin(runner_up, angular=metric.angular) - MIN_SCORE_MAGNITUDE
    return sa.select(
        sa.func.coalesce(fingerprints.c.id, stored_id).label("id"),
        *fingerprints.c["row_count", "fingerprint"],
        is_changed.label("is_changed"),
        sa.func.coalesce(threshold, -pairs.MAX_FINITE_DOUBLE).label("threshold"),
        ((fingerprints.c.fingerprint < 0) != (stored_states.c.fingerprint < 0)).label(
            "is_refiltered"
        ),
        *stored_states.c["rating_count", "totals", *RUNNER_UP_COLUMNS],
    ).join_from(fingerprints, stored_states, stored_id == fingerprints.c.id, full=True)


def select_vector_summaries(
    ratings: sa.FromClause,
    vectors: sa.FromClause,
    axis: Axis,
    scoring: SimilarityConfig,
    ids: Query | None = None,
) -> Query:
    """Select (id, rating_count, totals) for `ids`, or for every entity of `ratings`."""
    entity = ratings.c[axis.entity]
    count_query = sa.select(entity.label("id"), sa.func.count().label("rating_count"))
    totals_query = pairs.select_entity_totals(vectors, scoring.sums)
    if ids is not None:
        count_query = count_query.where(entity.in_(ids))
        totals_query = totals_query.where(vectors.c.entity.in_(ids))
    counts, totals = count_query.group_by(entity).subquery(), totals_query.subquery()
    # DuckDB prints a double with enough digits to parse it back exactly.
    serialized = sa.cast(sa.func.list_value(*totals.c[1:]), sa.Text)
    nullable = sa.case((totals.c.entity.is_not(None), serialized)).label("totals")
    return sa.select(counts, nullable).outerjoin_from(
        counts, totals, totals.c.entity == counts.c.id
    )


def select_parsed_totals(states: sa.FromClause, scoring: SimilarityConfig) -> Query:
    """Select the rows of `pairs.select_entity_totals` from the `totals` of `states`."""
    values = sa.cast(states.c.totals, DOUBLE_ARRAY)
    columns = (
        sa.func.list_extract(values, position, type_=sa.Double).label(name)
        for position, name in enumerate(scoring.sums.entity_totals, start=1)
    )
    return sa.select(states.c.id.label("entity"), *columns).where(states.c.totals.is_not(None))


def select_runners_up(ranked: sa.FromClause, metric: Metric, k: int) -> Query:
    """Select (id, runner_up, runner_up_overlap) from the rows of `ranked` at rank `k` + 1."""
    return sa.select(
        ranked.c.id,
        build_sort_score(ranked.c.score, metric).label("runner_up"),
        ranked.c.overlap.label("runner_up_overlap"),
    ).where(ranked.c.rank > k)


def join_states(
    fingerprints: sa.FromClause, summaries: sa.FromClause, runners_up: sa.FromClause
) -> Query:
    """Select (id as text, *STATE_COLUMNS) for each entity of `summaries`."""
    return (
        sa.select(
            sa.cast(summaries.c.id, sa.Text).label("id"),
            fingerprints.c.fingerprint,
            *summaries.c["rating_count", "totals"],
            *runners_up.c[RUNNER_UP_COLUMNS],
        )
        .join_from(summaries, fingerprints, fingerprints.c.id == summaries.c.id)
        .outerjoin(runners_up, runners_up.c.id == summaries.c.id)
    )
