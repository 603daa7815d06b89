"""Metrics: formulas over the sums of a pair, and the options that go with them."""

from sqlsim.metrics import formulas as formulas  # fills the registry
from sqlsim.metrics.registry import Metric, Parameter, find_metric, list_metrics, register_metric
from sqlsim.metrics.scoring import DEFAULT_METRIC, WEIGHTINGS, SimilarityConfig
from sqlsim.metrics.sums import Sums

__all__ = [
    "DEFAULT_METRIC",
    "WEIGHTINGS",
    "Metric",
    "Parameter",
    "SimilarityConfig",
    "Sums",
    "find_metric",
    "list_metrics",
    "register_metric",
]
