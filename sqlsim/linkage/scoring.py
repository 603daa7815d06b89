"""Scores compared pairs with a model. Weights are log₂ odds.

In a link, a left row has at most one match, so its candidates compete. With o for the odds,

    probability = o / (1 + o + Σ o of the row's other candidates).

The sum is capped, because overwhelming evidence for two right rows means that they are duplicates.

In tables of mostly text, left rows compete too: a right row that another left row fits better is
less likely to be this one's match. So that a row's result is the same in any batch, this is a part
of the model. Its `claims` hold the best weight seen in fitting for each contested right row, and a
pair that falls short of that weight is penalised.
"""

import sqlalchemy as sa

from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, double, greatest, least, power, ratio
from sqlsim.linkage.model import Alternative, MatchModel
from sqlsim.linkage.preparation import UNSIGNED_BIGINT
from sqlsim.query.cte import Query

MIN_WEIGHT = -10  # pairs below it are non-matches in all later steps
MAX_RIVAL_WEIGHT = 8
CLAIM_PENALTY_SLOPE, MAX_CLAIM_PENALTY = 2.0, 10.0
ODDS_SCALE = 2**24  # odds are summed as integers, whose sum does not depend on their order


def build_field_weights(
    model: MatchModel, alternative: Alternative, comparisons: sa.FromClause
) -> list[Expression]:
    """Return the evidence of each of the independent fields against `alternative`."""
    weights: list[Expression] = []
    for index, level_weights in model.get_weights(alternative).items():
        level, adjustment = (comparisons.c[f"{name}_{index}"] for name in ("level", "adjustment"))
        weight = sa.func.list_extract(
            sa.func.list_value(*map(double, level_weights)), level + 1, type_=sa.Double
        )
        weights.append(sa.func.coalesce(weight + adjustment, 0.0))
    return weights


def select_weights(model: MatchModel, comparisons: sa.FromClause) -> Query:
    """Select the columns of `comparisons`, and the match `weight` before any competition."""
    inverse_odds: Expression = double(1e-300)
    for alternative in model.alternatives:
        weights = build_field_weights(model, alternative, comparisons)
        log_odds = sum(weights, start=double(alternative.prior))
        inverse_odds += power(2.0, least(-log_odds, 900.0))
    return sa.select(comparisons, (-sa.func.log2(inverse_odds, type_=sa.Double)).label("weight"))


def store_plausible_pairs(
    workspace: Workspace, model: MatchModel, comparisons: sa.Table
) -> sa.Table:
    """Store the rows of `select_weights` that reach `MIN_WEIGHT` or have a label."""
    weighted = select_weights(model, comparisons).subquery()
    return workspace.create_table_as(
        "plausible_pairs", sa.select(weighted).where(is_plausible(weighted))
    )


def is_plausible(pairs: sa.FromClause) -> Expression:
    return (pairs.c.weight >= MIN_WEIGHT) | pairs.c.label.is_not(None)


def fetch_claims(
    workspace: Workspace, pairs: sa.Table, right_records: sa.Table
) -> dict[int, float]:
    """Return the best weight of each right record that is plausible for several left records."""
    claims = (
        sa.select(right_records.c.fingerprint, sa.func.max(pairs.c.weight))
        .where(right_records.c.record == pairs.c.right_record, pairs.c.label.is_not(False))
        .group_by(right_records.c.fingerprint)
        .having(sa.func.count() > 1)
    )
    return {fingerprint: weight for fingerprint, weight in workspace.fetch_rows(claims)}  # noqa: C416


def select_probabilities(
    workspace: Workspace, model: MatchModel, pairs: sa.FromClause, right_records: sa.Table
) -> Query:
    """Add to weighted `pairs` the bits that `competition` subtracts, and the `probability`.

    A pair that has a label has probability 1 or 0.
    """
    if model.task == "deduplicate":
        scored = sa.select(pairs, double(0).label("competition")).subquery()
    else:
        scored = _select_competition(workspace, model, pairs, right_records).subquery()
    inverse_odds = power(2.0, least(scored.c.competition - scored.c.weight, 900.0))
    probability = sa.case(
        (scored.c.label, 1.0), (~scored.c.label, 0.0), else_=ratio(1.0, 1 + inverse_odds)
    )
    return sa.select(scored, probability.label("probability"))


def _select_competition(
    workspace: Workspace, model: MatchModel, pairs: sa.FromClause, right_records: sa.Table
) -> Query:
    types = {"fingerprint": UNSIGNED_BIGINT, "weight": sa.Double}
    claims = workspace.create_table("claims", types, model.claims.items())
    shortfall = greatest(sa.func.coalesce(claims.c.weight - pairs.c.weight, 0.0), 0.0)
    penalty = least(CLAIM_PENALTY_SLOPE * double(shortfall), MAX_CLAIM_PENALTY)
    odds = power(2.0, least(pairs.c.weight - penalty, MAX_RIVAL_WEIGHT)) * ODDS_SCALE
    scaled_odds = sa.case((pairs.c.label.is_(False), 0), else_=sa.cast(odds, sa.BigInteger))
    claimed = (
        sa.select(pairs, penalty.label("penalty"), scaled_odds.label("odds"))
        .join_from(pairs, right_records, right_records.c.record == pairs.c.right_record)
        .outerjoin(claims, claims.c.fingerprint == right_records.c.fingerprint)
        .subquery()
    )
    total_odds = sa.func.sum(claimed.c.odds).over(partition_by=claimed.c.left_record)
    rival_odds = least(
        ratio(double(total_odds - claimed.c.odds), ODDS_SCALE), 2.0**MAX_RIVAL_WEIGHT
    )
    # Dividing the formula's odds by 2^bonus turns its 1 into 2^−bonus.
    competition = claimed.c.penalty + sa.func.log2(double(2.0**-model.bonus) + rival_odds)
    return sa.select(
        *(claimed.c[column.name] for column in pairs.c), competition.label("competition")
    )
