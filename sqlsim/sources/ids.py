"""Resolves the ids that a caller passes to the ids that a relation stores."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, cast

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.settings import TableReference
from sqlsim.errors import UnknownIdError, format_suggestion
from sqlsim.functions import Expression
from sqlsim.query.cte import Query, encode_json_rows
from sqlsim.query.source import Axis, collate_id
from sqlsim.query.types import ColumnType
from sqlsim.sources import lookups
from sqlsim.sources.columns import resolve_column_name
from sqlsim.sources.relation import Relation, track_relation
from sqlsim.sources.versions import VersionedValue


class IdLookup(ABC):
    """Looks up ids in the column that `get_id_column` returns. It is thread-safe."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @abstractmethod
    def get_id_column(self, axis: Axis) -> Expression:
        """Return the column of the ids on `axis`: the same object until its type changes."""

    def fetch_rows(
        self,
        query: Query,
        parameters: Mapping[str, Any] | None = None,
        *,
        aggregates_entities: bool = False,
    ) -> Sequence[Any]:
        """Run `query`. Pass `aggregates_entities` if it groups all the ratings by entity."""
        with self.backend.read() as connection:
            if aggregates_entities:
                self.backend.configure_entity_aggregation(connection)
            return connection.execute(query, parameters).all()

    def fetch_ids(self, axis: Axis, limit: int) -> list[Any]:
        """Fetch the smallest `limit` ids, in order."""
        query = lookups.select_distinct_ids(self.get_id_column(axis)).limit(limit)
        return [id for (id,) in self.fetch_rows(query)]

    def find_ids(self, axis: Axis, ids: Sequence[object]) -> list[Any]:
        """Return each of `ids` as it is stored, or None if it is unknown."""
        column = self.get_id_column(axis)
        get_statement = self.backend.statements.get_statement
        query = get_statement(lookups.select_existing_ids, column, len(ids) == 1)
        return self._match_id_variants(query, ids)

    def find_ids_in_column(self, column: Expression, ids: Sequence[object]) -> list[Any]:
        """Return each of `ids` as another table's `column` stores it, or None."""
        return self._match_id_variants(lookups.select_existing_ids(collate_id(column)), ids)

    def _match_id_variants(self, query: Query, ids: Sequence[object]) -> list[Any]:
        """Return the first variant of each id that `query` finds, or None."""
        id_type = cast(ColumnType, query.selected_columns[0].type)
        variant_lists = [id_type.get_id_variants(id) for id in ids]
        all_variants = {variant for variants in variant_lists for variant in variants} - {None}
        parameters = {lookups.IDS_PARAMETER.key: encode_json_rows(zip(all_variants))}
        stored_ids = {id for (id,) in self.fetch_rows(query, parameters)}
        return [next(filter(stored_ids.__contains__, variants), None) for variants in variant_lists]

    def resolve_ids(
        self, axis: Axis, ids: Iterable[object], *, skip_unknown: bool = False
    ) -> list[Any]:
        """Return each of `ids` as it is stored. An unknown id raises, or is None if skipped."""
        ids = list(ids)
        stored_ids = self.find_ids(axis, ids)
        return stored_ids if skip_unknown else self.require_existing_ids(axis, ids, stored_ids)

    def require_existing_ids(
        self, axis: Axis, ids: Sequence[object], stored_ids: list[Any]
    ) -> list[Any]:
        """Return `stored_ids`, or raise for the first of `ids` whose stored id is None."""
        for id, stored_id in zip(ids, stored_ids, strict=True):
            if stored_id is None:
                raise self.build_unknown_id_error(axis, id)
        return stored_ids

    def resolve_id_or_label(self, axis: Axis, name: object) -> Any:
        """Return the stored id that equals `name`, or else the one whose label is `name`."""
        (stored_id,) = self.find_ids(axis, [name])
        if stored_id is None and (labelled_id := self.find_id_by_label(axis, name)) is not None:
            (stored_id,) = self.find_ids(axis, [labelled_id])
        return self.require_existing_ids(axis, [name], [stored_id])[0]

    def find_id_by_label(self, axis: Axis, name: object) -> str | None:
        """Return the id, as text, whose stored label is `name`. Only ratings have such labels."""
        return None

    def bind_id(self, axis: Axis, id: object) -> sa.BindParameter[Any]:
        """Return the stored form of `id` as a bound parameter. Raise if it is unknown."""
        return sa.literal(self.resolve_ids(axis, [id])[0], self.get_id_column(axis).type)

    def build_unknown_id_error(self, axis: Axis, id: object) -> UnknownIdError:
        return UnknownIdError(f"Unknown {axis.noun} {id!r}.{self.build_id_hint(axis, id)}")

    def build_id_hint(self, axis: Axis, id: object) -> str:
        """Return a sentence that suggests stored ids for the unknown `id`."""
        query = lookups.select_similar_ids(self.get_id_column(axis), str(id))
        candidates = [candidate for (candidate,) in self.fetch_rows(query)]
        if not candidates:
            return f" There are no {axis.name}."
        examples = ", ".join(map(repr, candidates[:3]))
        return format_suggestion(id, candidates) or f" The {axis.name} have ids such as {examples}."


class TableIds(IdLookup):
    """The ids in the column `column_name` of `table`, which is not read until the first lookup."""

    def __init__(self, backend: Backend, table: TableReference, column_name: str) -> None:
        super().__init__(backend)
        self._table, self._column_name = table, column_name

    def get_id_column(self, axis: Axis) -> Expression:
        return self._ids.get().c.id

    @cached_property
    def _ids(self) -> VersionedValue[sa.Subquery]:
        return track_relation(self.backend, self._table, partial(_select_ids, self._column_name))


def _select_ids(column_name: str, relation: Relation, _: sa.Connection) -> sa.Subquery:
    name = resolve_column_name(
        column_name, relation.column_names, "id_column", relation.description
    )
    id = relation.build_typed_clause([name]).c[name]
    return sa.select(collate_id(id).label("id")).where(id.is_not(None)).subquery()
