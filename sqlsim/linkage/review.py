"""Puts the two rows of each pair of a result side by side, with the similarity of each field.

The added columns are `left_NAME`, `right_NAME` and `similarity_NAME`, so none can collide with a
column of the result. A member of a group is paired with its parent in the group's spanning tree.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.linkage.group_links import Link, build_spanning_trees
from sqlsim.linkage.verdicts import Verdict
from sqlsim.loading.raw_table import get_python_type
from sqlsim.query.cte import Query
from sqlsim.records import cells, gower
from sqlsim.records.features import FeatureConfig
from sqlsim.records.field_index import store_field_index
from sqlsim.records.field_tables import copy_field_tables
from sqlsim.records.sources import RecordSource
from sqlsim.sources.columns import resolve_column_name

_NUMBER_TYPES: Mapping[type, sa.types.TypeEngine[Any]] = {int: sa.BigInteger(), float: sa.Double()}
_COUNT_COLUMNS = ("rank", "overlap", "group_size")


@dataclass(frozen=True)
class PairRows:
    """Rows that have the columns `id` and `match_id`."""

    names: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Review:
    """A result's `rows`, which have the columns `names`, and the `sources` that they refer to.

    A result of groups has one source, and `fetch_links`, which returns the links among some ids,
    the best first. `kept_columns` has each source's further columns to show.
    """

    sources: Sequence[RecordSource]
    kept_columns: Sequence[Sequence[str]]
    names: Sequence[str]
    rows: Sequence[Sequence[Any]]
    fetch_links: Callable[[Workspace, Iterable[Any]], Iterable[Link]] | None = None
    is_distance: bool = False
    verdicts: Sequence[Verdict] = ()

    def build_pair_rows(self, workspace: Workspace) -> PairRows:
        """Return the rows. A group's member also gets its group's size and weakest link."""
        if self.fetch_links is None:
            return PairRows(self.names, self.rows)
        group_ids = {row[0]: row[1] for row in self.rows}
        sizes = Counter(group_ids.values())
        member_ids = (row_id for row_id, group_id in group_ids.items() if sizes[group_id] > 1)
        links = self.fetch_links(workspace, member_ids)
        parents, weakest_links = build_spanning_trees(group_ids, links)
        score_name = "match_probability" if "probability" in self.names else "score"
        return PairRows(
            [*self.names, "group_size", "weakest_link", "match_id", score_name],
            [
                (*row, sizes[row[1]], weakest_links.get(row[1]), *parents.get(row[0], (None, None)))
                for row in self.rows
            ],
        )

    def select_side_by_side(self, workspace: Workspace, pairs: PairRows) -> Query:
        """Select `pairs` in their order, followed by the values and similarities of their rows."""
        left_source, right_source = self.sources[0], self.sources[-1]
        types: dict[str, Any] = dict.fromkeys(pairs.names, sa.Double)
        types |= dict.fromkeys(_COUNT_COLUMNS & types.keys(), sa.BigInteger)
        types |= dict.fromkeys({"id", "group_id"} & types.keys(), left_source.id_type)
        types |= dict.fromkeys({"verdict"} & types.keys(), sa.Text)
        types |= {"match_id": right_source.id_type, "position": sa.BigInteger}
        table = workspace.create_table(
            "pairs", types, ((*row, position) for position, row in enumerate(pairs.rows))
        )
        field_names, similarities = _store_similarities(workspace, self.sources, table)
        copies = [
            _copy_columns(workspace, source, [*dict.fromkeys((*names, *kept_names))])
            for source, names, kept_names in zip(
                self.sources, field_names, self.kept_columns, strict=True
            )
        ]
        left, right = copies[0].subquery(), copies[-1].subquery()
        joined = table.outerjoin(left, left.c.id == table.c.id)
        joined = joined.outerjoin(right, right.c.id == table.c.match_id)
        if similarities is not None:
            joined = joined.outerjoin(similarities, similarities.c.position == table.c.position)

        columns: dict[str, Expression] = {name: table.c[name] for name in pairs.names}
        field_pairs = [*zip_longest(field_names[0], field_names[-1])]
        kept_pairs = zip_longest(self.kept_columns[0], self.kept_columns[-1])
        for index, (left_name, right_name) in enumerate([*field_pairs, *kept_pairs]):
            for prefix, side, name in (("left", left, left_name), ("right", right, right_name)):
                if name is not None:
                    columns[f"{prefix}_{name}"] = side.c[f"value_{name}"]
            if similarities is not None and index < len(field_pairs):
                similarity = similarities.c[f"similarity_{index}"]
                columns[f"similarity_{left_name}"] = sa.type_coerce(similarity, sa.Double)
        labelled = (column.label(sa.quoted_name(name, True)) for name, column in columns.items())
        return sa.select(*labelled).select_from(joined).order_by(table.c.position)


def resolve_kept_columns(sources: Sequence[RecordSource], names: Sequence[str]) -> list[list[str]]:
    """Return those of `names` that each source has. Raise for a name that none has."""
    all_names = [source.relation.c.keys() for source in sources]
    choices = [name for name in dict.fromkeys(chain(*all_names)) if not name.startswith("sqlsim_")]
    description = " or ".join(source.name for source in sources)
    resolved = [resolve_column_name(name, choices, "The column", description) for name in names]
    return [
        [column for name in resolved for column in columns if column.casefold() == name.casefold()]
        for columns in all_names
    ]


def _store_similarities(
    workspace: Workspace, sources: Sequence[RecordSource], pairs: sa.Table
) -> tuple[list[list[str]], sa.Table | None]:
    """Return each source's compared columns, and (position, similarity_0, similarity_1, …).

    Vectors, and pooled text columns that cannot be paired, have no similarities.
    """
    with suppress(SqlsimError), workspace.open_table_scope() as retained_tables:
        tables = copy_field_tables(workspace, sources)
        index = store_field_index(workspace, tables)
        left, right = tables[0].table.alias().c, tables[-1].table.alias().c
        entities = sa.select(
            pairs.c.position, left.entity.label("left_entity"), right.entity.label("right_entity")
        ).where(left.id == pairs.c.id, right.id == pairs.c.match_id)
        keys = workspace.create_table_as("pair_entities", entities)
        similarities = gower.select_field_similarities(index, keys).subquery().c
        query = sa.select(keys.c.position, *similarities[2:]).where(
            similarities.left_entity == keys.c.left_entity,
            similarities.right_entity == keys.c.right_entity,
        )
        retained_tables.append(workspace.create_table_as("similarities", query))
        return [[field.name for field in table.fields] for table in tables], retained_tables[-1]
    return [[] if source.features.vector else source.features.columns for source in sources], None


def _copy_columns(workspace: Workspace, source: RecordSource, names: Sequence[str]) -> Query:
    """Select (id, value_NAME, …) from a copy. Numbers keep their type, and the rest is text."""
    shown_source = replace(source, features=FeatureConfig(fields=dict.fromkeys(names)))
    copy = workspace.copy_from("shown_rows", source.backend, shown_source.select_rows())
    columns = []
    for name, cell in zip(names, copy.c[1:], strict=True):
        python_type = get_python_type(source.relation.c[name])
        value = cells.format_cell(cell) if python_type is list else sa.cast(cell, sa.Text)
        if (number_type := _NUMBER_TYPES.get(python_type)) is not None:
            # A SQLite column may hold values of any type, and a cast to an integer rounds.
            number = sa.try_cast(value, number_type)
            is_inexact = sa.cast(number, sa.Text).is_distinct_from(value)
            is_invalid = is_inexact if python_type is int else number.is_(None) & cell.is_not(None)
            if not workspace.fetch_first_row(sa.select(copy.c.id).where(is_invalid)):
                value = number
        columns.append(value.label(sa.quoted_name(f"value_{name}", True)))
    return sa.select(copy.c.id, *columns)
