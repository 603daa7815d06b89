"""Prepares one or two tables for comparison field by field, as `gower` and linkage need them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import sqlalchemy as sa

from sqlsim.choices import FieldType
from sqlsim.errors import SqlsimError
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.records import batch, cells, checks, field_types
from sqlsim.records.batch import RecordTable
from sqlsim.records.features import FeatureConfig
from sqlsim.records.field_types import Field
from sqlsim.records.sources import RecordSource


@dataclass(frozen=True)
class FieldTable:
    """A table's fields. Two tables that were prepared together correspond by position.

    `table` has the columns `entity`, `id` and `within`, and those in `texts`.
    """

    rows: RecordTable  # the unprocessed copy, with the same `entity` and `id`
    table: sa.Table
    fields: Sequence[Field]
    weights: Sequence[float]
    texts: Sequence[Expression]  # each field's cell as text, with NULL for a missing value

    @property
    def within(self) -> Expression | None:
        """One text that is equal for equal `within` values, and NULL if any of them is missing."""
        return self.table.c.within if self.rows.within else None

    @property
    def values(self) -> list[Expression]:
        """Each field's normal form."""
        return [
            build_field_value(self.rows.record_source, field, text)
            for field, text in zip(self.fields, self.texts, strict=True)
        ]


def copy_field_tables(
    workspace: Workspace, sources: Sequence[RecordSource], within: Sequence[Sequence[str]] = ()
) -> list[FieldTable]:
    """Copy `sources`, which are one table or (left, right), and prepare their fields.

    `within` has the names of each source's `within` columns. Entities are numbered in id order,
    from 0 in the last source.
    """
    tables: list[RecordTable] = []
    for source, names in reversed([*zip(sources, within or [()] * len(sources), strict=True)]):
        first_entity = sum(workspace.count_rows(table.table) for table in tables)
        tables.insert(0, batch.load_record_table(workspace, source, names, first_entity))
    return prepare_field_tables(workspace, tables)


def prepare_field_tables(workspace: Workspace, tables: Sequence[RecordTable]) -> list[FieldTable]:
    """Validate one table or (left, right), pair their columns, and infer undeclared types.

    The right table decides an inferred type, and the left one the weights.
    """
    with log_stage("Infer fields"):
        configs = [table.record_source.features.to_fields() for table in tables]
        for table in tables:
            checks.validate_records(workspace.connection, table.record_source, table.table)
        stored_tables = [
            _store_texts(workspace, table, keys)
            for table, keys in zip(tables, batch.build_within_keys(tables), strict=True)
        ]
        all_texts = [
            dict(zip(config.columns, list(stored.c)[3:], strict=True))
            for config, stored in zip(configs, stored_tables, strict=True)
        ]
        names = _choose_columns(workspace, configs, stored_tables, all_texts)
        types = _merge_declared_types(configs, names)
        weights = _merge_weights(configs, names)

        field_tables: list[FieldTable] = []
        right_fields: Sequence[Field] = ()
        for index in reversed(range(len(tables))):
            texts = {name: all_texts[index][name] for name in names[index]}
            source = tables[index].record_source
            fields = _infer_fields(workspace, source, texts, types, right_fields)
            field_table = FieldTable(
                tables[index], stored_tables[index], fields, weights, [*texts.values()]
            )
            field_tables.insert(0, field_table)
            right_fields, types = fields, [field.type for field in fields]
    return field_tables


def build_field_text(cell_text: Expression, features: FeatureConfig) -> Expression:
    """Return the result of `cells.format_cell`, or NULL if it is a missing value."""
    return sa.case((~cells.is_missing(cell_text, features.missing), cell_text))


def build_field_value(source: RecordSource, field: Field, text: Expression) -> Expression:
    """Return the normal form of `text`, reading lists and equal values as other records do."""
    features = source.features
    if field.type == "category":
        is_string = sa.literal(field.name in source.string_columns)
        elements = sa.func.list_distinct(
            cells.parse_categories(text, features.missing, features.list_separator, is_string)
        )
        text = sa.func.nullif(sa.cast(sa.func.to_json(elements), sa.Text), "[]", type_=sa.Text)
    elif field.type == "text":
        text = cells.parse_text(text, features.missing)
    return field_types.build_normal_form(field, text, keeps_markers=True)


def _store_texts(
    workspace: Workspace, table: RecordTable, within_keys: Sequence[Expression]
) -> sa.Table:
    """Store (entity, id, within, text_0, text_1, …) for all the compared columns of `table`."""
    source = table.record_source
    has_keys = sa.and_(sa.true(), *(key.is_not(None) for key in within_keys))
    within = sa.case((has_keys, sa.cast(sa.func.json_array(*within_keys), sa.Text)))
    texts = (
        build_field_text(cells.format_cell(cell), source.features).label(f"text_{index}")
        for index, cell in enumerate(checks.get_feature_cells(source, table.table))
    )
    query = sa.select(
        table.entity.label("entity"), table.table.c.id, within.label("within"), *texts
    )
    return workspace.create_table_as("field_texts", query)


def _choose_columns(
    workspace: Workspace,
    configs: Sequence[FeatureConfig],
    tables: Sequence[sa.Table],
    texts: Sequence[Mapping[str, Expression]],
) -> list[list[str]]:
    """Return the compared columns of each table, in corresponding order."""
    useful_names = [
        field_types.find_useful_columns(workspace, columns) if config.is_automatic else [*columns]
        for config, columns in zip(configs, texts, strict=True)
    ]
    if len(configs) == 1:
        return [useful_names[0] or configs[0].columns]
    pairs = _pair_columns(configs, useful_names)
    if all(config.is_automatic for config in configs):
        # In a few rows any column may be constant, so the larger table decides.
        larger = int(workspace.count_rows(tables[1]) >= workspace.count_rows(tables[0]))
        pairs = [
            *compress(pairs, (pair[larger] in useful_names[larger] for pair in pairs))
        ] or pairs
    return [[left for left, _ in pairs], [right for _, right in pairs]]


def _pair_columns(
    configs: Sequence[FeatureConfig], useful_names: Sequence[Sequence[str]]
) -> list[tuple[str, str]]:
    """Pair two tables' columns by name, or else in order.

    A table whose columns were not named may have others, which are left out.
    """
    left, right = configs
    right_names = {name.casefold(): name for name in right.columns}
    pairs = [
        (name, right_names[name.casefold()])
        for name in left.columns
        if name.casefold() in right_names
    ]
    if not (left.is_automatic or right.is_automatic) and len(pairs) < len(left.columns):
        pairs = []
    paired_names = [{pair[side] for pair in pairs} for side in (0, 1)]
    for candidates in (useful_names, [left.columns, right.columns]):
        left_others, right_others = (
            [name for name in names if name not in paired]
            for names, paired in zip(candidates, paired_names, strict=True)
        )
        if len(left_others) == len(right_others) and (pairs or left_others):
            return [*pairs, *zip(left_others, right_others, strict=True)]
        if pairs and all(
            config.is_automatic or len(pairs) == len(config.columns) for config in configs
        ):
            return pairs
    raise SqlsimError(
        f"The tables' fields cannot be paired: one has {left.columns} and the other "
        f"{right.columns}. Pass fields= with as many columns for each, in the same order."
    )


def _merge_declared_types(
    configs: Sequence[FeatureConfig], names: Sequence[Sequence[str]]
) -> list[FieldType | None]:
    """Return the type that either table declares for each field, or None."""
    types = []
    for paired_names in zip(*names, strict=True):
        declared = {
            field_type
            for config, name in zip(configs, paired_names, strict=True)
            if (field_type := config.fields[name])
        }
        if len(declared) > 1:
            raise SqlsimError(
                f"The fields {' and '.join(map(repr, paired_names))} are paired, but have the "
                f"types {' and '.join(sorted(declared))}. Give both one type."
            )
        types.append(next(iter(declared), None))
    return types


def _merge_weights(configs: Sequence[FeatureConfig], names: Sequence[Sequence[str]]) -> list[float]:
    """Return each field's weight, from the tables that have weights."""
    weight_lists = [
        [config.weights.get(name, 1) for name in table_names]
        for config, table_names in zip(configs, names, strict=True)
        if config.weights
    ]
    if weight_lists and weight_lists[0] != weight_lists[-1]:
        raise SqlsimError(
            f"The tables' fields have the weights {weight_lists[0]} and {weight_lists[-1]}. "
            "Pass the same weights, or only the first table's."
        )
    return weight_lists[0] if weight_lists else [1] * len(names[0])


def _infer_fields(
    workspace: Workspace,
    source: RecordSource,
    texts: Mapping[str, Expression],
    types: Sequence[FieldType | None],
    right_fields: Sequence[Field],
) -> list[Field]:
    """Infer the fields of `texts`. Ambiguous dates and numbers are read as in `right_fields`."""
    fields = field_types.infer_fields(
        workspace,
        texts,
        dict(zip(texts, types, strict=True)),
        dict(zip(texts, right_fields, strict=False)),
    )
    if source.is_copy and source.decimal_separator in (".", ","):  # passed as decimal=
        return [replace(field, decimal_mark=source.decimal_separator) for field in fields]
    return fields
