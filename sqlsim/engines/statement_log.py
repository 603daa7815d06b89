"""Logging of SQL statements at DEBUG, without their parameters, literals or comments."""

import logging
import re

import sqlalchemy as sa

logger = logging.getLogger("sqlsim")

# One pattern serves all dialects. Where they disagree about the end of a token, the match extends
# to the end of the statement, so that the inside of a literal is never taken for SQL.
_TOKEN_PATTERN = re.compile(
    r"""
      (?P<identifier>
          `[^`]*`
        | \[\w[\w ]*'[\w ]*\]                     # SQLite's brackets, around an apostrophe
        | (?<=\.)"[^"]*" | "[^"\\]*"(?=\.)        # quoted, as part of a qualified name
        | [^\W\d][\w$]* | \$\d+                   # unquoted, or a numbered placeholder
      )
    | '(?:[^'\\]|''|\\[^'])*+(?:'|.*)             # a string; \' ends it only in some dialects
    | "(?:[^"\\]|""|\\[^"])*+(?:"|.*)             # a string in Spark, and possibly in SQLite
    | \$(?P<tag>\w*)\$.*?(?:\$(?P=tag)\$|\Z)      # a dollar-quoted string
    | --[^\n]*
    | /\*(?:(?!/\*|\*/).)*+(?:\*/|.*)             # comments nest only in some dialects
    | \d[\w.]*(?:(?<=[eE])[-+]\d+)?
    """,
    re.VERBOSE | re.DOTALL,
)


def redact_literals(sql: str) -> str:
    """Replace each string, number and comment in `sql` with `?`."""
    return _TOKEN_PATTERN.sub(lambda match: match["identifier"] or "?", sql)


def log_statement(engine_name: str, sql: str) -> None:
    """Log the redacted `sql` at DEBUG. Call it directly for a statement that skips SQLAlchemy."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s: %s", engine_name, redact_literals(sql))


def attach_statement_log(engine_name: str, connection: sa.Connection) -> None:
    """Log every statement of `connection`. Unless DEBUG is enabled now, no listener is added."""
    if logger.isEnabledFor(logging.DEBUG):

        @sa.event.listens_for(connection, "before_cursor_execute", named=True)
        def log_execution(statement: str, **event_arguments: object) -> None:
            log_statement(engine_name, statement)
