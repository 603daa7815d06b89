"""Runs the examples in the README, the manual and the docstrings."""

import doctest
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import sqlsim
from sqlsim.metrics import registry
from tests.conftest import CRITICS, ROOT, SHARED_DATA
from tests.helpers import METRICS

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These pages' shell commands run too. Other pages name files that do not exist here.
PAGES_WITH_COMMANDS = {
    "README.md",
    "linkage.md",
    "recipes.md",
    "records.md",
    "serving.md",
    "sql-files.md",
    "tables.md",
}


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    shutil.copy(CRITICS, tmp_path)
    for name, target in {
        "examples": ROOT / "examples",
        "queries": ROOT / "queries",
        "movielens": SHARED_DATA / "movielens-small",
    }.items():
        (tmp_path / name).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))


def run_doctest(test):
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(report)


def run_console(block):
    for command, expected_output in re.findall(
        r"(?m)^\$ (.*\n(?:> .*\n)*)((?:(?!\$ ).*\n)*)", block
    ):
        if not command.startswith("make "):
            script = command.replace("\n> ", "\n")
            process = subprocess.run(
                ["bash", "-c", script], capture_output=True, text=True, check=False
            )
            assert (process.returncode, process.stdout) == (0, expected_output), (
                command + process.stderr
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, working_directory):
    namespace, text = {"sqlsim": sqlsim, "__name__": "page"}, page.read_text("utf-8")
    for language, block in re.findall(r"(?ms)^```([^\n]*)\n(.*?)^```", text):
        if language == "console" and page.name in PAGES_WITH_COMMANDS:
            run_console(block)
        elif language == "python" and ">>>" in block:
            test = doctest.DocTestParser().get_doctest(block, namespace, page.name, str(page), 0)
            run_doctest(test)
            namespace = test.globs
        elif language == "python" or ("needs MovieLens" in language and SHARED_DATA.is_dir()):
            exec(block, namespace)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked_text = (page.parent / target if target else page).read_text("utf-8")
        headings = [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            for heading in re.findall(r"(?m)^#+ (.*)", linked_text)
        ]
        assert not anchor or anchor in headings, (target, anchor)


def test_docstrings(working_directory):
    module_infos = pkgutil.walk_packages(sqlsim.__path__, "sqlsim.")
    modules = [
        sqlsim,
        *(
            import_module(module_info.name)
            for module_info in module_infos
            if not re.search("__main__|engines", module_info.name)
        ),
    ]
    tests = [
        test for module in modules for test in doctest.DocTestFinder().find(module) if test.examples
    ]
    assert len(tests) > 10
    for test in tests:
        with sqlsim.connect() as db:
            db.load(CRITICS)
            test.globs.update(db=db, sqlsim=sqlsim)
            run_doctest(test)


def test_every_metric_has_a_row_in_the_manual():
    rows = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs" / "metrics.md").read_text("utf-8"))
    assert set(METRICS) <= set(rows)
    assert f"its {len(METRICS)} metrics" in (ROOT / "README.md").read_text("utf-8")
