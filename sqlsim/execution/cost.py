"""Warns before a long build of the size of its join, and of any feature that dominates it."""

import sqlalchemy as sa

from sqlsim.execution.id_encoding import build_degrees
from sqlsim.execution.stages import logger
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import double
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.source import Axis

MIN_DOMINANT_FRACTION = 0.25  # of the joined rows, from which the warning names a feature


def warn_if_expensive(
    workspace: Workspace, ratings: sa.FromClause, axis: Axis, scoring: SimilarityConfig
) -> None:
    """Log a warning if the self-join of `ratings` has `min_warning_join_rows` rows or more."""
    min_rows = workspace.planner_config.min_warning_join_rows
    if workspace.count_rows(ratings) ** 2 < min_rows:
        return
    degrees = build_degrees(ratings, axis.feature)
    total_rows = sa.func.sum(double(degrees.c.load) * degrees.c.load).over()
    query = sa.select(degrees.c.key, degrees.c.load, total_rows).order_by(degrees.c.load.desc())
    if scoring.max_frequency:
        query = query.where(degrees.c.load <= scoring.max_frequency)
    feature_id, degree, joined_rows = workspace.fetch_first_row(query) or (None, 0, 0)
    if joined_rows < min_rows:
        return
    message = f"This joins {joined_rows:,.0f} rows, which may take minutes."
    fraction = degree**2 / joined_rows
    if fraction >= MIN_DOMINANT_FRACTION:
        message += (
            f" The {axis.opposite.noun} {feature_id!r:.60} has {degree:,} {axis.name}, and causes "
            f"{fraction:.0%} of that. max_frequency (--max-frequency) below {degree:,} leaves it "
            "out."
        )
    logger.warning(message)
