"""Benchmarks of Surprise and implicit, which have no wheels for Python 3.15.

These modules run in a separate environment, which `make peers` creates, and never import sqlsim.
"""

from pathlib import Path

PYTHON = Path(__file__).with_name(".venv") / "bin" / "python"
