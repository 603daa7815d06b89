"""The options of `connect` that concern the database rather than the ratings."""

import re
from dataclasses import dataclass, field

import sqlalchemy as sa

from sqlsim.engines.planner_config import PlannerConfig
from sqlsim.errors import SqlsimError, validate_boolean, validate_integer, validate_number

TableReference = str | sa.FromClause | sa.SelectBase | sa.TextClause


@dataclass(frozen=True)
class Settings:
    read_only: bool = False
    memory_limit: str | None = None
    threads: int | None = None
    lock_timeout: float = 30.0
    any_source: bool = False
    # The handle's `table`, which decides whose materialized tables it may use.
    source_table: TableReference | None = field(
        default=None, kw_only=True, compare=False, repr=False
    )
    planner: PlannerConfig = field(default_factory=PlannerConfig, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        validate_boolean("any_source", self.any_source)
        validate_number("lock_timeout", self.lock_timeout, 0, 1e6)
        if self.threads is not None:
            validate_number("threads", validate_integer("threads", self.threads), 1, 4096)
        limit = self.memory_limit
        if limit is not None and not re.fullmatch(r"(?i)\d+(\.\d+)? ?[kmgt]i?b", str(limit)):
            raise SqlsimError(
                f"memory_limit {limit!r} is no size. Pass one such as '500MB' or '4GB'."
            )
