"""Helpers that override a handle's planner configuration and record the plans that it chooses."""

import logging
from contextlib import contextmanager
from dataclasses import replace

# Overrides under which a small input takes a blocked plan, with packing and lanes where they apply.
BLOCKED_PLANS = frozendict(max_single_statement_rows=0, min_optimized_join_rows=0)


def configure_planner(db, **overrides):
    """Override fields of the `PlannerConfig` of the handle `db`, and return `db`.

    Call this before `db.records()`, whose private database copies the configuration.
    """
    backend = db._dataset.backend
    planner = replace(backend.settings.planner, **overrides)
    backend.settings = replace(backend.settings, planner=planner)
    return db


class PlanRecorder(logging.Handler):
    """Collects the log records of `log_plan`."""

    def __init__(self):
        super().__init__()
        self.names = []  # of the plans, in order
        self.groupings = set()  # of their blocks: "sparse", "dense" or "lanes"
        self.joined_rows = 0  # the sum of their estimates

    def emit(self, record):
        if hasattr(record, "plan"):
            self.names.append(record.plan)
            self.groupings |= record.groupings
            self.joined_rows += record.joined_rows


@contextmanager
def attach_log_handler(handler, level):
    """Send sqlsim's log records of at least `level` to `handler` within the block, and yield it."""
    logger = logging.getLogger("sqlsim")
    previous_level = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def record_plans():
    """Return a context manager that yields a `PlanRecorder` of the plans chosen in its block."""
    return attach_log_handler(PlanRecorder(), logging.DEBUG)
