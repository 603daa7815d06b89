"""Formats a statement for reading: no redundant names or parentheses, and lines that fit.

After compiling, only white space and redundant syntax are changed. sqlglot's formatter (30.42)
cannot replace this one: it does not parse `name := default` macro parameters, and it rewrites
expressions, such as the log10(x) on which the rounding of ties depends.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import sqlalchemy as sa

from sqlsim.engines.duckdb import functions as functions  # registers DuckDB's spellings
from sqlsim.engines.duckdb.dialect import DuckDBCompiler, DuckDBDialect

LINE_WIDTH = 100
INDENT = "  "

_TOKEN = re.compile(r"'(?:[^']|'')*'|\bCASE\b|\bEND\b|[()]")
_REDUNDANT_SYNTAX = (
    r"SELECT \* (?=FROM)| WHERE true\b(?! [AO])| AS count_\d+(?= FROM)|(?<=NULL) AS anon_+\d+"
)
# Line break patterns, in order of preference, and whether several fragments may share a line.
_BREAKS = [
    (r" (?=UNION ALL)", False),
    (r"(?<!OUTER) (?=FROM |(LEFT OUTER )?JOIN |WHERE |GROUP BY |HAVING |ORDER BY |LIMIT )", True),
    (r"(?<=,) ", True),
    (r" (?=ON |THEN )", False),
    (r" (?=OR (?!REPLACE))", True),
    (r" (?=AND (?!\S+$))", True),
    (r" (?=[<>]=? )", True),
    (r" (?=[-+] )", True),
    (r" (?=[*/] )", True),
]


class ReadableCompiler(DuckDBCompiler):
    """`parameters` are a macro's. They hide columns, which then keep their table's name."""

    def __init__(self, clause: sa.ClauseElement, parameters: Collection[str]) -> None:
        self.functions: list[Any] = []
        self._parameters = parameters
        self._scopes: list[tuple[list[Any], set[str]]] = [([], set())]
        super().__init__(DuckDBDialect(), clause, compile_kwargs={"literal_binds": True})

    def visit_select(self, select: Any, **options: Any) -> Any:  # type: ignore[override]
        tables = [
            table for source in select.get_final_froms() for table in _list_joined_tables(source)
        ]
        counts = Counter(name for table in tables for name in table.c.keys())  # noqa: SIM118
        hidden = {*self._parameters}
        if select._order_by_clauses or select._having_criteria:  # which prefer a label
            hidden |= {c.name for c in select.selected_columns if not _is_column(c)}
        self._scopes.append((tables, {name for name in counts if counts[name] == 1} - hidden))
        try:
            return super().visit_select(select, **options)  # type: ignore[no-untyped-call]
        finally:
            self._scopes.pop()

    def _compose_select_body(
        self, text: str, select: Any, state: Any, columns: list[str], *arguments: Any
    ) -> Any:
        if count := _count_star_columns(select, self._scopes[-1][0]):
            columns = ["*", *columns[count:]]
        return super()._compose_select_body(text, select, state, columns, *arguments)  # type: ignore[no-untyped-call]

    def visit_column(self, column: Any, *arguments: Any, **options: Any) -> str:
        tables, names = self._scopes[-1]
        if column.name in names and column.table in tables:
            options["include_table"] = False
        return super().visit_column(column, *arguments, **options)

    def visit_label(self, label: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(label.element, sa.ColumnClause) and label.element.name == label.name:
            return self.process(label.element, literal_binds=True)
        return super().visit_label(label, *arguments, **options)  # type: ignore[no-untyped-call]

    def visit_function(self, func: Any, *arguments: Any, **options: Any) -> str:
        self.functions.append(func)
        return super().visit_function(func, *arguments, **options)

    def visit_cast(self, cast: Any, **options: Any) -> str:
        inner, type_ = cast.clause, self.process(cast.typeclause, **options)
        if type_ == "DOUBLE" and isinstance(inner, sa.BindParameter):
            return self.process(inner, **options)
        is_atom = isinstance(inner, sa.ColumnClause | sa.Function | sa.Null)
        return ("{}::{}" if is_atom else "CAST({} AS {})").format(
            self.process(inner, **options), type_
        )

    def visit_try_cast(self, cast: Any, **options: Any) -> str:
        value, type_ = (
            self.process(element, **options) for element in (cast.clause, cast.typeclause)
        )
        return f"TRY_CAST({value} AS {type_})"

    def render_literal_value(self, value: Any, type_: Any) -> str:
        if isinstance(value, float) and float(f"{value:g}") == value and abs(value) >= 1e6:
            return re.sub(r"e\+0*", "e", f"{value:g}")
        return super().render_literal_value(value, type_)

    def __str__(self) -> str:
        sql = _remove_parentheses(re.sub(r"\s*\n\s*", " ", self.string))
        sql = re.sub(_REDUNDANT_SYNTAX, "", sql)
        for alias in set(re.findall(r"(?<=\) AS )anon_\d+", sql)):
            sql = sql if f"{alias}." in sql else re.sub(rf" AS {alias}\b", "", sql)
        return sql


def _list_joined_tables(source: Any) -> list[Any]:
    """List the tables of a FROM element, flattening joins."""
    if isinstance(source, sa.FromGrouping):
        return _list_joined_tables(source.element)
    return (
        _list_joined_tables(source.left) + _list_joined_tables(source.right)
        if isinstance(source, sa.Join)
        else [source]
    )


def _is_column(selected: Any) -> bool:
    inner = selected.element if isinstance(selected, sa.Label) else selected
    return isinstance(inner, sa.ColumnClause) and inner.name == selected.name


def _count_star_columns(select: Any, tables: list[Any]) -> int:
    """Count the leading columns that `*` can replace: all those of a CTE or a table macro."""
    is_whole = len(tables) == 1 and (
        isinstance(tables[0], sa.TableClause | sa.Subquery)
        or hasattr(getattr(tables[0], "element", None), "macro")
    )
    column_ids = [*map(id, tables[0].c)] if is_whole else []
    return (
        len(column_ids)
        if [*map(id, select.selected_columns)][: len(column_ids)] == column_ids
        else 0
    )


def _iter_groups(sql: str) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) of each outermost string, parenthesis and CASE."""
    depth = start = 0
    for token in _TOKEN.finditer(sql):
        start = start if depth else token.start()
        depth += (token[0] in ("(", "CASE")) - (token[0] in (")", "END"))
        if not depth:
            yield start, token.end()


def _split_outside_groups(sql: str, pattern: str) -> list[str]:
    """Split `sql` at the spaces that match `pattern` outside all groups."""
    groups = list(_iter_groups(sql))
    offsets = (match.start() for match in re.finditer(pattern, sql))
    cuts = [
        -1,
        *(offset for offset in offsets if not any(a <= offset < b for a, b in groups)),
        len(sql),
    ]
    return [sql[a + 1 : b] for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007


def _remove_parentheses(sql: str) -> str:
    """Remove the parentheses around a whole argument, column, condition or branch."""
    for start, end in reversed(list(_iter_groups(sql))):
        before, group, after = sql[:start], sql[start:end], sql[end:]
        if group.startswith("CASE"):
            group = f"CASE{_remove_parentheses(group[4:-3])}END"
        elif group.startswith("("):
            inner = _remove_parentheses(group[1:-1])
            is_alone = re.search(r"(^|, |(SELECT|WHERE|WHEN|THEN|ELSE) )$", before) and re.match(
                r"$|,| ($|(AS|FROM|GROUP|THEN|WHEN|ELSE|ASC|DESC) )", after
            )
            operand = inner.removeprefix("EXISTS ")
            is_single_group = [*_iter_groups(operand)] == [(0, len(operand))]
            is_case = is_single_group and not re.search(r"\w$", before)
            is_list = (
                re.match(r"SELECT|FROM|WITH", inner)
                or len(_split_outside_groups(inner, r"(?<=,) ")) > 1
            )
            group = inner if (is_alone or is_case) and not is_list else f"({inner})"
        sql = before + group + after
    return sql


def wrap_sql(sql: str, indent: str = "") -> list[str]:
    """Wrap one line of SQL into lines of at most LINE_WIDTH characters."""
    if len(indent + sql) <= LINE_WIDTH:
        return [indent + sql]
    if sql.startswith("WITH "):
        ctes, *main_query = _split_outside_groups(sql, r"(?<=\)) (?=SELECT |FROM )")
        lines = [
            line
            for cte in _split_outside_groups(ctes, r"(?<=,) ")
            for line in _expand_longest_group(cte, indent)
        ]
        return lines + wrap_sql(" ".join(main_query), indent)
    for pattern, may_share in _BREAKS:
        if len(pieces := _split_outside_groups(sql, pattern)) == 1:
            continue
        is_clause = "UNION" in pattern or "FROM" in pattern
        is_argument = "," in pattern and not re.match(r"[A-Z]+ (?!WHEN)", sql)
        hanging = indent if is_clause or is_argument else indent + INDENT
        lines = wrap_sql(pieces[0], indent)
        for piece in pieces[1:]:
            is_apart = is_clause and (len(lines) == 1 or lines[-1].startswith(indent + INDENT))
            if may_share and not is_apart and len(lines[-1]) + len(piece) < LINE_WIDTH:
                lines[-1] += f" {piece}"
            else:
                lines += wrap_sql(piece, hanging)
        return lines
    return _expand_longest_group(sql, indent)


def _expand_longest_group(sql: str, indent: str) -> list[str]:
    """Wrap `sql` by indenting the content of its longest parenthesis or CASE."""
    groups = [(end - start, start, end) for start, end in _iter_groups(sql) if sql[start] != "'"]
    if len(indent + sql) <= LINE_WIDTH or not groups:
        return [indent + sql]
    _, start, end = max(groups)
    if sql[start] == "(":
        head, parts, tail = sql[: start + 1], [sql[start + 1 : end - 1]], sql[end - 1 :]
    else:
        subject, *parts = _split_outside_groups(sql[start + 4 : end - 4], r" (?=WHEN |ELSE )")
        head, tail = sql[: start + 4] + subject, sql[end - 4 :]
    *lines, last = (line for part in parts for line in wrap_sql(part, indent + INDENT))
    ending = [last + tail] if len(last + tail) <= LINE_WIDTH else [last, indent + tail.lstrip()]
    return [indent + head, *lines, *ending]


def format_comment(text: str) -> str:
    return "".join(f"-- {line}\n" for line in textwrap.wrap(" ".join(text.split()), LINE_WIDTH - 3))
