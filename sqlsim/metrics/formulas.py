"""The built-in metrics. x is the query entity, y the other, n their overlap and d = x − y.

A docstring's first line is the formula. It heads the metric's SQL files and `sqlsim metrics`.
"""

import math
from functools import partial

import sqlalchemy as sa

from sqlsim.functions import Expression, absolute, greatest, least, ln, power, product, ratio, sqrt
from sqlsim.metrics.registry import Parameter, register_metric
from sqlsim.metrics.sums import Sums

UNIT_RANGE = (0, 1)
NONNEGATIVE_RANGE = (0, math.inf)


def _multiply_values(s: Sums) -> Expression:
    return s.x * s.y


def _build_absolute_difference(s: Sums) -> Expression:
    return absolute(s.x - s.y)


def _build_squared_difference(s: Sums) -> Expression:
    return (s.x - s.y) * (s.x - s.y)


def _build_cosine(product: Expression, xx: Expression, yy: Expression) -> Expression:
    # Two roots, because xx · yy would overflow or vanish long before either does.
    return ratio(product, sqrt(xx) * sqrt(yy))


def _build_correlation(s: Sums, x: Expression, y: Expression) -> Expression:
    (xx, x_x), (yy, y_y) = s.spread("x", x), s.spread("y", y)
    covariance = s.n * s.sum("xy", x * y) - s.sum("x", x) * s.sum("y", y)
    return _build_cosine(covariance, greatest(xx - x_x, 0), greatest(yy - y_y, 0))


def _get_equal_cosine(score: float) -> float:
    """Return the least cosine of a score that never exceeds the cosine."""
    return score


def _convert_tanimoto_to_cosine(score: float) -> float:
    """Return the least cosine of a Tanimoto score, since ‖x‖² + ‖y‖² ≥ 2 ‖x‖ ‖y‖."""
    return 2 * score / (1 + score)


register_closeness = partial(
    register_metric, "shared", range=UNIT_RANGE, symmetric=True, part=_build_squared_difference
)
register_distance = partial(
    register_metric, "shared", range=NONNEGATIVE_RANGE, symmetric=True, distance=True
)
register_product_metric = partial(register_metric, part=_multiply_values, additive=True)
register_angular_metric = partial(
    register_product_metric, range=(-1, 1), symmetric=True, angular=True
)
register_set_metric = partial(register_metric, "set", part=lambda s: sa.literal(1.0), additive=True)


# Shared: only features that both entities have count. Missing means unknown, and 0 is a rating.


@register_closeness()
def euclidean(s: Sums) -> Expression:
    """1 / (1 + Σd²)

    As printed in Segaran's Programming Collective Intelligence, chapter 2.
    """
    return ratio(1, 1 + s.dd)


@register_closeness()
def euclidean_sqrt(s: Sums) -> Expression:
    """1 / (1 + √Σd²)"""
    return ratio(1, 1 + sqrt(s.dd))


@register_closeness()
def msd(s: Sums) -> Expression:
    """1 / (1 + Σd² / n)"""
    return ratio(s.n, s.n + s.dd)


@register_distance(part=_build_squared_difference)
def euclidean_distance(s: Sums) -> Expression:
    """√Σd²"""
    return sqrt(s.dd)


@register_distance(part=_build_absolute_difference, additive=True)
def manhattan_distance(s: Sums) -> Expression:
    """Σ|d|"""
    return s.sum("gap", _build_absolute_difference(s))


@register_distance(part=_build_absolute_difference)
def chebyshev_distance(s: Sums) -> Expression:
    """max |d|"""
    return s.max("gap", _build_absolute_difference(s))


@register_distance(part=_build_absolute_difference, parameters={"p": Parameter(2, low=1)})
def minkowski_distance(s: Sums, p: float | Expression) -> Expression:
    """(Σ|d|^p)^(1/p)"""
    if isinstance(p, float) and p <= 4:
        return power(s.sum("powers", power(_build_absolute_difference(s), p)), 1 / p)
    # High powers leave the range of a double, so gaps are measured in the pair's largest one.
    share = sa.func.coalesce(
        ratio(
            _build_absolute_difference(s),
            s.window("largest_gap", sa.func.max(_build_absolute_difference(s))),
        ),
        0,
    )
    return s.max("gap", _build_absolute_difference(s)) * power(
        s.sum("powers", power(share, p)), ratio(1.0, p)
    )


@register_angular_metric(
    "shared", shift_invariant=True, least_overlap=2, part=lambda s: s.n * s.x * s.y
)
def pearson(s: Sums) -> Expression:
    """Σ(x − x̄)(y − ȳ) / √(Σ(x − x̄)² Σ(y − ȳ)²), with means over the shared features

    Undefined when either side is constant over them, and so for an overlap of 1.
    """
    return _build_correlation(s, s.x, s.y)


@register_angular_metric("shared", least_overlap=2, part=None, additive=False)
def spearman(s: Sums) -> Expression:
    """pearson of the ranks within the shared features, ties averaged"""

    def build_doubled_rank(name: str, value: Expression) -> Expression:
        first = s.window(f"{name}_first", sa.func.rank(), order_by=value)
        return first + s.window(f"{name}_last", sa.func.count(), order_by=value)

    return _build_correlation(s, build_doubled_rank("x", s.x), build_doubled_rank("y", s.y))


@register_angular_metric("shared")
def cosine_shared(s: Sums) -> Expression:
    """Σxy / √(Σx² Σy²), with norms over the shared features"""
    return _build_cosine(s.xy, s.sum("xx", s.x * s.x), s.sum("yy", s.y * s.y))


@register_angular_metric("shared", values="feature_centered")
def adjusted_cosine(s: Sums) -> Expression:
    """cosine_shared after subtracting each feature's mean"""
    return cosine_shared(s)


@register_angular_metric("shared", values="entity_centered")
def centered_cosine(s: Sums) -> Expression:
    """cosine after subtracting each entity's mean, with norms over all its features"""
    return cosine(s)


@register_angular_metric("shared", values="residuals", shrinkage=100, degrees_lost=1)
def pearson_baseline(s: Sums) -> Expression:
    """cosine_shared of the residuals from user and item biases, times (n − 1) / (n − 1 + s)"""
    return cosine_shared(s)


# Vector: whole vectors. Missing means 0, and a stored 0 is the same as missing.


@register_angular_metric(
    "vector", scale_invariant=True, least_cosine=_get_equal_cosine, separable=True
)
def cosine(s: Sums) -> Expression:
    """x·y / (‖x‖ ‖y‖)"""
    return _build_cosine(s.xy, *s.squares)


@register_product_metric(
    "vector", range=(-1 / 3, 1), symmetric=True, least_cosine=_convert_tanimoto_to_cosine
)
def tanimoto(s: Sums) -> Expression:
    """x·y / (‖x‖² + ‖y‖² − x·y)"""
    xx, yy = s.squares
    return ratio(s.xy, xx + yy - s.xy)


@register_product_metric("vector", symmetric=True, separable=True)
def dot(s: Sums) -> Expression:
    """x·y"""
    return s.xy


@register_product_metric(
    "vector",
    angular=True,
    scale_invariant=lambda alpha: alpha == 0.5,
    separable=True,
    parameters={"alpha": Parameter(0.5, 0, 1)},
)
def asymmetric_cosine(s: Sums, alpha: float | Expression) -> Expression:
    """x·y / ((Σx²)^α (Σy²)^(1−α))"""
    xx, yy = s.squares
    return ratio(s.xy, power(xx, alpha) * power(yy, 1 - alpha))


@register_product_metric(
    "vector",
    range=NONNEGATIVE_RANGE,
    values="walk",
    separable=True,
    parameters={"alpha": Parameter(0.8, 0, 4), "beta": Parameter(0.5, 0, 4)},
)
def rp3beta(s: Sums, alpha: float | Expression, beta: float | Expression) -> Expression:
    """Σ (x/Σx)^α (y/T)^α / (Σy)^β, where T is the feature's total

    A walk has no negative steps, so values below 0 count as missing. The vectors hold
    (v / √T)^α, which spares the join a power per row, and keep v itself as `plain`.
    """
    x_total, y_total = s.totals("plain", sa.column("plain", sa.Double))
    return ratio(s.xy, product(power(x_total, alpha), power(y_total, beta)))


# Set: a feature is present where its value is not 0. a and b are the two sizes.


@register_set_metric(range=UNIT_RANGE, symmetric=True, least_cosine=_convert_tanimoto_to_cosine)
def jaccard(s: Sums) -> Expression:
    """n / (a + b − n)"""
    a, b = s.sizes
    return ratio(s.n, a + b - s.n)


@register_set_metric(range=UNIT_RANGE, symmetric=True, least_cosine=_get_equal_cosine)
def dice(s: Sums) -> Expression:
    """2n / (a + b)"""
    a, b = s.sizes
    return ratio(s.n, (a + b) * 0.5)


@register_set_metric(range=UNIT_RANGE, symmetric=True)
def overlap_coefficient(s: Sums) -> Expression:
    """n / min(a, b)"""
    return ratio(s.n, least(*s.sizes))


@register_set_metric(range=NONNEGATIVE_RANGE, symmetric=True)
def cooccurrence(s: Sums) -> Expression:
    """n"""
    return s.n


@register_set_metric(
    range=UNIT_RANGE, parameters={"alpha": Parameter(1, low=0), "beta": Parameter(1, low=0)}
)
def tversky(s: Sums, alpha: float | Expression, beta: float | Expression) -> Expression:
    """n / (n + α(a − n) + β(b − n))"""
    a, b = s.sizes
    return ratio(s.n, s.n + (a - s.n) * alpha + (b - s.n) * beta)


@register_set_metric(range=UNIT_RANGE)
def confidence(s: Sums) -> Expression:
    """n / a"""
    a, _ = s.sizes
    return ratio(s.n, a)


@register_set_metric(range=NONNEGATIVE_RANGE, symmetric=True)
def lift(s: Sums) -> Expression:
    """n N / (a b), where N is the number of features"""
    a, b = s.sizes
    return ratio(s.n, ratio(a * b, s.features))


@register_set_metric(range=UNIT_RANGE, symmetric=True, part=None, additive=False)
def log_likelihood(s: Sums) -> Expression:
    """1 − 1 / (1 + LLR), where LLR is the log-likelihood ratio of the 2 × 2 table"""
    (a, b), n, total = s.sizes, s.n, s.features

    def build_cell_term(count: Expression, row: Expression, column: Expression) -> Expression:
        # Each count against its expected value, so that independence gives exactly 0.
        return sa.case((count > 0, count * ln(ratio(count * total, row * column))), else_=0.0)

    agreeing = build_cell_term(n, a, b) + build_cell_term(total - a - b + n, total - a, total - b)
    differing = build_cell_term(a - n, a, total - b) + build_cell_term(b - n, total - a, b)
    return 1 - ratio(1, 1 + 2 * (agreeing + differing))
