"""The `sqlsim` program."""

import atexit
import gc
import sys
from io import TextIOWrapper

from sqlsim.cli import main


def run() -> None:
    """Configure the process for a short-lived command, and run the command line."""
    # Garbage collection of the imported modules, during the run and at exit, slows a command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, TextIOWrapper):  # the locale's encoding may be unable to encode an id
        sys.stdout.reconfigure(encoding="utf-8")
    main()


if __name__ == "__main__":
    run()
