"""A DuckDB macro whose body is a SQLAlchemy expression or query."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from sqlsim.functions import Expression
from sqlsim.macros.formatter import INDENT, LINE_WIDTH, ReadableCompiler, format_comment, wrap_sql

# Of CTEs and helper macros, so that they shadow none of the user's names.
MACRO_PREFIX = "_sqlsim_"
REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True, eq=False)
class Macro:
    """`build` takes a column for each parameter, by name. Calling the macro gives its SQL call."""

    name: str
    parameters: Mapping[str, Any]  # with their defaults
    build: Callable[..., Any]
    description: str = ""

    @cached_property
    def body(self) -> Any:
        return self.build(**{name: sa.column(name, sa.Double) for name in self.parameters})

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Build the SQL call. A CTE argument is passed as its name."""
        values = [value.name if isinstance(value, sa.TableClause) else value for value in arguments]
        values += (
            sa.column(name).op(":=", precedence=1)(value) for name, value in keywords.items()
        )
        call: Any = sa.Function(self.name, *values, type_=sa.Double)
        call.macro = self
        if not isinstance(self.body, sa.SelectBase):
            return call
        return call.table_valued(
            *(sa.column(column.name, column.type) for column in self.body.selected_columns)
        )

    @cached_property
    def _compiled(self) -> ReadableCompiler:
        return ReadableCompiler(self.body, self.parameters)

    @property
    def dependencies(self) -> list[Macro]:
        """The macros that this macro's body calls."""
        return find_called_macros(self._compiled)

    def format_definition(self, *, temporary: bool = True) -> str:
        signature = ", ".join(
            name
            if default is REQUIRED
            else f"{name} := {ReadableCompiler(_build_literal(default), ())}"
            for name, default in self.parameters.items()
        )
        kind = " TABLE" if isinstance(self.body, sa.SelectBase) else ""
        head = f"CREATE OR REPLACE {'TEMP ' * temporary}MACRO {self.name}({signature}) AS{kind}"
        body, indent = f"{self._compiled};", "" if kind else INDENT
        is_short = len(head) + len(body) < LINE_WIDTH
        lines = [f"{head} {body}"] if is_short else [*wrap_sql(head), *wrap_sql(body, indent)]
        return format_comment(self.description) + "\n".join(lines) + "\n"


def _build_literal(default: object) -> Expression:
    return sa.null() if default is None else sa.literal(default)


def define_helper_macro(build: Callable[..., Any]) -> Macro:
    """Turn `build` into a private macro with the same name, parameters and comment."""
    parameters = {
        name: parameter.default for name, parameter in inspect.signature(build).parameters.items()
    }
    return Macro(MACRO_PREFIX + build.__name__, parameters, build, build.__doc__ or "")


def build_table_reference(
    table: Expression, *columns: str, alias: str | None = None
) -> sa.FromClause:
    """Reference the table, view or CTE whose name is the value of `table`."""
    return sa.func.query_table(table).table_valued(*columns, name=alias)


def find_called_macros(compiled: ReadableCompiler) -> list[Macro]:
    return [function.macro for function in compiled.functions if hasattr(function, "macro")]


def resolve_dependencies(macros: Iterable[Macro]) -> list[Macro]:
    """List `macros` and those that they call, each once and after its dependencies."""
    ordered = (
        dependency
        for macro in macros
        for dependency in (*resolve_dependencies(macro.dependencies), macro)
    )
    return list({macro.name: macro for macro in ordered}.values())
