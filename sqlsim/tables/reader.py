"""Looks up the stored lists of a materialized table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.functions import Expression, double
from sqlsim.metrics import Metric, find_metric
from sqlsim.metrics.gower import GOWER
from sqlsim.query.cte import Query
from sqlsim.query.ranking import RankingConfig, build_score_predicate
from sqlsim.query.source import AXES, ITEMS, RECORDS, USERS, Axis, collate_id
from sqlsim.query.types import ColumnType
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.ids import IdLookup
from sqlsim.sources.labels import has_labels
from sqlsim.tables import catalog, statistics
from sqlsim.tables.definition import TableDefinition, serialize_source

_ID_PARAMETER: sa.BindParameter[Any] = sa.bindparam("sqlsim_id")


@dataclass(frozen=True)
class TableReader:
    """The metadata and the prepared lookup of one table, as they were when it was created."""

    name: str
    definition: TableDefinition
    has_labels: bool
    id_type_name: str
    id_type: ColumnType = field(compare=False)
    table: sa.Table = field(compare=False)
    # None if the source is stored SQL that the handle was not given, which only a refresh may run.
    source_dataset: IdLookup | None = field(compare=False)
    item_statistics: sa.FromClause | None = field(compare=False)  # only of the handle's ratings
    eligible_items: sa.FromClause | None = field(compare=False)  # None if it filters no items
    _backend: Backend = field(compare=False)
    _fetch: Callable[[Any], Sequence[Sequence[Any]]] = field(compare=False)

    @property
    def axis(self) -> Axis:
        """The axis whose entities have lists in the table."""
        return AXES.get(self.definition.options["of"], RECORDS)

    @property
    def result_id_column(self) -> Expression:
        """The column of the listed ids, under the name that it has in the source."""
        source = self.definition.source
        is_of_users = self.definition.kind == "neighbors" and self.axis is USERS
        role = "user" if is_of_users else "item"
        name = source.get("id_column") or source.get("columns", {}).get(role, f"{role}_id")
        return sa.column(name, self.table.c[1].type)

    def fetch_rows(
        self, id: object, rules: Mapping[str, Any] | None = None
    ) -> Sequence[Sequence[Any]]:
        """Fetch (listed id, score, count) for the list of `id`, in order, after any `rules`."""
        if not rules:
            return self._fetch(self.id_type.parse_id(id))
        return self._fetch_filtered_rows(self.table, rules, self.id_type.parse_id(id))

    def fetch_rows_by_id_variants(
        self, id: object, rules: Mapping[str, Any], *, skip_unknown: bool
    ) -> Sequence[Sequence[Any]]:
        """Fetch the list of the first stored variant of `id`.

        If there is none, raise for an id that the source lacks. With `skip_unknown`, return the
        popular items of a table of recommendations instead.
        """
        ids = self.id_type.get_id_variants(id)
        stored_id = next(filter(self.fetch_rows, ids), None)
        if stored_id is not None:
            return self.fetch_rows(stored_id, rules)
        if self.source_dataset and not skip_unknown:
            self.source_dataset.resolve_ids(self.axis, [id])
        if (
            skip_unknown
            and self.item_statistics is not None
            and self.definition.kind != "neighbors"
        ):
            return self._fetch_filtered_rows(
                self._select_fallback_items(self.item_statistics, id), rules, None
            )
        return []

    def _select_fallback_items(self, popular_items: sa.FromClause, user: object) -> sa.FromClause:
        """Select the stored popular items that may be offered to `user`, who has no stored list."""
        user_ids = [id for id in self.id_type.get_id_variants(user) if id is not None]
        query = sa.select(popular_items).where(~statistics.has_empty_list(self.name, user_ids))
        if (
            isinstance(self.source_dataset, Dataset)
            and user_ids
            and not self.definition.options["recipe"].get("include_rated")
        ):
            # The user's first ratings may be newer than the last refresh.
            ratings = self.source_dataset.source.select_rows().subquery()
            rated_items = sa.select(ratings.c.item_id).where(ratings.c.user_id.in_(user_ids))
            query = query.where(popular_items.c.item_id.not_in(rated_items))
        return query.subquery()

    def _fetch_filtered_rows(
        self, rows: sa.FromClause, rules: Mapping[str, Any], id: object
    ) -> Sequence[Any]:
        """Fetch the list of `id` from the table, or the popular items in `rows`, under `rules`."""
        has_threshold = "min_score" in rules or "max_distance" in rules
        metric_name = self.definition.options.get("metric", "dot") if has_threshold else "dot"
        metric = GOWER if metric_name == GOWER.name else find_metric(metric_name)
        id_type: Any = self.table.c[1].type
        ranking = RankingConfig.parse(metric, id_type, None, **rules)
        arguments = rows, metric, ranking
        if rows is self.table:
            query = self._backend.statements.get_statement(_build_lookup, *arguments)
        else:  # the fallback's rows differ for each user
            query = _build_lookup(*arguments)
        with self._backend.read() as connection:
            return connection.execute(query, {_ID_PARAMETER.key: id}).all()


def _build_lookup(table: sa.FromClause, metric: Metric, ranking: RankingConfig) -> Query:
    """Select the list of `_ID_PARAMETER`, or the popular items, after the rules of `ranking`."""
    ctes = ranking.create_cte_builder()
    ctes.reserve_names(table)
    if "place" in table.c:
        no_score = double(sa.null()).label("score"), sa.literal(0).label("count")
        query = sa.select(table.c.item_id.label("id"), table.c.place.label("rank"), *no_score)
    else:
        key, id, rank, score, count = table.c
        query = sa.select(collate_id(id).label("id"), rank, score, count).where(
            collate_id(key) == _ID_PARAMETER
        )
        if ranking.min_score is not None:
            query = query.where(build_score_predicate(metric, double(score), ranking.min_score))
    query = query.where(ranking.build_candidate_predicate(ctes, query.selected_columns.id))
    id, rank, score, count = ranking.apply_attribute_rules(
        ctes, query, "id", lambda rows: [rows.c.rank], _ID_PARAMETER
    ).c
    return ctes.build_query(sa.select(id, score, count).order_by(rank))


def create_reader(dataset: Dataset, name: str) -> TableReader:
    """Create a reader of the table `name`. `dataset` is the handle's, and may not be its source."""
    backend = dataset.backend
    entry = catalog.fetch_entry(backend, name)
    with backend.read() as connection:
        types = catalog.describe_managed_table(backend, connection, entry)
        is_labeled = has_labels(connection, backend.list_tables(connection))
    if types is None:
        raise catalog.build_dropped_table_error(entry.name)
    table, definition = catalog.build_result_table(backend, entry.table, types), entry.definition
    key, *value_columns = (column for column in table.c if column.name != "rank")
    query = (
        sa.select(*value_columns)
        .where(collate_id(key) == sa.bindparam("id"))
        .order_by(table.c.rank)
    )
    source: IdLookup | None = definition.create_dataset(backend)
    if sql := definition.source.get("sql"):
        source = dataset if serialize_source(dataset).get("sql") == sql else None
    id_type, fetch = types[key.name], backend.prepare_lookup(query, "id")
    items = None
    if definition.has_items and definition.kind != "neighbors":
        items = statistics.select_stored_statistics(entry.name, types["item_id"])
    elif definition.has_items and serialize_source(dataset) == definition.source:
        is_of_items = definition.options["of"] == ITEMS.name
        items = statistics.select_stored_statistics(
            entry.name,
            id_type if is_of_items else dataset.source.get_id_type(ITEMS),
            with_trend="trend" in definition.options,
        )
    return TableReader(
        entry.name,
        definition,
        is_labeled,
        id_type.name,
        id_type,
        table,
        source,
        items,
        _select_eligible_items(entry.name, definition, table),
        backend,
        fetch,
    )


def _select_eligible_items(
    name: str, definition: TableDefinition, table: sa.Table
) -> sa.FromClause | None:
    """Select the ids that passed the `among` and `exclude` of a table of item neighbours.

    Where the last refresh stored no items, only the table's own neighbours are known to pass.
    """
    options = definition.options
    is_filtered = any(options.get(option) is not None for option in ("among", "exclude"))
    if not is_filtered or definition.kind != "neighbors" or options["of"] == USERS.name:
        return None
    if not definition.has_items:
        return sa.select(collate_id(table.c.neighbor_id).label("id")).distinct().subquery()
    items = statistics.select_stored_statistics(name, cast(ColumnType, table.c.id.type))
    return sa.select(items.c.item_id.label("id"), items.c.key).where(items.c.place > 0).subquery()
