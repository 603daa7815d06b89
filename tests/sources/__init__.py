import pytest

pytest.register_assert_rewrite(
    "tests.sources.own_tables_contract", "tests.sources.versions_contract"
)
