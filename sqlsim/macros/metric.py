"""A metric's own macros: its formula, its scores and its neighbours."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from sqlsim.errors import SqlsimError
from sqlsim.functions import Expression, double
from sqlsim.macros import checks, fragments
from sqlsim.macros.macro import MACRO_PREFIX, REQUIRED, Macro, build_table_reference
from sqlsim.metrics import Metric, SimilarityConfig, Sums
from sqlsim.query import pairs
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.vectors import VectorBuilder

type MacroArguments = Mapping[str, Any]  # a macro's parameters, or a file's variables

COLUMNS = ("source", "entity", "feature", "value")
DUPLICATE_DEFAULTS = frozendict(duplicates="error", rated_at=None)
_RESERVED_NAMES = {
    *COLUMNS,
    *DUPLICATE_DEFAULTS,
    *fragments.SCORE_COLUMNS,
    "k",
    "n",
    "x",
    "y",
    "rating",
    "side",
    "every",
}


class MetricMacros:
    def __init__(self, metric: Metric) -> None:
        if name := min(_RESERVED_NAMES & metric.parameters.keys(), default=None):
            raise SqlsimError(
                f"A macro cannot call a parameter of {metric.name} {name!r}. Rename it."
            )
        self.metric, self.defaults = metric, {n: p.default for n, p in metric.parameters.items()}
        columns = tuple((name, sa.column(name, sa.Double)) for name in metric.parameters)
        self.scoring = SimilarityConfig(metric, columns)
        side = {"side": "items"} if metric.values == "residuals" else {}
        self.metric_options: dict[str, Any] = self.defaults | side

    @cached_property
    def formula(self) -> Macro:
        """The formula's macro. Its parameters are statistics; `n` is the overlap."""

        def rename_overlap(element: Any, **options: Any) -> Any:
            return sa.column("n", sa.Double) if element is Sums.n else None

        body = visitors.replacement_traverse(self.scoring.formula, {}, rename_overlap)
        used_names = {
            node.name for node in visitors.iterate(body) if isinstance(node, sa.ColumnClause)
        }
        sums, parameters = self.scoring.sums, self.metric.parameters
        totals = (f"{side}_{name}" for name in sums.entity_totals for side in "xy")
        names = [
            node
            for node in ("n", *sums.aggregates, *totals, "features", *parameters)
            if node in used_names
        ]
        return Macro(
            MACRO_PREFIX + self.metric.name,
            dict.fromkeys(names, REQUIRED),
            lambda **_: body,
            f"{self.metric.name} = {self.metric.summary}" if self.metric.summary else "",
        )

    def adjust_score(
        self, raw: Expression, overlap: Expression, min_overlap: Any = 1, shrinkage: Any = 0
    ) -> Expression:
        limits = pairs.ScoreAdjustment.from_config(self.scoring)
        if (metric_minimum := limits.metric_min_overlap) > 1:
            is_fixed = isinstance(min_overlap, int)
            min_overlap = (
                metric_minimum if is_fixed else sa.func.greatest(min_overlap, metric_minimum)
            )
        bounds = {
            name: value for name in ("low", "high") if math.isfinite(value := getattr(limits, name))
        }
        extras = {name: value for name in ("noise", "lost") if (value := getattr(limits, name))}
        score: Expression = fragments.adjust_score(
            raw, overlap, min_overlap, shrinkage, **bounds, **extras
        )
        return score

    @cached_property
    def pairs(self) -> Macro:
        """The macro for (id, neighbor_id, raw, overlap) of the `query_ids` against all entities."""
        names = dict.fromkeys(
            ("ratings", "query_ids", "is_triangular", *self.metric_options), REQUIRED
        )
        return Macro(
            f"{MACRO_PREFIX}{self.metric.name}_pairs",
            names,
            self._build_pairs,
            "The formula for each pair that shares a feature.",
        )

    def _build_pairs(
        self, ratings: Any, query_ids: Any, is_triangular: Any, **options: Any
    ) -> Query:
        """Build the body of the `pairs` macro: (id, neighbor_id, raw, overlap) for each pair."""
        ctes, scoring, sums = fragments.create_cte_builder(), self.scoring, self.scoring.sums
        rows = build_table_reference(ratings, *fragments.RATING_COLUMNS)
        if self.metric.values == "residuals":
            rows = fragments.build_residuals(ctes, ratings, options["side"])
            scoring = replace(scoring, metric=replace(self.metric, values=None))
        vectors = VectorBuilder(ctes, rows, fragments.ENTITY_AXIS, scoring).stored
        shared = fragments.join_features(vectors, query_ids, is_triangular)
        if self.metric.shift_invariant:  # it is read twice
            shared = ctes.add_cte("joined", sa.select(shared), materialized=False)
        summed = pairs.build_pair_sums(ctes, shared, scoring)
        totals = (
            ctes.add_cte("totals", pairs.select_entity_totals(vectors, sums))
            if sums.entity_totals
            else vectors
        )
        query = pairs.select_with_entity_totals(
            summed, sums, pairs.EntityTotals(totals, totals, pairs.build_feature_count(vectors))
        )
        columns = {
            column.name: getattr(column, "element", column) for column in query.selected_columns
        }
        statistics = {"n": double(columns["overlap"]), **columns, **options}
        raw = self.formula(*(statistics[name] for name in self.formula.parameters)).label("raw")
        return ctes.build_query(
            query.with_only_columns(columns["id"], columns["neighbor_id"], raw, columns["overlap"])
        )

    def select_scores(
        self,
        ctes: CTEBuilder,
        rows: Any,
        arguments: MacroArguments,
        every: Any,
        add_checks: Callable[[Any], Any],
    ) -> Query:
        """Select the scores from the valid `rows`. `add_checks` extends the common checks."""
        ratings = fragments.deduplicate_rows(ctes, rows, arguments["duplicates"])
        options = {name: arguments[name] for name in ("min_overlap", "shrinkage")}
        common_error = checks.check_arguments(
            rows,
            arguments["duplicates"],
            arguments["k"],
            arguments["min_overlap"],
            arguments["shrinkage"],
        )
        error_message = add_checks(
            checks.select_first_error(
                checks.check_metric_options(self.metric, arguments), common_error
            )
        )
        query_ids = ctes.add_cte(
            "ids", sa.select(fragments.resolve_ids(rows, arguments["id"], every, error_message))
        )
        raw_scores = self.pairs(
            ratings,
            query_ids,
            self._is_triangular(every),
            *(arguments[name] for name in self.metric_options),
        )
        return select_with_columns(
            raw_scores, score=self.adjust_score(raw_scores.c.raw, raw_scores.c.overlap, **options)
        )

    def _is_triangular(self, every: Any) -> Any:
        """Return whether only one triangle of the pairs needs to be computed."""
        return every if self.metric.symmetric else False

    def select_top_k(
        self, ctes: CTEBuilder, scores: Query, arguments: MacroArguments, every: Any
    ) -> Query:
        round_score = fragments.get_rounding_macro(self.metric.angular)
        key = round_score(sa.column("score"))
        scores = scores.add_columns((-key if self.metric.distance else key).label("sort_score"))
        min_sort_score = None if self.metric.distance else round_score(arguments["min_score"])
        top_k = fragments.select_top_k(
            ctes.add_cte("scores", scores),
            fragments.QUERY_IDS,
            self._is_triangular(every),
            arguments["k"],
            min_sort_score,
        )
        return ctes.build_query(sa.select(top_k))

    @property
    def _keywords(self) -> dict[str, Any]:
        shared = {"k": 10, "min_overlap": 1, "shrinkage": self.metric.shrinkage, "min_score": None}
        return {**shared, **self.metric_options, **DUPLICATE_DEFAULTS}

    @cached_property
    def neighbors(self) -> Macro:
        def build_body(**arguments: Any) -> Query:
            ctes = fragments.create_cte_builder()
            valid_rows = fragments.select_valid_rows(
                *(arguments[name] for name in (*COLUMNS, "rated_at"))
            )
            rows = ctes.add_cte("rows", sa.select(valid_rows), materialized=False)
            argument_checks = [checks.check_side(arguments["side"])] if "side" in arguments else []
            if self.metric.distance:
                argument_checks.append(
                    (arguments["min_score"].is_not(None), "A distance takes no min_score.")
                )

            def add_checks(common_error: Expression) -> Expression:
                names = ("k", "min_overlap", "shrinkage", "min_score", *self.defaults)
                shadowing_error = checks.check_shadowing(
                    sa.func.row(*(arguments[name] for name in names))
                )
                quoting_error = checks.check_columns(arguments["source"], rows)
                return checks.select_first_error(
                    argument_checks, sa.func.coalesce(quoting_error, shadowing_error, common_error)
                )

            scores = self.select_scores(ctes, rows, arguments, arguments["every"], add_checks)
            return self.select_top_k(ctes, scores, arguments, arguments["every"])

        parameters = dict.fromkeys((*COLUMNS, "id"), REQUIRED) | self._keywords | {"every": False}
        return Macro(f"sqlsim_neighbors_{self.metric.name}", parameters, build_body)

    @cached_property
    def all_neighbors(self) -> Macro:
        def build_body(**arguments: Any) -> Query:
            values = [*arguments.values()]
            values.insert(len(COLUMNS), None)
            return sa.select(self.neighbors(*values, every=True))

        parameters = dict.fromkeys(COLUMNS, REQUIRED) | self._keywords
        return Macro(f"sqlsim_all_neighbors_{self.metric.name}", parameters, build_body)
