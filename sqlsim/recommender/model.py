"""The validated options of a neighbourhood model: its similarities, and how they are aggregated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.errors import (
    SqlsimError,
    validate_boolean,
    validate_choice,
    validate_integer,
    validate_number,
)
from sqlsim.functions import Expression, double
from sqlsim.metrics import Metric, SimilarityConfig, find_metric
from sqlsim.metrics.scoring import (
    SIMILARITY_OPTIONS,
    TIME_WINDOW_OPTIONS,
    flatten_parameters,
    parse_days,
)
from sqlsim.query.biases import build_bias_join_condition
from sqlsim.query.cte import Query
from sqlsim.query.source import AXES, ITEMS, USERS, Axis, RatingSource, collate_id
from sqlsim.query.trend import TREND_OPTIONS, TrendConfig, require_times
from sqlsim.recommender.fit_options import FIT_OPTIONS, FitConfig
from sqlsim.sources.dataset import Dataset
from sqlsim.tables.reader import TableReader

METHOD_FORMULAS = {
    "average": "Σ s·r / Σ s",
    "centered": "own mean + Σ s·(r − neighbour's mean) / Σ s",
    "baseline": "biases + Σ s·(r − neighbour's biases) / Σ s",
    "sum": "Σ s·r",
}
RECOMMEND_ONLY_OPTIONS = ("include_rated", *FIT_OPTIONS, *TREND_OPTIONS)
OPTIONS = ("by", "method", "neighbors", "damping", "using", *RECOMMEND_ONLY_OPTIONS)


class ModelDefaults(NamedTuple):
    """The defaults of one task. `tuned` applies only without `metric`, `method` and `using`."""

    metric: str
    method: str
    neighbors: int | None
    tuned: Mapping[str, Any]


# Chosen by evaluation. `make quality` measures them.
PREDICT_DEFAULTS = ModelDefaults("pearson_baseline", "baseline", 40, {"damping": 0.1})
RECOMMEND_DEFAULTS = ModelDefaults("rp3beta", "sum", None, {"weighting": "binary", "shrinkage": 5})


@dataclass(frozen=True)
class RecommenderConfig:
    """A neighbourhood model, with the models that it falls back on.

    With a `table` of stored neighbours, `scoring` holds only its metric, half-life and time window.
    The SQL files pass SQL expressions as `neighbors` and `damping`.
    """

    axis: Axis
    scoring: SimilarityConfig
    method: str
    neighbors: Any = None
    damping: Any = 0.0
    table: sa.FromClause | None = None
    using: str | None = None  # the catalog name of `table`
    item_statistics: sa.FromClause | None = None  # as stored by the last refresh of `table`
    eligible_items: sa.FromClause | None = None  # the ids that pass the filters of `table`
    rating_scale: tuple[float, ...] | None = None  # (mean, min, max), if biases are stored
    fallback_models: tuple[RecommenderConfig, ...] = ()  # these extend a list shorter than k
    include_rated: bool = False
    fit: FitConfig | None = None  # None with a `table`, which already holds any fitted weights
    trend: TrendConfig | None = None
    stored_trend: TrendConfig | None = None  # with which `item_statistics` were computed

    @classmethod
    def parse(
        cls,
        options: Mapping[str, Any],
        defaults: ModelDefaults,
        find_table: Callable[[str], TableReader] | None = None,
    ) -> RecommenderConfig:
        """Validate a call's keywords. None selects the default, but `neighbors=None` means all."""
        options = flatten_parameters(options)
        is_prediction = defaults is PREDICT_DEFAULTS
        table_names = options.get("using")
        if not isinstance(table_names, list | tuple):
            table_names = [table_names]
        if not table_names or (len(table_names) > 1 and is_prediction):
            raise SqlsimError(
                f"using takes a table's name, or to recommend a list of them, got {table_names!r}."
            )
        first_model, *fallback_models = (
            cls._parse_tier(options | {"using": name}, defaults, find_table) for name in table_names
        )
        first_model._validate_combination(is_prediction=is_prediction)
        return replace(first_model, fallback_models=tuple(fallback_models))

    @classmethod
    def _parse_tier(
        cls,
        options: Mapping[str, Any],
        defaults: ModelDefaults,
        find_table: Callable[[str], TableReader] | None,
    ) -> RecommenderConfig:
        """Parse `options` whose `using` is None or names a single table."""
        values = {name: value for name, value in options.items() if value is not None}
        metric = find_metric(values.get("metric", defaults.metric))
        for name in options:
            validate_choice("option", name, [*OPTIONS, *SIMILARITY_OPTIONS, *metric.parameters])
        is_prediction = defaults is PREDICT_DEFAULTS
        for name in RECOMMEND_ONLY_OPTIONS if is_prediction else ():
            if values.get(name, False) is not False:
                raise SqlsimError(f"{name} is an option of recommend, not of predict. Remove it.")
        if not values.keys() & {"metric", "method", "using"}:
            values = {**defaults.tuned, **values}
        scoring_options = {name: value for name, value in values.items() if name not in OPTIONS}
        axis = AXES[validate_choice("side for by:", values.get("by", "items"), AXES)]
        reader = None
        if "using" in values:
            assert find_table is not None
            reader = find_table(str(getattr(values["using"], "name", values["using"])))
            axis = USERS if reader.axis is USERS else ITEMS  # records serve as items
            _validate_table(reader, axis, values.get("by"))
            scoring = _parse_stored_scoring(reader, values)
        else:
            scoring = SimilarityConfig.parse({"metric": metric.name, **scoring_options})
        neighbors = options.get("neighbors", defaults.neighbors)
        table_trend = TrendConfig.parse(reader.definition.options) if reader else None
        model = cls(
            axis,
            scoring,
            validate_choice("method", values.get("method", defaults.method), METHOD_FORMULAS),
            None if neighbors is None else validate_integer("neighbors", neighbors),
            validate_number("damping", values.get("damping", 0), minimum=0),
            include_rated=validate_boolean("include_rated", values.get("include_rated", False)),
            fit=FitConfig.parse(values),
            trend=None if is_prediction else TrendConfig.parse(values, table_trend),
        )
        return model if reader is None else model._bind_table(reader, table_trend)

    def _bind_table(self, reader: TableReader, trend: TrendConfig | None) -> RecommenderConfig:
        """Return this model with the neighbours and item statistics that `reader` has stored."""
        rating_scale = reader.item_statistics is not None and reader.definition.scale
        return replace(
            self,
            table=reader.table,
            using=reader.name,
            item_statistics=reader.item_statistics,
            eligible_items=reader.eligible_items,
            rating_scale=tuple(rating_scale) if rating_scale else None,
            stored_trend=None if reader.item_statistics is None else trend,
        )

    def _validate_combination(self, *, is_prediction: bool) -> None:
        """Reject options that contradict each other or the task."""
        if self.fit and (self.axis is not ITEMS or self.method != "sum"):
            raise SqlsimError(
                "fit='ridge' fits weights for by='items' and method='sum', "
                f"got by={self.axis.name!r} and method={self.method!r}."
            )
        if self.method == "sum" and self.damping:
            raise SqlsimError(
                f"damping={self.damping:g} is added to a divisor, and method='sum' has none. "
                "Remove damping, or pass method='average', 'centered' or 'baseline'."
            )
        if self.method == "sum" and is_prediction:
            raise SqlsimError(
                "method='sum' ranks items but predicts no rating. Use it with recommend, or "
                "pass method='average', 'centered' or 'baseline'."
            )

    def to_options(self) -> dict[str, Any]:
        """Return JSON-serializable keywords from which `parse` creates this model again."""
        scoring_options = self.scoring.to_options()
        aggregation_options = {
            "method": self.method,
            "neighbors": self.neighbors,
            "damping": self.damping,
            "include_rated": self.include_rated,
            **(self.fit.to_options() if self.fit else {}),
            **(self.trend.to_options() if self.trend else {}),
        }
        if self.table is None:
            return {"by": self.axis.name, **scoring_options, **aggregation_options}
        using = [tier.using for tier in self.tiers] if self.fallback_models else self.using
        time_options = {name: scoring_options[name] for name in ("half_life", *TIME_WINDOW_OPTIONS)}
        return {"using": using, **time_options, **aggregation_options}

    @property
    def tiers(self) -> tuple[RecommenderConfig, ...]:
        """This model and its fallback models, in the order in which they fill a list."""
        return (self, *self.fallback_models)

    def get_validated_source(self, dataset: Dataset) -> RatingSource:
        """Return the source of `dataset`, after checking that every tier can be applied to it."""
        for tier in self.tiers:
            source = dataset.get_source_for(tier._source_config)
            stored_type: Any = None if tier.table is None else tier.table.c.id.type
            source_type = source.get_id_type(tier.axis)
            if stored_type and stored_type.kind is not source_type.kind:
                raise SqlsimError(
                    f"{tier.using!r} has {stored_type.name} ids, and the {tier.axis.name} have "
                    f"{source_type.name} ids. Refresh it, or use a table with the same id type."
                )
        return source

    def build_snapshot_inputs(self) -> dict[str, Query]:
        """Build the queries that copy every tier's stored tables into a snapshot."""
        inputs = {}
        for index, tier in enumerate(self.tiers):
            if tier.table is not None:
                inputs[f"neighbors_{index}"] = sa.select(tier.table)
            if tier.item_statistics is not None:
                names = ["item_id", "place", "bias", *["trend"] * tier.has_stored_trend]
                columns = tier.item_statistics.c[*names]
                inputs[f"items_{index}"] = sa.select(*columns)
            if tier.eligible_items is not None:
                inputs[f"eligible_{index}"] = sa.select(tier.eligible_items.c.id)
        return inputs

    def bind_snapshot_tables(self, copies: Mapping[str, sa.FromClause]) -> RecommenderConfig:
        """Return this model over the `copies` of its `build_snapshot_inputs`."""
        first_model, *fallback_models = (
            replace(
                tier,
                table=copies.get(f"neighbors_{index}"),
                item_statistics=copies.get(f"items_{index}"),
                eligible_items=copies.get(f"eligible_{index}"),
            )
            for index, tier in enumerate(self.tiers)
        )
        return replace(first_model, fallback_models=tuple(fallback_models))

    def is_eligible(self, item_id: Expression) -> sa.ColumnElement[bool]:
        """Test whether `item_id` passes the `among` and `exclude` that the table was built with."""
        items = self.eligible_items
        if items is None:
            return sa.true()
        if "key" in items.c:  # which is indexed
            is_same_item = build_bias_join_condition(items, item_id)
            return sa.exists().where(is_same_item).correlate_except(items)
        return item_id.in_(sa.select(items.c.id))

    def build_item_id_column(self, rated_item_id: Expression) -> Expression:
        """Build a column with the values of `rated_item_id` and every stored item neighbour."""
        if not self.item_tables:
            return rated_item_id
        neighbor_ids = (sa.select(collate_id(table.c.neighbor_id)) for table in self.item_tables)
        return sa.union_all(sa.select(rated_item_id), *neighbor_ids).subquery().c[0]

    @property
    def item_tables(self) -> list[sa.FromClause]:
        """The tables of item neighbours of all tiers."""
        return [tier.table for tier in self.tiers if tier.table is not None and tier.axis is ITEMS]

    @property
    def ratings_config(self) -> SimilarityConfig:
        """The configuration that determines which ratings are read, and whether with times."""
        configs = (tier._source_config for tier in self.tiers)
        return next((config for config in configs if config.half_life), self.scoring)

    @property
    def _source_config(self) -> SimilarityConfig:
        """`ratings_config` for this tier alone."""
        return self.scoring if self.has_stored_trend else require_times(self.scoring, self.trend)

    @property
    def similarity_metric(self) -> Metric:
        """The metric that says how this model's similarities are rounded and ordered."""
        return self.scoring.metric if self.fit is None else find_metric("dot")

    @property
    def has_stored_trend(self) -> bool:
        """Whether `item_statistics` hold the factors of `trend`, so that no times are read."""
        return self.trend is not None and self.trend == self.stored_trend

    @property
    def popularity_trend(self) -> TrendConfig | None:
        """The first tier's trend, whose recent counts then order the popular items."""
        return next((tier.trend for tier in self.tiers if tier.trend), None)

    @property
    def popularity_table(self) -> sa.FromClause | None:
        """The first tier's `item_statistics` that rank popularity under `popularity_trend`."""
        trend = self.popularity_trend
        tables = (tier.item_statistics for tier in self.tiers if tier.stored_trend == trend)
        return next((table for table in tables if table is not None), None)

    @property
    def includes_self_similarity(self) -> bool:
        """Whether each rated item contributes to its own score."""
        return self.include_rated and self.axis is ITEMS

    @property
    def has_biases(self) -> bool:
        """Whether the baseline uses stored item biases instead of fitting them."""
        return self.method == "baseline" and self.rating_scale is not None

    def select_rating_range(self, ratings: sa.FromClause) -> Query:
        """Select (low, high): the stored rating range, or else that of `ratings`."""
        low: Expression = sa.func.min(ratings.c.rating)
        high: Expression = sa.func.max(ratings.c.rating)
        if self.rating_scale:
            low, high = map(double, self.rating_scale[1:])
        return sa.select(low.label("low"), high.label("high"))

    @property
    def limits_neighbors(self) -> bool:
        """Whether `neighbors` limits each entity's list of neighbours, as a table's k does."""
        return self.neighbors is not None and self.method == "sum"

    @property
    def limits_contributions(self) -> bool:
        """Whether `neighbors` limits the contributions to each (user, item)."""
        return self.neighbors is not None and self.method != "sum"

    @property
    def needs_multiple_passes(self) -> bool:
        """Whether even a single score needs several passes over all the ratings."""
        fits_biases = self.method == "baseline" and not self.has_biases
        return fits_biases or (self.table is None and self.scoring.needs_multiple_passes)

    @property
    def has_time_window(self) -> bool:
        """Whether `since` or `until` is set. An item rated outside the window is still rated."""
        return self.scoring.since is not None or self.scoring.until is not None


def _validate_table(reader: TableReader, axis: Axis, by: str | None) -> None:
    """Check that the table in `using` holds neighbours, and of the side that `by` names."""
    name, definition = reader.name, reader.definition
    if definition.kind != "neighbors":
        raise SqlsimError(
            f"{name!r} holds {definition.kind}. Pass a table of neighbours as using, or read "
            "this one with db.materialized() or plain SQL."
        )
    if by not in (None, axis.name):
        raise SqlsimError(
            f"{name!r} compares {definition.options['of']}, so it cannot serve by={by!r}. "
            "Remove by."
        )


def _parse_stored_scoring(reader: TableReader, options: Mapping[str, Any]) -> SimilarityConfig:
    """Combine a table's metric with the `options` that select and decay the user's ratings."""
    stored_options = reader.definition.options
    for name in options:
        if name in FIT_OPTIONS or name not in (*OPTIONS, "half_life", *TIME_WINDOW_OPTIONS):
            raise SqlsimError(
                f"{name} cannot change the scores that are stored in {reader.name!r}. "
                f"Remove {name}, or materialize another table."
            )
    window = {name: options.get(name) for name in TIME_WINDOW_OPTIONS}
    # Fitted weights are plain positive numbers, whichever metric chose their candidates.
    metric = "dot" if stored_options.get("fit") else stored_options["metric"]
    scoring = SimilarityConfig.parse({"metric": metric, **window})
    # Set after validation, because it decays the contributions whatever the table's metric.
    half_life = options.get("half_life", stored_options.get("half_life"))
    return replace(scoring, half_life=parse_days(half_life))
