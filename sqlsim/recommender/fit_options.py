"""The validated options of `fit`, which replaces item similarities by regression weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlsim.errors import SqlsimError, validate_choice, validate_integer, validate_number

FIT_METHODS = ("ridge",)
FIT_OPTIONS = ("fit", "candidate_count", "regularization")
MAX_CANDIDATE_COUNT = 1000  # the work grows with its square
MIN_REGULARIZATION, MAX_REGULARIZATION = 0.001, 1e12


@dataclass(frozen=True)
class FitConfig:
    """Ridge regression of each item on its `candidate_count` nearest items."""

    candidate_count: int = 50
    regularization: float = 100.0

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> FitConfig | None:
        """Read the `FIT_OPTIONS` from `options`. Return None if `fit` is not set."""
        values = {name: options[name] for name in FIT_OPTIONS if options.get(name) is not None}
        if "fit" not in values:
            for name, value in values.items():
                raise SqlsimError(f"{name}={value!r} needs fit='ridge'.")
            return None
        validate_choice("fit", values["fit"], FIT_METHODS)
        candidate_count = validate_integer(
            "candidate_count", values.get("candidate_count", cls.candidate_count)
        )
        if candidate_count > MAX_CANDIDATE_COUNT:
            raise SqlsimError(
                f"candidate_count must be at most {MAX_CANDIDATE_COUNT}, got {candidate_count}."
            )
        regularization = validate_number(
            "regularization",
            values.get("regularization", cls.regularization),
            MIN_REGULARIZATION,
            MAX_REGULARIZATION,
        )
        return cls(candidate_count, regularization)

    def to_options(self) -> dict[str, Any]:
        """Return the keywords that `parse` reads. Materialized tables store these keys."""
        return {
            "fit": "ridge",
            "candidate_count": self.candidate_count,
            "regularization": self.regularization,
        }
