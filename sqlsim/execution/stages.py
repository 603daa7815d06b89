"""Logging of the stages and plans of a build, refresh or match. No id or value is logged."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

logger = logging.getLogger("sqlsim")


@dataclass
class Stage:
    """A running stage. Its caller sets ``row_count`` to the number of rows that it produced."""

    name: str
    row_count: int | None = None

    @property
    def is_logged(self) -> bool:
        """Whether INFO is enabled. Check this before running a statement only to count rows."""
        return logger.isEnabledFor(logging.INFO)


@contextmanager
def log_stage(name: str) -> Iterator[Stage]:
    """Time the block, and log ``name``, the row count and the seconds at INFO if it succeeds.

    The log record also has the attributes ``stage``, ``row_count`` and ``seconds``.
    """
    stage = Stage(name)
    start_time = time.perf_counter()
    yield stage
    seconds = time.perf_counter() - start_time
    attributes = {"stage": name, "row_count": stage.row_count, "seconds": seconds}
    if stage.row_count is None:
        logger.info("%s: %.3f s", name, seconds, extra=attributes)
    else:
        logger.info("%s: %d rows, %.3f s", name, stage.row_count, seconds, extra=attributes)


def log_plan(name: str, *, joined_rows: float = 0, groupings: Iterable[str] = ()) -> None:
    """Log the chosen plan at DEBUG, with its estimated join size and its blocks' groupings.

    The log record also has the attributes ``plan``, ``joined_rows`` and ``groupings``.
    """
    if not logger.isEnabledFor(logging.DEBUG):
        return
    block_counts = Counter(groupings)
    details = [f"about {joined_rows:,.0f} joined rows"] if joined_rows else []
    details += [f"{count} {grouping} blocks" for grouping, count in block_counts.items()]
    attributes = {"plan": name, "joined_rows": joined_rows, "groupings": set(block_counts)}
    logger.debug("Plan: %s", ", ".join([name, *details]), extra=attributes)
