"""Imports run one way: down the table in docs/architecture.md, and in no cycle."""

import ast
import re
from graphlib import TopologicalSorter

from tests.conftest import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "sqlsim").rglob("*.py")
}


def find_imports(module):
    nodes = ast.walk(ast.parse(FILES[module].read_text()))
    return {
        name if (name := f"{node.module}.{alias.name}") in FILES else node.module
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sqlsim")
        for alias in node.names
    }


def test_imports_run_down_the_documented_table():
    page = (ROOT / "docs/architecture.md").read_text()
    table = page[page.index("## Packages") :].split("\n## ")[0]
    rows = re.findall(r"(?m)^\| (`.*?) \|", table)
    level = {name: index for index, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    inner = [name for name in FILES if name not in ("sqlsim", "sqlsim.__main__")]
    uses = [(name, used) for name in inner for used in find_imports(name)]
    assert [(a, b) for a, b in uses if level[b.split(".")[1]] < level[a.split(".")[1]]] == []


def test_imports_form_no_cycle():
    assert len([*TopologicalSorter({n: find_imports(n) for n in FILES}).static_order()]) == len(
        FILES
    )


def test_only_the_engines_ask_which_engine_they_are_on():
    engine_check = re.compile(
        r"dialect\.name|backend\.name|isinstance\(.*(DuckDB|SQLite|PostgreSQL|Spark)\b"
    )
    outside = (path for name, path in FILES.items() if not name.startswith("sqlsim.engines"))
    assert [path for path in outside if engine_check.search(path.read_text())] == []
