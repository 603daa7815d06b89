"""`sqlsim.macros_sql`: the metrics for plain SQL."""

from sqlsim.macros import library
from sqlsim.metrics import list_metrics


def macros_sql() -> str:
    """Return a DuckDB script that defines temporary macros for all metrics, custom ones too.

    >>> import duckdb
    >>> connection = duckdb.connect().execute(sqlsim.macros_sql())
    >>> connection.sql("SELECT sqlsim_dot(x, 2) FROM range(4) AS t(x)").fetchall()
    [(12.0,)]
    """
    return library.build_script(list_metrics().values())
