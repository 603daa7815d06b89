"""The -v and -vv flags, which print the `sqlsim` logger's records on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager
lazy import logging

import click


@contextmanager
def _use_stderr_handler(level: int) -> Iterator[None]:
    """Print the `sqlsim` logger's records of at least `level`, and restore the logger on exit."""
    logger = logging.getLogger("sqlsim")
    previous_level = logger.level
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)


def _enable_logging(context: click.Context, parameter: click.Parameter, verbosity: int) -> None:
    if verbosity:
        # The root context is closed even if a later argument of the command fails to parse.
        level = logging.INFO if verbosity == 1 else logging.DEBUG
        context.find_root().with_resource(_use_stderr_handler(level))


verbose_option = click.option(
    "-v",
    "--verbose",
    count=True,
    expose_value=False,
    callback=_enable_logging,
    help="Log each stage on standard error. -vv also logs each plan and SQL statement.",
)
