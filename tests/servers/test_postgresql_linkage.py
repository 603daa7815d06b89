"""Linkage of tables in PostgreSQL."""

import sqlsim
from tests.linkage.support import check_engine_equals_memory


def test_tables_give_the_result_of_frames(pg, url):
    with sqlsim.connect(url) as db:
        check_engine_equals_memory(db)
