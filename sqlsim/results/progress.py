"""A progress bar on standard error, drawn only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import Progress, TextColumn

from sqlsim.results.display import escape_control_characters


@contextmanager
def open_progress_bar(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a progress bar. It is indeterminate if `total` is None."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda amount: None
        return

    _, *columns = Progress.get_default_columns()
    text = TextColumn("{task.description}", markup=False)
    with Progress(
        text, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as progress:
        task = progress.add_task(escape_control_characters(description), total=total)
        yield lambda amount: progress.advance(task, amount)
