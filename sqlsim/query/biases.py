"""User and item biases, fitted as Surprise fits them: by alternating least squares from zero."""

import sqlalchemy as sa

from sqlsim.functions import Expression, ratio
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.source import ITEMS, USERS, Axis

ROUNDS = 10
REGULARIZATION = {ITEMS: 10, USERS: 15}


def build_bias_join_condition(biases: sa.FromClause, id: Expression) -> sa.ColumnElement[bool]:
    """Build the join of `biases` to `id`, on the indexed text `key` where biases are stored."""
    return biases.c.key == sa.cast(id, sa.Text) if "key" in biases.c else biases.c.id == id


def select_fitted_biases(
    ratings: sa.FromClause, axis: Axis, opposite_biases: sa.FromClause | Expression
) -> Query:
    """Select (id, bias, mean) for `axis` after one round of alternating least squares.

    In the first round, `opposite_biases` is only the mean rating.
    """
    entity, feature = axis.get_columns(ratings)
    # Each round passes the mean on, because SQLite limits the references to one CTE.
    if isinstance(opposite_biases, sa.ColumnElement):
        rows, mean, residual = ratings, opposite_biases, ratings.c.rating - opposite_biases
    else:
        rows = ratings.join(opposite_biases, build_bias_join_condition(opposite_biases, feature))
        mean = sa.func.max(opposite_biases.c.mean)
        residual = ratings.c.rating - opposite_biases.c.mean - opposite_biases.c.bias
    bias = ratio(sa.func.sum(residual), sa.func.count() + REGULARIZATION[axis])
    query = sa.select(entity.label("id"), bias.label("bias"), mean.label("mean"))
    return query.select_from(rows).group_by(entity)


class BiasModel:
    """Fits biases in CTEs. `mean` is the mean rating, and `biases[axis]` is (id, bias, mean)."""

    def __init__(self, ctes: CTEBuilder, ratings: sa.FromClause) -> None:
        self._ctes = ctes
        global_mean = ctes.add_cte(
            "global_mean", sa.select(sa.func.avg(ratings.c.rating).label("mean")), materialized=True
        )
        self.mean: Expression = sa.select(global_mean.c.mean).scalar_subquery()
        self.biases: dict[Axis, sa.FromClause] = {}
        self._last_round_inputs: dict[Axis, sa.FromClause | None] = {}
        for _ in range(ROUNDS):
            for axis in (ITEMS, USERS):
                self._last_round_inputs[axis] = self.biases.get(axis.opposite)
                self.biases[axis] = self.fit_axis(ratings, axis)

    def fit_axis(self, ratings: sa.FromClause, axis: Axis) -> sa.FromClause:
        """Build the last round's biases for the entities in `ratings`, which may be a profile."""
        opposite_biases = self._last_round_inputs[axis]
        query = select_fitted_biases(
            ratings, axis, self.mean if opposite_biases is None else opposite_biases
        )
        return self._ctes.add_cte(f"{axis.noun}_biases", query, materialized=True)

    def build_residuals(
        self, ratings: sa.FromClause, profile_axis: Axis | None = None
    ) -> sa.FromClause:
        """Build `ratings` minus the mean and both biases. A profile needs `profile_axis`."""
        biases = self.biases | (
            {profile_axis: self.fit_axis(ratings, profile_axis)} if profile_axis else {}
        )
        users, items = biases[USERS], biases[ITEMS]
        query = (
            select_with_columns(
                ratings, rating=ratings.c.rating - self.mean - users.c.bias - items.c.bias
            )
            .join_from(ratings, users, users.c.id == ratings.c.user_id)
            .join(items, items.c.id == ratings.c.item_id)
        )
        return self._ctes.add_cte("residuals", query)
