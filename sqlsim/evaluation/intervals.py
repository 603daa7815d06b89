"""Confidence intervals and paired comparisons that treat the users as a random sample.

A measure is a ratio of sums over users, such as squared errors over ratings. A user's *influence*
is their term in the linearized sampling error. The squared influences sum to the variance, and
the differences between two estimates' influences give a paired comparison.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from statistics import NormalDist, fmean

from sqlsim.results.evaluation import ERROR_MEASURES
from sqlsim.results.rows import Interval

MIN_INTERVAL_USERS = 3
_NORMAL_QUANTILE = NormalDist().inv_cdf(0.975)
_EPSILON = 1e-12


class Estimate:
    """One measure of one model: the mean over folds, of their square roots if `take_root`."""

    def __init__(self, *, take_root: bool = False) -> None:
        self._take_root = take_root
        self._fold_values: list[float] = []
        self._influences: dict[Hashable, float] = defaultdict(float)

    def add_fold(
        self, rows: Sequence[tuple[Hashable, float, float]], value: float | None = None
    ) -> None:
        """Add a fold of (user, amount, weight) rows. `value` defaults to Σ amount / Σ weight."""
        total_weight = math.fsum(weight for _, _, weight in rows)
        mean = math.fsum(amount for _, amount, _ in rows) / total_weight
        if value is None:
            value = math.sqrt(mean) if self._take_root else mean
        self._fold_values.append(value)
        derivative = 1 / (2 * math.sqrt(mean)) if self._take_root and mean else 1
        for user, amount, weight in rows:
            self._influences[user] += derivative * (amount - mean * weight) / total_weight

    @property
    def value(self) -> float:
        return fmean(self._fold_values)

    def compute_interval(self, *, is_proportion: bool) -> tuple[float, float] | None:
        """Compute the 95% confidence interval, or return None if there are too few users.

        A proportion gets Wilson's interval, which is valid near 0. An error measure gets one that
        is symmetric on a logarithmic scale.
        """
        value, user_count = self.value, len(self._influences)
        if user_count < MIN_INTERVAL_USERS:
            return None
        error = self._compute_standard_error(self._influences.values())
        t = _compute_t_quantile(user_count - 1)
        if not is_proportion:
            factor = math.exp(t * error / value) if value else 1
            return value / factor, value * factor
        variance = max(value * (1 - value), 0)
        sample_size = variance / error**2 if error > _EPSILON and variance else user_count
        center = value + t * t / (2 * sample_size)
        margin = t * math.sqrt(variance / sample_size + (t / (2 * sample_size)) ** 2)
        denominator = 1 + t * t / sample_size
        return max((center - margin) / denominator, 0), min((center + margin) / denominator, 1)

    def is_indistinguishable_from(self, other: Estimate) -> bool:
        """Test whether a paired t-test over users finds no difference at the 5% level."""
        left, right = self._influences, other._influences
        differences = [left.get(user, 0) - right.get(user, 0) for user in left | right]
        if len(differences) < MIN_INTERVAL_USERS:
            return True
        error = self._compute_standard_error(differences)
        margin = _compute_t_quantile(len(differences) - 1) * error
        return abs(self.value - other.value) <= margin + _EPSILON

    def _compute_standard_error(self, influences: Iterable[float]) -> float:
        squares = [influence * influence for influence in influences]
        variance = math.fsum(squares) * len(squares) / (len(squares) - 1)
        return math.sqrt(variance) / len(self._fold_values)


class Estimates(dict[str, Estimate]):
    """One model's estimates by measure name, each created on first access."""

    def __missing__(self, measure: str) -> Estimate:
        return self.setdefault(measure, Estimate(take_root=measure == "rmse"))


def compute_intervals(names: Sequence[str], estimates: Sequence[Estimates]) -> Iterator[Interval]:
    """Yield each model's interval for each measure, compared with that measure's best model."""
    for name, model_estimates in zip(names, estimates, strict=True):
        for measure, estimate in model_estimates.items():
            column = (row[measure] for row in estimates if measure in row)
            best = (min if measure in ERROR_MEASURES else max)(column, key=attrgetter("value"))
            interval = estimate.compute_interval(is_proportion=measure not in ("rmse", "mae"))
            low, high = interval or (None, None)
            is_like_best = estimate.is_indistinguishable_from(best)
            yield Interval(name, measure, estimate.value, low, high, is_like_best)


def _compute_t_quantile(degrees_of_freedom: int) -> float:
    """Approximate Student's 97.5% quantile by the Cornish–Fisher series (within 1% from 3 on)."""
    z = _NORMAL_QUANTILE
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / degrees_of_freedom**power for power, term in enumerate(terms, 1))
