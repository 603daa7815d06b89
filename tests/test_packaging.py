"""Installation from a wheel and a git URL, in a new environment without development tools."""

import json
import shutil
import subprocess
import sys
import venv

import pytest

from tests.conftest import CRITICS, ROOT
from tests.macros.support import fetch_file_rows

pytestmark = pytest.mark.slow


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_wheel(directory):
    run_command(
        sys.executable, "-m", "build", "--outdir", directory, ROOT
    )  # builds the sdist first
    return next(directory.glob("*.whl"))


def create_git_repository(directory):
    """Commit a copy of the working tree, with its uncommitted changes, and return its URL."""
    shutil.copytree(
        ROOT, directory, ignore=shutil.ignore_patterns(".*", "benchmarks", "__pycache__")
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run_command(*git, *command, cwd=directory)
    return f"git+{directory.as_uri()}"


@pytest.mark.parametrize("build_package", [build_wheel, create_git_repository])
def test_the_package_installs_migrates_and_runs_queries(tmp_path, build_package):
    venv.create(tmp_path / "env")
    python, sqlsim = tmp_path / "env/bin/python", tmp_path / "env/bin/sqlsim"
    run_command(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        build_package(tmp_path / "package"),
    )
    for name in ("films.duckdb", "films.sqlite"):
        run_command(sqlsim, "load", name, CRITICS, cwd=tmp_path)
        arguments = ["neighbors", name, "--user", "Toby", "--metric", "pearson", "--format", "json"]
        assert json.loads(run_command(sqlsim, *arguments, cwd=tmp_path))[0]["id"] == "Lisa Rose"
    assert "6 of 6" in subprocess.getoutput(
        f"cd {tmp_path} && {sqlsim} materialize films.sqlite t --of items"
    )
    query_path = run_command(sqlsim, "queries", "neighbors/pearson", cwd=tmp_path).strip()
    assert query_path.startswith(str(tmp_path / "env"))
    assert fetch_file_rows(tmp_path / "films.duckdb", query_path, id="Toby")[0][1] == "Lisa Rose"
