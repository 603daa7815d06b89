import pytest

pytest.register_assert_rewrite(
    "tests.recommender.bounds_contract",
    "tests.recommender.serving_contract",
    "tests.recommender.fallback_contract",
    "tests.recommender.fit_contract",
    "tests.recommender.trend_contract",
)
