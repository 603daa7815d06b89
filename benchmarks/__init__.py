"""Benchmarks of sqlsim and its peers: `make bench`, or `make bench ARGS=--quick`."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
