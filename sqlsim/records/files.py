"""Reads files and frames of records into a private table, and gives each row an id."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace, open_persistent_workspace
from sqlsim.functions import Expression
from sqlsim.loading import summaries, values
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.raw_table import RawTable, get_python_type, store_rows, translate_read_errors
from sqlsim.loading.readers.files import find_files
from sqlsim.loading.readers.inputs import get_input_name, read_input, resolve_inputs
from sqlsim.query.cte import Query
from sqlsim.query.types import ID_PARSERS, TEXT_ARRAY
from sqlsim.records.cells import map_list
from sqlsim.records.features import FeatureConfig
from sqlsim.records.sources import FILE_OPTIONS, RecordSource, find_id_candidates
from sqlsim.sources.columns import AUTO, ColumnChoice, choose_column
from sqlsim.sources.relation import Relation

# The readers expect ratings unless they are given column names. These match no header.
_ANY_COLUMNS = ("*",)
_ID = "sqlsim_id"
_POSITION_COLUMNS = _FILE_INDEX, _ROW_INDEX, _FRAME_INDEX = (
    "sqlsim_file",
    "sqlsim_row",
    "sqlsim_index",
)


def load_data_source(
    backend: Backend, data: Any, features: FeatureConfig, options: Mapping[str, Any]
) -> RecordSource:
    """Copy `data`, which is files or a frame, into a private DuckDB with `backend`'s limits."""
    id_column = options.get("id_column", AUTO)
    reader_options = {name: options[name] for name in (*FILE_OPTIONS, "missing") if name in options}
    expected_columns = features.columns or _ANY_COLUMNS
    config = LoadConfig(layout="long", expected_columns=expected_columns, **reader_options)
    raw_tables: list[RawTable] = []
    tables: list[sa.Table] = []
    number_samples: list[str] = []
    with open_persistent_workspace(backend) as workspace, log_stage("Read records") as stage:
        for source in resolve_inputs(data, config):
            with translate_read_errors(get_input_name(source)):
                raw_table = read_input(workspace, source, config)
                raw_tables.append(raw_table)
                names = raw_table.column_names
                resolved = features.resolve_column_names(names, raw_table.name)
                if {*map(str.lower, names)} != {*map(str.lower, raw_tables[0].column_names)}:
                    raise SqlsimError(
                        f"{raw_table.name} has other columns than {raw_tables[0].name}."
                    )
                id_names = find_id_candidates(names, id_column, resolved, raw_table.name)
                compared_names = (
                    [*filter(None, names)] if features.is_automatic else resolved.columns
                )
                tables.append(
                    _store_rows(workspace, raw_table, len(tables), compared_names, id_names, config)
                )
                for name in (*resolved.numbers, *resolved.vector):
                    number_samples += raw_table.get_sample_values(names.index(name))
        first, table = raw_tables[0], _concatenate_tables(workspace, tables)
        features = features.resolve_column_names(first.column_names, first.name)
        id_name = _choose_id_column(workspace, table, first, id_column, features)
        other_names = (
            name
            for name, column in zip(first.column_names, first.columns, strict=True)
            if name and name != id_name and get_python_type(column) is not bytes
        )
        features = features.add_automatic_fields(other_names, first.name)
        id = _build_id(workspace, table, raw_tables, id_name, uses_index=id_column is not None)
        columns = (column for column in table.c if column.name not in _POSITION_COLUMNS)
        rows = workspace.create_table_as("records", sa.select(id.label(_ID), *columns))
        workspace.drop_tables(table)
        relation = Relation.inspect(workspace.backend, workspace.connection, rows, set())
        if stage.is_logged:
            stage.row_count = workspace.count_rows(rows)
    return RecordSource(
        workspace.backend,
        relation.build_typed_clause(),
        _ID,
        features,
        first.name,
        values.detect_decimal_separator(number_samples, first.separator, config),
        is_copy=True,
        notes=tuple(dict.fromkeys(config.notes)),
        string_columns=frozenset(
            name for index, name in enumerate(first.column_names) if index in first.text_columns
        ),
    )


def _store_rows(
    workspace: Workspace,
    raw_table: RawTable,
    file_index: int,
    compared_names: Sequence[str],
    id_names: Sequence[str],
    config: LoadConfig,
) -> sa.Table:
    """Store the records of one input with their positions, without any summary rows."""
    used_names = [*compared_names, *id_names]
    for name in used_names:
        if raw_table.column_names.count(name) > 1:
            raise SqlsimError(f"{raw_table.name} has two columns named {name!r}. Rename one.")
    # DuckDB cannot tell Name from name, so of two such columns the used one stays.
    pairs = [*zip(raw_table.column_names, raw_table.columns, strict=True)]
    unique = {name.lower(): (name, cell) for name, cell in pairs}
    unique |= {name.lower(): (name, cell) for name, cell in pairs if name in used_names}
    cells = {name or "unnamed": _convert_cell(cell) for name, cell in unique.values()}
    positions = (
        sa.cast(sa.literal(file_index), sa.Integer).label(_FILE_INDEX),
        sa.cast(sa.func.row_number().over() - 1, sa.BigInteger).label(_ROW_INDEX),
        *(level.label(_FRAME_INDEX) for level in raw_table.index[:1]),
    )
    labelled_cells = (cell.label(sa.quoted_name(name, True)) for name, cell in cells.items())
    query = sa.select(*positions, *labelled_cells)
    table = store_rows(workspace, _trim_cells(query, cells) if raw_table.is_untyped_text else query)
    if raw_table.separator:
        summaries.check_units_row(raw_table, config)
        row_index, columns = table.c[_ROW_INDEX], {name: table.c[name] for name in cells}
        id = next(iter(id_names), None)
        if summary_rows := summaries.find_summary_rows(
            workspace, raw_table, row_index, columns, id, config
        ):
            workspace.connection.execute(sa.delete(table).where(row_index.in_(summary_rows)))
    return table


def _trim_cells(query: Query, names: Collection[str]) -> Query:
    """Trim the text columns among `names`, and drop the rows in which all `names` are blank.

    One expression over a list serves all columns. With one for each, DuckDB's planning time is
    quadratic in their number.
    """
    rows = query.subquery()
    texts = [name for name in names if get_python_type(rows.c[name]) is not list]
    lists = [name for name in names if get_python_type(rows.c[name]) is list]
    if not texts:
        return query
    elements = sa.func.list_value(*(rows.c[name] for name in texts))
    trimmed = map_list(elements, lambda cell: values.parse_text_id(cell, True)).label(
        "sqlsim_cells"
    )
    untouched = [rows.c[name] for name in (_FILE_INDEX, _ROW_INDEX, *lists)]
    *others, cells = sa.select(*untouched, trimmed).subquery().c
    columns = (
        sa.func.list_extract(cells, sa.literal_column(str(number)), type_=sa.Text).label(
            rows.c[name].name
        )
        for number, name in enumerate(texts, 1)
    )
    is_filled = sa.or_(
        sa.func.list_count(cells) > 0, *(column.is_not(None) for column in others[2:])
    )
    return sa.select(*others, *columns).where(is_filled)


def _convert_cell(cell: Expression) -> Expression:
    """Cast a column to text if its type, such as NULL or a struct, has no comparison here."""
    if '"NULL"' in getattr(cell.type, "name", "") and get_python_type(cell) is list:
        return sa.cast(cell, TEXT_ARRAY)
    return values.cast_to_text(cell) if get_python_type(cell) is object else cell


def _concatenate_tables(workspace: Workspace, tables: Sequence[sa.Table]) -> sa.Table:
    """Append `tables` by column name. A column whose type differs between them becomes text."""
    if len(tables) == 1:
        return tables[0]
    by_name = [{str.lower(column.name): column for column in table.c} for table in tables]
    queries: list[list[Expression]] = [[] for _ in tables]
    for name, first in by_name[0].items():
        columns: list[Expression] = [table_columns[name] for table_columns in by_name]
        if len({getattr(column.type, "name", "VARCHAR") for column in columns}) > 1:
            if all(get_python_type(column) is list for column in columns):
                columns = [sa.cast(column, TEXT_ARRAY) for column in columns]
            else:
                columns = [*map(_convert_to_text, columns)]
        for query, column in zip(queries, columns, strict=True):
            query.append(column.label(first.name))
    result = store_rows(workspace, sa.select(*queries[0]))
    for query in queries[1:]:
        workspace.insert_from(result, sa.select(*query))
    workspace.drop_tables(*tables)
    return result


def _convert_to_text(cell: Expression) -> Expression:
    """Build the SQL text of `cell`: JSON for a list, and "7" for the float 7.0."""
    if get_python_type(cell) is list:
        return values.cast_to_text(sa.func.to_json(cell))
    return values.parse_text_id(cell, False)


def _is_unique(workspace: Workspace, column: Expression) -> bool:
    is_unique = sa.func.count(column.distinct()) == sa.func.count()
    return bool(workspace.fetch_scalar(sa.select(is_unique)))


def _choose_id_column(
    workspace: Workspace,
    table: sa.Table,
    raw_table: RawTable,
    id_column: ColumnChoice,
    features: FeatureConfig,
) -> str | None:
    """Return the id column's name, if any. Of several candidates, it is the only unique one."""
    candidates = find_id_candidates(raw_table.column_names, id_column, features, raw_table.name)
    if len(candidates) > 1:
        unique_names = [name for name in candidates if _is_unique(workspace, table.c[name])]
        candidates = unique_names or candidates
    return choose_column("id", candidates, raw_table.name)


def _build_id(
    workspace: Workspace,
    table: sa.Table,
    raw_tables: Sequence[RawTable],
    name: str | None,
    *,
    uses_index: bool,
) -> Expression:
    """Return the id column `name`, or else a pandas frame's index, or else row numbers from 1."""
    raw_table = raw_tables[0]
    if name is not None:
        index, id = raw_table.column_names.index(name), table.c[name or "unnamed"]
        if raw_table.is_untyped_text:
            _validate_ids_present(workspace, table, raw_tables, id)
        is_text = any(
            part.column_names.index(name) in part.text_columns
            for part in raw_tables
            if name in part.column_names
        )
        return id if is_text else _narrow_id(workspace, id, raw_table.get_sample_values(index))
    if not (raw_table.index and uses_index):
        return sa.func.row_number().over()
    id = table.c[_FRAME_INDEX]
    if (
        len(raw_table.index) > 1
        or get_python_type(id) not in ID_PARSERS
        or not _is_unique(workspace, id)
    ):
        raise SqlsimError(
            f"The index of {raw_table.name} cannot be the id, which must be one unique value for "
            "each row. Pass frame.reset_index(), or name a column with id_column."
        )
    return id if len(raw_table.columns) in raw_table.text_columns else _narrow_id(workspace, id, ())


def _validate_ids_present(
    workspace: Workspace, table: sa.Table, raw_tables: Sequence[RawTable], id: Expression
) -> None:
    position = table.c[_FILE_INDEX], table.c[_ROW_INDEX]
    if row := workspace.fetch_first_row(
        sa.select(*position).where(id.is_(None)).order_by(*position)
    ):
        raw_table = raw_tables[row[0]]
        raise SqlsimError(
            f"{raw_table.name}, {raw_table.describe_location(row[1])} has no id in column "
            f"{id.name!r}. Give it one, delete it if it is not a record, or pass id_column=None "
            "to number the rows."
        )


def _narrow_id(workspace: Workspace, id: Expression, sample: Sequence[str]) -> Expression:
    """Convert `id` to integers if every value is one, as a load does, and otherwise to text."""
    if get_python_type(id) not in (str, float):
        return id
    text = values.parse_text_id(values.strip_zero_fraction(workspace, id, sample), False)
    integer = values.parse_integer_id(text, values.try_cast_integer(text), False)
    is_mixed = workspace.fetch_first_row(
        sa.select(text).where(text.is_not(None), integer.is_(None))
    )
    return text if is_mixed else integer


def get_file_version(data: Any) -> object:
    """Return a value that changes with the files in `data`, or None for a frame or a stream."""
    paths = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(path, str | os.PathLike) and path != "-" for path in paths):
        return None
    stats = (
        (file.name, file.source.stat())
        for file in find_files(paths)
        if isinstance(file.source, Path)
    )
    return [(name, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size) for name, stat in stats]
