"""The metrics by name."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple, TypedDict, Unpack
lazy from importlib.metadata import entry_points

from sqlsim.errors import SqlsimError, get_literal_values, validate_choice
from sqlsim.functions import Expression
from sqlsim.metrics.sums import Sums

type Family = Literal["shared", "vector", "set"]
type Values = Literal["entity_centered", "feature_centered", "residuals", "walk"]

PLUGIN_GROUP = "sqlsim.metrics"


class Parameter(NamedTuple):
    default: float
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True, eq=False)
class Metric:
    """A formula and the traits that the pipeline needs. `register_metric` explains the fields."""

    name: str
    formula: Callable[..., Expression]
    family: Family
    range: tuple[float, float] = (-math.inf, math.inf)
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    symmetric: bool = False
    distance: bool = False
    angular: bool = False
    values: Values | None = None
    shift_invariant: bool = False
    scale_invariant: bool | Callable[..., bool] = False
    part: Callable[[Sums], Expression] | None = None
    additive: bool = False
    shrinkage: float = 0
    degrees_lost: int = 0
    least_overlap: int = 1
    least_cosine: Callable[[float], float] | None = None
    separable: bool = False

    @property
    def summary(self) -> str:
        """The first line of the formula's docstring."""
        return (inspect.getdoc(self.formula) or "").partition("\n")[0]

    @property
    def is_built_in(self) -> bool:
        return self.formula.__module__.startswith("sqlsim.")

    @property
    def undefined(self) -> float | None:
        """What `similarity()` returns for a pair with no score."""
        return None if self.distance else 0.0


_registry: dict[str, Metric] = {}


class Traits(TypedDict, total=False):
    range: tuple[float, float]
    parameters: Mapping[str, Parameter]
    symmetric: bool
    distance: bool
    angular: bool
    values: Values | None
    shift_invariant: bool
    scale_invariant: bool | Callable[..., bool]
    part: Callable[[Sums], Expression] | None
    additive: bool
    shrinkage: float
    degrees_lost: int
    least_overlap: int
    least_cosine: Callable[[float], float] | None
    separable: bool


def register_metric[Formula: Callable[..., Expression]](
    family: Family, **traits: Unpack[Traits]
) -> Callable[[Formula], Formula]:
    """Makes a formula a metric, under the function's name.

    The formula takes a `Sums` and its parameters, and returns a SQL expression that is NULL
    where the score is undefined.

    Args:
        family: "shared" where a missing value is unknown, "vector" where it is 0, and "set"
            where only presence counts.
        range: the lowest and highest score. Rounding errors are clipped to it.
        parameters: the formula's keywords, each a `Parameter(default, low, high)`.
        symmetric: swapping the two entities leaves the score alone. This halves a build.
        distance: the smallest score ranks first.
        angular: a correlation or cosine, ranked on 9 decimals instead of 9 significant digits.
        values: what the formula reads in place of the ratings. "entity_centered" and
            "feature_centered" subtract a mean, "residuals" the biases, and "walk" is rp3beta's.
        shift_invariant: adding a constant to x or y leaves the score alone, so large values can
            be shifted to keep their precision.
        scale_invariant: multiplying x or y by a positive number leaves the score alone, so old
            ratings need not underflow under `half_life`. It may be a function of the parameters.
        part: one feature's term, for `explain`.
        additive: the parts add up to the formula's numerator.
        shrinkage: the default of that option.
        degrees_lost: subtracted from the overlap before shrinking.
        least_overlap: a pair that shares less has no score, whatever `min_overlap` is.
        least_cosine: from a score above 0, the lowest cosine of a pair that reaches it. With
            `min_score`, a build can then skip most pairs.
        separable: the formula is x·y times a function of each entity's totals, which is 1 where
            those are 1. A live `recommend` can then skip most items.
    """
    validate_choice("family", family, get_literal_values(Family))
    for trait in traits:
        validate_choice("trait of a metric", trait, Traits.__annotations__)

    def register(formula: Formula) -> Formula:
        name = formula.__name__
        # A notebook cell or a reloaded module may register its own metric again.
        if name in _registry and _registry[name].formula.__module__ != formula.__module__:
            raise SqlsimError(f"There is already a metric {name!r}. Rename the function.")
        _registry[name] = Metric(name, formula, family, **traits)
        return formula

    return register


@cache
def _load_plugins() -> None:
    for plugin in entry_points(group=PLUGIN_GROUP):
        plugin.load()


def list_metrics() -> dict[str, Metric]:
    _load_plugins()
    return dict(_registry)


def find_metric(name: object) -> Metric:
    if isinstance(name, str) and name in _registry:
        return _registry[name]
    return _registry[validate_choice("metric", name, list_metrics())]
