"""The default search for `recommend`, which refines only the models that survive a first round.

Building neighbours or fitting weights costs far more than scoring users, and a trend costs almost
nothing. So few models are built, and each is scored with and without a trend.
"""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.evaluation.search import Search
from sqlsim.evaluation.specifications import ModelSpecification, Options, parse_specification
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import double
from sqlsim.metrics.scoring import SECONDS_PER_DAY
from sqlsim.query.trend import TREND_OPTIONS

# More users would cost time and seldom change the choice.
SCREENING_SAMPLE_USERS = 5_000
MAX_SAMPLE_USERS = 20_000
OTHER_NEIGHBOR_COUNTS = (30, 400)
# The half-lives are multiples of the horizon, the days that the latest fifth of the ratings span.
HALF_LIFE_HORIZONS = (1, 4)
# An option of the call among these is fixed. The search overrides the similarity's options.
FIXABLE_OPTIONS = ("neighbors", "half_life", "fit", *TREND_OPTIONS)


def _create_entry(metric: str, **options: object) -> Options:
    return {"metric": metric, **options, "weighting": "binary", "neighbors": 100}


INITIAL_SIMILARITY = _create_entry("rp3beta", beta=0.35, shrinkage=5)
OTHER_SIMILARITIES = (
    _create_entry("rp3beta", beta=0.2, shrinkage=0),
    _create_entry("rp3beta", beta=0.35, shrinkage=0),
    _create_entry("rp3beta", beta=0.5, shrinkage=5),
    _create_entry("rp3beta", beta=0.65, shrinkage=20),
    _create_entry("rp3beta", alpha=0.5, beta=0.35, shrinkage=5),
    _create_entry("rp3beta", alpha=0.5, beta=0.6, shrinkage=5),
    _create_entry("asymmetric_cosine", alpha=0.75, shrinkage=5),
)
FITTED_ENTRY = _create_entry("cosine", shrinkage=20, fit="ridge")


class _Trend(NamedTuple):
    horizons: float
    power: float

    def list_adjacent(self) -> list[_Trend]:
        """List this trend and the eight that lie half a step of `TREND_GRID` away."""
        return [
            _Trend(self.horizons * horizon_factor, round(self.power * power_factor, 2))
            for horizon_factor, power_factor in product((0.5, 1, 2), (0.7, 1, 1.4))
        ]


SCREENING_TREND = _Trend(1 / 4, 1)
TREND_GRID = [_Trend(*pair) for pair in product((1 / 16, 1 / 4, 1), (0.5, 1, 2))]


class _RoundResult(NamedTuple):
    survivors: list[Options]  # the entries that are not significantly worse than the best, in order
    best_trend: _Trend | None


class DefaultSearch:
    """Chooses each round's candidates. `horizon_days` is None if the ratings have no times."""

    def __init__(
        self, search: Search, common_options: Options, horizon_days: float | None, is_temporal: bool
    ) -> None:
        self._search, self._common_options = search, common_options
        self._horizon_days, self._is_temporal = horizon_days, is_temporal
        self._fixed_names = {
            name for name in FIXABLE_OPTIONS if common_options.get(name) is not None
        }
        if "neighbors" in common_options:  # None is a value here: all neighbours
            self._fixed_names.add("neighbors")

    def run_rounds(self) -> None:
        """Screen the model families, then refine the similarity, the list length and the trend."""
        entries = [INITIAL_SIMILARITY, FITTED_ENTRY] if self._can_fit() else [INITIAL_SIMILARITY]
        trends = [] if self._horizon_days is None else [SCREENING_TREND]
        survivors, best_trend = self._run_round(entries, trends, SCREENING_SAMPLE_USERS)
        if not (self._is_temporal or best_trend):  # a random split that shows no effect of time
            trends = []

        if survivors[0] is FITTED_ENTRY:
            survivors = [FITTED_ENTRY]
        else:
            entries = [*survivors, *OTHER_SIMILARITIES]
            survivors = self._run_round(entries, trends, SCREENING_SAMPLE_USERS).survivors

        entries = survivors[:3]
        for entry in survivors[:2]:
            entries += _vary_option(entry, "neighbors", OTHER_NEIGHBOR_COUNTS)
        if trends:
            half_lives = map(self._format_duration, HALF_LIFE_HORIZONS)
            entries += _vary_option(survivors[0], "half_life", half_lives)
        survivors = self._run_round(entries, trends, MAX_SAMPLE_USERS).survivors

        if trends:
            survivors, best_trend = self._run_round(survivors[:2], TREND_GRID, MAX_SAMPLE_USERS)
            if best_trend:
                self._run_round(survivors[:1], best_trend.list_adjacent(), MAX_SAMPLE_USERS)

    def _run_round(
        self, entries: Iterable[Options], trends: Iterable[_Trend], sample_size: int
    ) -> _RoundResult:
        """Score each of `entries` without a trend and with each of `trends`."""
        specifications = []
        origins: dict[str, tuple[Options, _Trend | None]] = {}
        for entry, trend in product(entries, [None, *trends]):
            specifications.append(self._create_specification(entry, trend))
            origins.setdefault(specifications[-1].name, (entry, trend))
        ranking = self._search.run_round(specifications, sample_size)
        survivors: list[Options] = []
        for scored in ranking:
            entry, _ = origins[scored.specification.name]
            is_close = scored.estimate.is_indistinguishable_from(ranking[0].estimate)
            if is_close and entry not in survivors:
                survivors.append(entry)
        _, best_trend = origins[ranking[0].specification.name]
        return _RoundResult(survivors, best_trend)

    def _create_specification(self, entry: Options, trend: _Trend | None) -> ModelSpecification:
        """Parse `entry` with `trend`, except for the options that the call has fixed."""
        options = dict(entry)
        if trend is not None:
            options["trend"] = self._format_duration(trend.horizons)
            if trend.power != 1:
                options["trend_power"] = trend.power
        options = {name: value for name, value in options.items() if name not in self._fixed_names}
        return parse_specification(options, self._common_options, ["recommend"])

    def _can_fit(self) -> bool:
        options = self._common_options
        return options.get("by") in (None, "items") and options.get("method") in (None, "sum")

    def _format_duration(self, horizons: float) -> str:
        """Format a multiple of the horizon to two significant digits, as in "14d"."""
        assert self._horizon_days is not None
        days = max(float(f"{horizons * self._horizon_days:.2g}"), 1e-6)
        return f"{days:f}".rstrip("0").rstrip(".") + "d"


def _vary_option(entry: Options, name: str, values: Iterable[object]) -> list[Options]:
    """Return a copy of `entry` for each of the `values` of the option `name`."""
    return [{**entry, name: value} for value in values]


def fetch_horizon_days(workspace: Workspace, events: sa.Table) -> float | None:
    """Fetch the days that the latest fifth of `events` spans, or None if all times are equal."""
    seconds = double(events.c.rated_at)
    query = sa.select(sa.func.count(seconds), sa.func.min(seconds), sa.func.max(seconds))
    ((time_count, earliest, latest),) = workspace.fetch_rows(query)
    if earliest == latest:
        return None
    earlier_times = sa.select(seconds).where(seconds.is_not(None)).order_by(seconds.desc())
    (start,) = workspace.fetch_first_row(earlier_times.offset(time_count // 5))
    return float((latest - start) or (latest - earliest) / 5) / SECONDS_PER_DAY
