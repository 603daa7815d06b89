"""`db.materialized(name)`: lookups in a materialized table."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack, cast

import sqlalchemy as sa

from sqlsim.api.declarations import should_skip_unknown, validate_option_names
from sqlsim.api.options import FilterOptions, RuleOptions
from sqlsim.choices import Unknown
from sqlsim.errors import (
    DatabaseError,
    LockedError,
    SqlsimError,
    validate_boolean,
    validate_integer,
)
from sqlsim.query.source import ITEMS, Axis
from sqlsim.query.types import ColumnType
from sqlsim.results.columns import IdLabels
from sqlsim.results.recommendations import POPULARITY_SOURCE, Recommendations
from sqlsim.results.result import FilePath, Result
from sqlsim.results.rows import Neighbor, Recommendation, Run
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.filter_queries import resolve_filter_queries
from sqlsim.sources.versions import VersionedValue
from sqlsim.tables import catalog, reader
from sqlsim.tables.reader import TableReader
lazy from sqlsim.tables.export import claim_export, export_table, resolve_export_path


class MaterializedTable:
    """A table created by `materialize`. Lookups return the rows of its last refresh."""

    def __init__(self, dataset: Dataset, name: str) -> None:
        self._dataset, self.name = dataset, name
        self._reader = VersionedValue(partial(reader.create_reader, dataset, name), expires=True)

    @property
    def table(self) -> sa.Table:
        """The SQLAlchemy Table, for use in your own queries."""
        return self._reader.get().table

    def neighbors(
        self,
        id: object,
        k: int | None = None,
        *,
        unknown: Unknown = "error",
        **rules: Unpack[RuleOptions],
    ) -> Result[Neighbor]:
        """Return the stored neighbours of `id`, or the first `k`, as (id, score, overlap).

        `rules` filter the stored rows, so fewer than `k` may remain.
        """
        filters = validate_option_names("neighbors", rules, RuleOptions)
        table, rows = self._fetch_stored_list("neighbors", id, k, unknown, filters)
        return Result(Neighbor, rows, {"id": self._fetch_labels(table, table.axis, rows)})

    def recommend(
        self,
        user: object,
        k: int | None = None,
        *,
        unknown: Unknown = "error",
        **rules: Unpack[FilterOptions],
    ) -> Recommendations[Recommendation]:
        """Return the stored recommendations for `user`, or the first `k`: (id, score, support).

        With `unknown="skip"`, a user without stored recommendations gets the popular items.
        """
        filters = validate_option_names("recommend", rules, FilterOptions)
        table, rows = self._fetch_stored_list("recommendations", user, k, unknown, filters)
        labels = self._fetch_labels(table, ITEMS, rows)
        sources = [table.name if support else POPULARITY_SOURCE for *_, support in rows]
        return Recommendations(Recommendation, rows, {"id": labels}, sources)

    def _fetch_labels(self, table: TableReader, axis: Axis, rows: Sequence[Any]) -> IdLabels:
        id_type = cast(ColumnType, table.table.c[1].type)  # of neighbor_id or item_id
        if not table.has_labels:
            return IdLabels(id_type)
        return self._dataset.read_labels(axis, (row[0] for row in rows), id_type)

    def find(self, name: object) -> Any:
        """Return the id that equals `name`, or whose label is `name`."""
        table = self._reader.get()
        if table.source_dataset:
            return table.source_dataset.resolve_id_or_label(table.axis, name)
        if table.fetch_rows(name):
            return name
        return self._dataset.find_id_by_label(table.axis, name) or name

    def runs(self) -> Result[Run]:
        """Return the table's last 100 runs, newest first."""
        return Result(Run, catalog.list_runs(self._dataset.backend, self._reader.get().name))

    def export(self, path: FilePath, *, labels: bool = False) -> None:
        """Atomically write the table to a .parquet, .csv or .sqlite file.

        `labels` adds label columns. If the database has moved and `path` is the table's `export`
        option, this call also allows refreshes to write that file again.
        """
        backend, file = self._dataset.backend, resolve_export_path(path)
        entry = catalog.fetch_entry(backend, self._reader.get().name)
        export_table(backend, entry, file, include_labels=validate_boolean("labels", labels))
        if str(file) == entry.export:
            claim_export(backend, entry)

    def _fetch_stored_list(
        self, kind: str, id: object, k: int | None, unknown: str, rules: Mapping[str, Any]
    ) -> tuple[TableReader, Sequence[Any]]:
        """Return the reader and the first `k` rows of `id`. Raise unless the table is `kind`."""
        table = self._reader.get()
        skip_unknown = unknown != "error" and should_skip_unknown(unknown)
        backend = self._dataset.backend
        rules = rules and resolve_filter_queries(backend, rules, table.result_id_column)
        try:
            rows = table.fetch_rows(id, rules) if table.definition.kind == kind else []
        except LockedError:
            raise
        except DatabaseError:
            rows = []
        if not rows:
            table = self._reader.reload()  # another process may have rebuilt or dropped it
            if table.definition.kind != kind:
                raise SqlsimError(f"{self.name!r} holds {table.definition.kind}, not {kind}.")
            rows = table.fetch_rows_by_id_variants(id, rules, skip_unknown=skip_unknown)
        if k is None:
            return table, rows
        if validate_integer("k", k) > len(rows) == table.definition.options["k"]:
            raise SqlsimError(
                f"{self.name!r} keeps {len(rows)} {kind} for each id, so it cannot give k={k}. "
                "Pass a smaller k, or materialize it with a larger k."
            )
        return table, rows[:k]

    def __reduce__(self) -> tuple[Any, ...]:
        return MaterializedTable, (self._dataset, self.name)

    def __repr__(self) -> str:
        return f"<sqlsim.MaterializedTable {self.name!r}>"
