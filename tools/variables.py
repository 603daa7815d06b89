"""The DuckDB variables through which a SQL file takes its options."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from sqlsim.functions import Expression
from sqlsim.macros.formatter import ReadableCompiler, format_comment, wrap_sql
from sqlsim.macros.macro import Macro, find_called_macros, resolve_dependencies


def get_variable(name: str) -> Expression:
    return sa.func.getvariable(name)


class ScriptVariables(dict[str, Expression]):
    """Options that are evaluated once, into variables whose names start with `_`."""

    def __init__(self, **defaults: Any) -> None:
        self.definitions: dict[str, Expression] = {}
        for name, default in defaults.items():
            self.define_option(name, default)

    def define_option(self, name: str, default: Any) -> None:
        self.set_variable(name, sa.func.coalesce(get_variable(name), default))

    def set_variable(self, name: str, value: Expression) -> Expression:
        self.definitions[name], self[name] = value, get_variable(f"_{name}")
        return self[name]


def format_header(text: str, variables: Mapping[str, str], settings: str, path: str) -> str:
    variable_lines = "".join(f"--   {name:<12} {meaning}\n" for name, meaning in variables.items())
    return (
        f"{format_comment(f'{text} Its variables, with their defaults:')}{variable_lines}"
        f'-- duckdb -readonly films.duckdb -c "{settings}" -f {path}\n'
    )


def format_script(
    query: sa.ClauseElement, settings: ScriptVariables, first: Macro | None = None
) -> str:
    """Format the macros that `query` needs, then the SET statements, then the query."""
    compiled = ReadableCompiler(query, ())
    macros = resolve_dependencies([*filter(None, [first]), *find_called_macros(compiled)])
    # A macro without a comment stands with the one before it.
    defined = "".join(
        "\n" * bool(macro.description) + macro.format_definition() for macro in macros
    )
    sets = (
        f"SET VARIABLE _{name} = {ReadableCompiler(value, ())};"
        for name, value in settings.definitions.items()
    )
    lines = [line for statement in (*sets, f"{compiled};") for line in wrap_sql(statement)]
    return f"{defined}\n{'\n'.join(lines)}\n"
