"""Builds the common table expressions (CTEs) of one statement."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from sqlsim.functions import Expression, json_field, json_items

Query = sa.Select[*tuple[Any, ...]]

type RowFetcher = Callable[[Query], Sequence[Any]]


class MaterializationHint(sa.TextClause):
    """The MATERIALIZED keyword of a CTE. An engine without it compiles it to nothing."""

    inherit_cache = True


class MaterializeUnlessIndexed(MaterializationHint):
    """Inlines a CTE, except on an engine that would scan the ratings again at each reference."""

    inherit_cache = True


MATERIALIZE_UNLESS_INDEXED = MaterializeUnlessIndexed("NOT MATERIALIZED")


class LookupJoin(sa.Join):
    """An inner join that looks up one row of a CTE for each row of its left side."""

    inherit_cache = True


class CTEBuilder:
    """Collects a statement's CTEs, under names that hide neither each other nor a user's table."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._reserved_names: set[str] = set()
        self._ctes: list[sa.CTE] = []

    def reserve_names(self, clause: sa.ClauseElement) -> None:
        """Reserve the table names in a user's SQL, so that no CTE hides one of them."""
        for element in visitors.iterate(clause):
            if isinstance(element, sa.TableClause | sa.CTE):
                self._reserved_names.add(str(element.name).lower())  # a quoted name ignores lower()
            elif isinstance(element, sa.TextualSelect | sa.TextClause):
                self._reserved_names.update(re.findall(r"\w+", str(element).lower()))

    def add_cte(
        self,
        name: str,
        query: Query | sa.CompoundSelect[Any],
        *,
        materialized: bool | MaterializationHint | None = None,
    ) -> sa.FromClause:
        """Add `query` as a CTE with a unique name, and return a reference to it.

        `materialized=False` inlines it at each reference, so that predicates reach the indexes.
        `materialized=True` computes it once. By default, engines materialize what is used twice.
        """
        name = self._prefix + name
        unique_name, count = name, 1
        while unique_name in self._reserved_names:
            count += 1
            unique_name = f"{name}_{count}"
        self._reserved_names.add(unique_name)
        cte = query.cte(unique_name)
        if isinstance(materialized, bool):
            materialized = MaterializationHint(
                "MATERIALIZED" if materialized else "NOT MATERIALIZED"
            )
        if materialized is not None:
            cte = cte.prefix_with(materialized)
        self._ctes.append(cte)
        # Later CTEs refer to it by name alone, so that SQLAlchemy does not recurse through all.
        return sa.table(unique_name, *(sa.column(column.name, column.type) for column in cte.c))

    def add_json_rows(
        self, name: str, types: Mapping[str, Any], data: sa.BindParameter[str]
    ) -> sa.FromClause:
        """Add a CTE with the rows in `data`, which is one parameter from `encode_json_rows`."""
        items = json_items(data).table_valued("value", name="json_rows")
        fields = (
            json_field(
                sa.type_coerce(sa.null(), type_), items.c.value, sa.literal(index, sa.Integer)
            ).label(column)
            for index, (column, type_) in enumerate(types.items())
        )
        return self.add_cte(name, sa.select(*fields).select_from(items), materialized=True)

    def build_query(self, query: Query) -> Query:
        """Return `query` with the CTEs nested in it, so that it can be a subquery anywhere."""
        return query.add_cte(*self._ctes, nest_here=True)


def encode_json_rows(rows: Iterable[Sequence[Any]]) -> str:
    return json.dumps(list(rows), default=str, ensure_ascii=False)


def build_insert(table: sa.TableClause, query: Query) -> sa.Insert:
    return sa.insert(table).from_select(list(table.c), query)


def substitute_columns(expression: Expression, columns: Mapping[str, Expression]) -> Expression:
    """Return `expression` with each column that `columns` names replaced by its value there."""

    def replace_column(element: Any, **options: Any) -> Any:
        return columns.get(element.name) if isinstance(element, sa.ColumnClause) else None

    return visitors.replacement_traverse(expression, {}, replace_column)


def select_with_columns(rows: sa.FromClause, **columns: sa.ColumnElement[Any]) -> Query:
    """Select all columns of `rows`, with `columns` replaced or added."""
    all_columns = {
        **dict(rows.c.items()),
        **{name: expression.label(name) for name, expression in columns.items()},
    }
    return sa.select(*all_columns.values())
