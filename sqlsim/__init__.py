"""Similar users, similar items and recommendations, computed inside your database.

>>> import sqlsim
>>> db = sqlsim.connect()
>>> _ = db.load({"a": {"x": 1, "y": 1}, "b": {"y": 1, "z": 1}})
>>> db.users.similarity("a", "b", metric="dice")
0.5
"""

# Lazy, so that `sqlsim --help` loads no engine.
lazy from sqlsim.api.database import Database, connect
lazy from sqlsim.api.macros import macros_sql
lazy from sqlsim.api.materialized import MaterializedTable
lazy from sqlsim.api.records import Records
lazy from sqlsim.api.side import Side
lazy from sqlsim.api.similarity import similarity
lazy from sqlsim.errors import DatabaseError, LockedError, RefreshError, SqlsimError, UnknownIdError
lazy from sqlsim.metrics import Parameter, Sums, register_metric
lazy from sqlsim.results.evaluation import Evaluation, Tuning
lazy from sqlsim.results.explanation import Explanation
lazy from sqlsim.results.linkage import Duplicate, Evidence, FieldWeight, Link, Linkage, LinkQuality
lazy from sqlsim.results.matches import Matches
lazy from sqlsim.results.matrix import Matrix
lazy from sqlsim.results.recommendations import Recommendations
lazy from sqlsim.results.reports import Info, LabelReport, LoadReport, RemovalReport
lazy from sqlsim.results.result import Result
lazy from sqlsim.results.review import ReviewableResult
lazy from sqlsim.results.rows import (
    Basis,
    ExplainedRecommendation,
    Interval,
    Match,
    Member,
    Neighbor,
    Pair,
    Prediction,
    Quality,
    RankedNeighbor,
    Reason,
    Recommendation,
    Run,
    SharedFeature,
    Status,
    Trial,
)

__all__ = [
    "Basis", "Database", "DatabaseError", "Duplicate", "Evaluation", "Evidence",
    "ExplainedRecommendation", "Explanation", "FieldWeight", "Info", "Interval", "LabelReport",
    "Link", "LinkQuality", "Linkage", "LoadReport", "LockedError", "Match", "Matches",
    "MaterializedTable", "Matrix", "Member", "Neighbor", "Pair", "Parameter", "Prediction",
    "Quality", "RankedNeighbor", "Reason", "Recommendation", "Recommendations", "Records",
    "RefreshError", "RemovalReport", "Result", "ReviewableResult", "Run", "SharedFeature", "Side",
    "SqlsimError", "Status", "Sums", "Trial", "Tuning", "UnknownIdError", "connect", "macros_sql",
    "register_metric", "similarity",
]  # fmt: skip
