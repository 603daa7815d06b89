"""The metric of records that are compared field by field. It is not in the registry.

Its terms are similarities of typed values, not products of vectors, so it applies to no ratings.
"""

from sqlsim.functions import Expression, ratio
from sqlsim.metrics.registry import Metric


def gower(weighted_similarity_sum: Expression, weight_sum: Expression) -> Expression:
    """Σ weight · similarity / Σ weight, over the fields that both rows have

    It ranges from 0 to 1, and 1 − gower is Gower's distance. It is undefined for two rows that
    have no field in common.
    """
    return ratio(weighted_similarity_sum, weight_sum)


GOWER = Metric("gower", gower, "shared", range=(0, 1), symmetric=True, additive=True)
