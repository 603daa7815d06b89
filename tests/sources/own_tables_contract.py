"""Tests of an application's tables as sources, which tests/servers also runs on PostgreSQL."""

import pytest

import sqlsim

ORDERS = [(1, "tea", 2), (1, "tea", 4), (1, "jam", 1)]


class TestEveryEngine:
    @pytest.mark.parametrize("name", ["quantity", "units_sold", "teas"])
    def test_duplicate_counts_need_a_policy(self, open_table, name):
        columns, options = f"user_id int, item_id varchar(9), {name} int", {"rating_column": name}
        db = open_table(ORDERS, columns, **options)
        for call in (lambda: db.items.neighbors("jam"), lambda: db.items.materialize("t")):
            with pytest.raises(sqlsim.SqlsimError, match="duplicates='sum'"):
                call()
        for rows, policy, teas in ((ORDERS, "sum", 6), (ORDERS, "last", 3), (ORDERS[1:], None, 4)):
            db = open_table(rows, columns, duplicates=policy, **options)
            assert db.items.similarity("jam", "tea", "dot") == teas

    def test_a_table_without_a_usable_row_names_the_cause(self, open_table):
        db = open_table(
            [(1, 1, "good"), (2, 1, "bad")], "user_id int, item_id int, rating varchar(9)"
        )
        for call in (lambda: db.items.materialize("t"), lambda: db.items.neighbors(1)):
            with pytest.raises(sqlsim.SqlsimError, match=r"'rating' holds no finite.*'good'"):
                call()
        assert db.info().unusable == 2
        with pytest.raises(sqlsim.SqlsimError, match="'user_id' holds no user"):
            open_table([(None, 1, 3)], "user_id int, item_id int, rating int").items.matrix()

    def test_an_empty_text_is_no_id(self, open_table):
        rows = [("a", 1, 2), ("a", 2, 3), ("", 1, 5), ("", 2, 5)]
        db = open_table(rows, "user_id varchar(9), item_id int, rating int")
        assert (db.items.similarity(1, 2, "dot"), db.info().unusable) == (6, 2)
