"""A metric with its validated options."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from typing import Any

from sqlsim.choices import Weighting
from sqlsim.errors import (
    SqlsimError,
    get_literal_values,
    validate_choice,
    validate_integer,
    validate_number,
)
from sqlsim.functions import Expression
from sqlsim.metrics.registry import Metric, find_metric
from sqlsim.metrics.sums import Sums

DEFAULT_METRIC = "tanimoto"
WEIGHTINGS = get_literal_values(Weighting)
TIME_WINDOW_OPTIONS = ("since", "until")
SIMILARITY_OPTIONS = (
    "metric",
    "min_overlap",
    "shrinkage",
    "weighting",
    "half_life",
    *TIME_WINDOW_OPTIONS,
    "max_frequency",
)
SECONDS_PER_DAY = 86400.0

# For each family, the weightings that it accepts, and why it rejects the others.
_ALLOWED_WEIGHTINGS = {
    "vector": ({*WEIGHTINGS, "half_life"}, ""),
    "set": ({"binary"}, "counts only whether a feature is present"),
    "shared": ({"log"}, "compares ratings on their own scale"),
}


@dataclass(frozen=True)
class SimilarityConfig:
    """How a pair is scored. The SQL files put expressions where Python has numbers."""

    metric: Metric
    parameters: tuple[tuple[str, Any], ...] = ()
    min_overlap: Any = 1
    shrinkage: Any = 0.0
    weighting: str | None = None
    half_life: float | None = None  # days
    since: float | None = None  # seconds since 1970, as is `until`
    until: float | None = None
    max_frequency: int | None = None
    spans: tuple[tuple[str, str], ...] = ()  # `since` and `until`, where they are relative to now
    is_dense: bool = False  # whether 0 is a value under a vector metric too

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> SimilarityConfig:
        """Validate a call's scoring keywords. None stands for an option's default."""
        options = flatten_parameters(options)
        explicit_options = {name: value for name, value in options.items() if value is not None}
        metric = find_metric(explicit_options.get("metric", DEFAULT_METRIC))
        for name in options:
            validate_choice(
                f"option for {metric.name}:", name, [*SIMILARITY_OPTIONS, *metric.parameters]
            )
        weighting, max_frequency = (
            explicit_options.get("weighting"),
            explicit_options.get("max_frequency"),
        )
        scoring = cls(
            metric,
            tuple(
                (name, validate_number(name, explicit_options.get(name, default), low, high))
                for name, (default, low, high) in metric.parameters.items()
            ),
            validate_integer("min_overlap", explicit_options.get("min_overlap", 1), minimum=0),
            validate_number(
                "shrinkage", explicit_options.get("shrinkage", metric.shrinkage), minimum=0
            ),
            None if weighting is None else validate_choice("weighting", weighting, WEIGHTINGS),
            parse_days(explicit_options.get("half_life")),
            parse_timestamp("since", explicit_options.get("since")),
            parse_timestamp("until", explicit_options.get("until")),
            None if max_frequency is None else validate_integer("max_frequency", max_frequency),
            tuple(
                (name, span)
                for name in TIME_WINDOW_OPTIONS
                if (span := _format_duration(explicit_options.get(name)))
            ),
        )
        scoring._validate_combination()
        return scoring

    def _validate_combination(self) -> None:
        """Reject the options that do not suit the metric or each other."""
        name = self.metric.name
        if self.metric.distance and self.shrinkage:
            raise SqlsimError(
                f"shrinkage would bring thinly supported pairs closer under {name}. "
                "Use min_overlap, or a similarity such as euclidean."
            )
        allowed, reason = _ALLOWED_WEIGHTINGS[self.metric.family]
        if self.metric.values == "residuals":
            allowed = set()  # the biases are those of the ratings themselves
        for weight in (self.weighting, self.half_life and "half_life"):
            if weight and weight not in allowed:
                raise SqlsimError(
                    f"{weight} makes no sense with {name}, which {reason}. "
                    "Leave it out, or use a vector metric such as cosine."
                )
        if self.since is not None and self.until is not None and self.since >= self.until:
            raise SqlsimError("since must be earlier than until. Swap them, or leave one out.")

    def to_options(self) -> dict[str, Any]:
        """Return JSON-compatible keywords that `parse` turns into this configuration."""
        return {
            "metric": self.metric.name,
            "min_overlap": self.min_overlap,
            "shrinkage": self.shrinkage,
            "weighting": self.weighting,
            "half_life": self.half_life,
            "since": self.since,
            "until": self.until,
            "max_frequency": self.max_frequency,
            **dict(self.parameters),
            **dict(self.spans),
        }

    @cached_property
    def _traced_formula(self) -> tuple[Sums, Expression]:
        sums = Sums()
        return sums, self.metric.formula(sums, **dict(self.parameters))

    @property
    def sums(self) -> Sums:
        """The aggregates and totals that the formula reads."""
        return self._traced_formula[0]

    @property
    def formula(self) -> Expression:
        return self._traced_formula[1]

    @property
    def canonical_definition(self) -> str:
        """A text that changes whenever the metric's definition does."""
        sums = self.sums
        parts = {"": self.formula, **sums.windows, **sums.aggregates, **sums.entity_totals}
        compiled = {name: part.compile() for name, part in parts.items()}
        metric = self.metric
        # A digest of this text is stored, so these values and their order must not change.
        fields = (
            metric.name, metric.family, metric.range, metric.parameters, metric.symmetric,
            metric.distance, metric.angular, metric.values, metric.shift_invariant,
            metric.scale_invariant, metric.part, metric.additive, metric.shrinkage,
            metric.degrees_lost, metric.least_overlap, metric.least_cosine, metric.separable,
        )  # fmt: skip
        traits = [trait for trait in fields if not callable(trait)]
        return repr([traits, [(name, str(sql), sql.params) for name, sql in compiled.items()]])

    @property
    def sums_key(self) -> object:
        """A key that is equal for configurations with the same vectors and pair sums."""
        metric, parts = self.metric, (self.sums.windows | self.sums.aggregates).items()
        compiled = {name: part.compile() for name, part in parts}
        terms = repr([(name, str(sql), sql.params) for name, sql in compiled.items()])
        walk_exponent = dict(self.parameters)["alpha"] if metric.values == "walk" else None
        vectors = metric.family, metric.values, walk_exponent, self.weighting, self.max_frequency
        decay = self.half_life and (self.half_life, self.is_scale_invariant)
        return vectors, decay, terms, metric.shift_invariant, self.may_cancel

    @property
    def effective_min_overlap(self) -> int:
        """The overlap below which a pair has no score."""
        return int(max(self.min_overlap, self.metric.least_overlap))

    @property
    def uses_time(self) -> bool:
        return (self.half_life, self.since, self.until) != (None, None, None)

    @property
    def is_scale_invariant(self) -> bool:
        trait = self.metric.scale_invariant
        return trait(**dict(self.parameters)) if callable(trait) else trait

    @property
    def may_cancel(self) -> bool:
        """Whether rounding error in a sum x·y of mixed signs could decide a rank."""
        metric = self.metric
        # A tiny cosine is taken for rounding error, unless decay can make real scores that small.
        is_zeroed_by_magnitude = metric.angular and self.half_life is None
        return "sum_xy" in self.sums.terms and not (
            is_zeroed_by_magnitude or metric.values == "walk"
        )

    @property
    def is_reversible(self) -> bool:
        """Whether the sums of the pair (a, b) also give the score of (b, a)."""
        return self.metric.symmetric or self.sums.is_product

    @property
    def needs_multiple_passes(self) -> bool:
        """Whether transforming the vectors takes several passes over all the ratings."""
        is_weighted = self.weighting in ("tfidf", "bm25") or self.half_life is not None
        return is_weighted or self.metric.values == "residuals"

    @property
    def is_local(self) -> bool:
        """Whether a pair's score depends only on the ratings of its two entities."""
        return (
            self.metric.values in (None, "entity_centered")
            and self.weighting in (None, "binary", "log")
            and self.half_life is None
            and self.max_frequency is None
            and not self.sums.counts_features
        )


def flatten_parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with the items of its `parameters` dict merged into it."""
    other_options = dict(options)
    parameters = other_options.pop("parameters", None) or {}
    if not isinstance(parameters, Mapping):
        raise SqlsimError(f"parameters takes a dict such as {{'gamma': 0.5}}, not {parameters!r}.")
    return other_options | dict(parameters)


_DURATION = re.compile(r"(\d+\.?\d*) ?(h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?|)")


def parse_days(value: object, name: str = "half_life") -> float | None:
    """Return the duration `value` in days. It is a number of days, a timedelta or text."""
    if value is None:
        return None
    if isinstance(value, timedelta):
        value = value.total_seconds() / SECONDS_PER_DAY
    elif isinstance(value, str):
        if not (match := _DURATION.fullmatch(value.strip().lower())):
            raise SqlsimError(f"{name} {value!r} is no duration. Write '12h', '30d' or '8w'.")
        value = float(match[1]) * {"h": 1 / 24, "w": 7}.get(match[2][:1], 1)
    count = validate_number(name, value)
    if count <= 0:
        raise SqlsimError(f"{name} must be more than 0 days, not {value!r}.")
    return count


def _format_duration(value: object) -> str | None:
    """Return `value` as text if it is a duration such as "90d". A bare number is a timestamp."""
    if isinstance(value, timedelta):
        return f"{value.total_seconds() / SECONDS_PER_DAY:.9f}d"
    match = isinstance(value, str) and _DURATION.fullmatch(value.strip().lower())
    return match[0] if match and match[2] else None


def parse_timestamp(name: str, value: object) -> float | None:
    """Return a date, ISO text, number or duration before now as seconds since 1970."""
    if value is None:
        return None
    if span := _format_duration(
        value
    ):  # in whole seconds, so that a statement can serve several calls
        return float(round(time.time() - SECONDS_PER_DAY * (parse_days(span, name) or 0)))
    if not isinstance(value, str | date):
        return validate_number(name, value, -1e11, 1e11)
    try:
        timestamp = datetime.fromisoformat(str(value))
    except ValueError:
        raise SqlsimError(
            f"{name} {value!r} is no date. Write 2024-03-31, 2024-03-31T18:00 or a span: 90d."
        ) from None
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
