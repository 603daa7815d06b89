"""The baskets layout: each list of items is a user who gave those items a rating of 1."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise, takewhile
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.loading import values
from sqlsim.loading.layouts import detection
from sqlsim.loading.layouts.wide import parse_wide_table
from sqlsim.loading.options import MAX_LINE_BYTES, LoadConfig
from sqlsim.loading.raw_table import SAMPLE_ROWS, RawTable, build_reader_call, get_python_type
from sqlsim.loading.readers import delimited, formats, frames, memory
from sqlsim.loading.readers.files import ChunkReader, InputFile
from sqlsim.loading.readers.headers import TextRow, get_row_width, is_row_id_header
from sqlsim.loading.readers.inputs import get_input_name, read_input
from sqlsim.loading.staging import ID_ROLES, RatingColumns
from sqlsim.query.types import TEXT_ARRAY
from sqlsim.sources.columns import AUTO, resolve_column_name

_ITEM_HEADER = re.compile(r"\W*(items?|products?)[ _]?\(?s?\)?\d*\W*|V\d+", re.IGNORECASE)


def parse_baskets(workspace: Workspace, source: Any, options: LoadConfig) -> RatingColumns:
    """Parse a frame, a file or Python lists of items as (basket, item) rows."""
    options.reject_column_options(allowed_roles=["user"])
    name = get_input_name(source)
    if frames.is_frame(source) or (isinstance(source, InputFile) and source.is_parquet):
        return _parse_raw_table(read_input(workspace, source, options), options)
    if not isinstance(source, InputFile):
        return _parse_lists(workspace, name, source, options)
    file, options = formats.convert_workbook_to_csv(workspace, source, options)
    with file.open_text(options.encoding) as read_chunk:
        if file.suffix in formats.JSON_SUFFIXES:
            return _parse_lists(workspace, name, formats.parse_json(name, read_chunk), options)
        return _parse_text(workspace, name, read_chunk, options)


def _reject_other_layouts(name: str, rows: Sequence[TextRow]) -> None:
    """Raise if the sample `rows` are evidently a long table or a matrix."""
    if reason := detection.find_basket_mismatch(rows):
        raise SqlsimError(f"{name} holds no baskets, since {reason}. Pass layout='long'.")
    if detection.has_item_columns(rows):
        raise SqlsimError(
            f"{name} holds no baskets, since it has a column for each item. Pass layout='wide' "
            "and missing=0."
        )


def _detect_basket_ids(
    name: str, rows: Sequence[TextRow], options: LoadConfig, *, has_id_header: bool = False
) -> bool:
    """Return whether each basket starts with its id. Raise if `rows` are ambiguous."""
    user_column = options.columns.get("user", AUTO)
    if user_column is not AUTO:
        if user_column not in (None, "1") and not has_id_header:
            raise SqlsimError(f"A basket's id can only come first in {name}. Pass user_column=1.")
        return user_column is not None
    has_ids = has_id_header or detection.has_leading_ids(rows)
    if has_ids is None:
        raise SqlsimError(
            f"The first values in {name}, from {rows[0][0]!r} on, could be items or the baskets' "
            "ids. Pass user_column=1 for ids, or user_column=None for items."
        )
    if has_ids:
        options.notes.append(f"Took the first value of each basket in {name} as its id.")
    return has_ids


def _build_rating_columns(
    name: str, id: Expression, item: Expression, has_ids: bool, **fields: Any
) -> RatingColumns:
    """Wrap the (`id`, `item`) columns. Unless `has_ids`, `id` is a generated row number."""
    user = id if has_ids else sa.cast(id, sa.BigInteger)
    generated_id_role = None if has_ids else "user"
    return RatingColumns(
        name,
        {"user": user, "item": item},
        lambda *_: name,
        generated_id_role=generated_id_role,
        **fields,
    )


def _parse_raw_table(raw_table: RawTable, options: LoadConfig) -> RatingColumns:
    """Parse a frame that is one-hot, has a list column, or has one padded basket in each row."""
    names, columns = raw_table.column_names, raw_table.columns
    rows = [names, *raw_table.sample]
    if detection.is_one_hot(rows):
        return parse_wide_table(raw_table, options, one_hot=True)
    list_columns = [column for column in columns if get_python_type(column) is list]
    if not list_columns:
        _reject_other_layouts(raw_table.name, rows)
    elif columns[0] is list_columns[0] and len(columns) > 1:
        raise SqlsimError(f"Put the baskets' ids before their lists in {raw_table.name}.")
    user_column = options.explicit_columns.get("user")
    id_index = 0
    if user_column not in (None, "1"):
        id_index = names.index(
            resolve_column_name(user_column, names, "user_column", raw_table.name)
        )
    has_id_header = bool(user_column) or is_row_id_header(names[0]) or bool(list_columns)
    has_ids = len(columns) > len(list_columns) and _detect_basket_ids(
        raw_table.name, raw_table.sample, options, has_id_header=has_id_header
    )
    cells = [
        values.parse_text_id(column, False)
        for index, column in enumerate(columns)
        if not has_ids or index != id_index
    ]
    items = sa.cast(list_columns[0], TEXT_ARRAY) if list_columns else sa.func.list_value(*cells)
    id = columns[id_index] if has_ids else sa.func.row_number().over()
    item = sa.func.unnest(items, type_=sa.Text)
    unnested = sa.select(id.label("id"), item.label("item")).subquery()
    pairs = sa.select(unnested).where(unnested.c.item.is_not(None)).subquery()
    text_roles = ["user"] if id_index in raw_table.text_columns else []
    if len(columns) - 1 in raw_table.text_columns or any(
        "VARCHAR" in str(getattr(column.type, "name", "")) for column in list_columns
    ):
        text_roles.append("item")
    return _build_rating_columns(
        raw_table.name, pairs.c.id, pairs.c.item, has_ids, text_columns=text_roles
    )


def _parse_text(
    workspace: Workspace, name: str, read_chunk: ChunkReader, options: LoadConfig
) -> RatingColumns:
    """Parse delimited text that has one basket on each line, or is a one-hot table."""
    chunk, separator = delimited.read_first_chunk(name, read_chunk, options)
    lines = _blank_title_lines(name, chunk.split("\n"), options)
    separator = separator or _detect_separator(name, lines)
    records = delimited.iter_records(name, (f"{text}\n" for text in lines), separator, strict=False)
    rows_by_line = {
        line_number: cells for line_number, _, cells in islice(records, SAMPLE_ROWS) if any(cells)
    }
    rows = list(rows_by_line.values())
    if detection.is_one_hot(rows):
        matrix_options = replace(options, layout="wide", separator=separator)
        raw_table = delimited.read_delimited_text(
            workspace, name, delimited.push_back_chunk("\n".join(lines), read_chunk), matrix_options
        )
        return parse_wide_table(raw_table, options, one_hot=True)
    _reject_other_layouts(name, rows)
    has_header = bool(rows) and (_has_header(rows) if options.header is None else options.header)
    if has_header:
        header_index = min(rows_by_line) - 1
        options.notes.append(f"Skipped the heading of {name}, from {lines[header_index][:40]!r}.")
        lines[header_index] = ""
    has_id_header = (
        has_header and not _ITEM_HEADER.fullmatch(rows[0][0]) and _is_basket_id_name(rows[0][0])
    )
    body = rows[has_header:]
    has_sizes = _has_leading_sizes(body)
    has_ids = _detect_basket_ids(
        name, [] if has_sizes else body, options, has_id_header=has_id_header
    )
    path, has_quotes = delimited.write_text_copy(
        workspace, name, "\n".join(lines) or "\n", read_chunk
    )
    line_options = {"columns": {"line": "VARCHAR"}, "delim": "\x1f", "quote": ""}
    table = build_reader_call(
        "read_csv",
        path,
        auto_detect=False,
        header=False,
        max_line_size=MAX_LINE_BYTES,
        **line_options,
    )
    line = table.table_valued(sa.column("line", sa.Text)).c.line
    if has_quotes and len(separator) == 1:
        opens_quote = sa.func.regexp_matches(
            line, rf'(^|{_escape_regex_character(separator)}) *"([^"]|"")*$'
        )
        has_balanced_quotes = values.match_pattern(line, r'[^"]*("[^"]*"[^"]*)*')
        if invalid_line := workspace.fetch_first_row(
            sa.select(line).where(opens_quote, ~has_balanced_quotes)
        ):
            raise SqlsimError(
                f"{name} leaves a quote open on the line {invalid_line[0]!r:.80}. Close it."
            )
    if has_sizes and not has_ids:
        options.notes.append(f"Left out the first value of each line of {name}, its size.")
        line = sa.func.regexp_replace(line, r"^\s*\d+", "")
    id, item = _split_lines(line, separator, has_ids)
    if has_ids and {*map(get_row_width, body)} == {2} and any("," in row[1] for row in body):
        # The second cell holds all the items.
        item = sa.func.unnest(sa.func.string_split(item, ","), type_=sa.Text)
    return _build_rating_columns(name, id, item, has_ids, is_untyped_text=True)


def _has_leading_sizes(rows: Sequence[TextRow]) -> bool:
    """Return whether each row starts with its item count, followed by non-numeric items."""
    matches_size = (
        row[0] == str(get_row_width(row) - 1) and not row[get_row_width(row) - 1].isdecimal()
        for row in rows
    )
    return (
        len(rows) > 2
        and all(matches_size)
        and [row[0] for row in rows] != sorted({row[0] for row in rows})
    )


def _is_basket_id_name(name: str) -> bool:
    return is_row_id_header(name) or name.lower() == "tid"


def _has_header(rows: Sequence[TextRow]) -> bool:
    """Return whether the first row is like "Item 1,Item 2", "basket,items", "V1,V2" or "0,1"."""
    first_cell, *other_cells = rows[0]
    other_cells = [*filter(None, other_cells)]
    labels = [first_cell, *other_cells] if first_cell else other_cells
    if labels == [*map(str, range(len(labels)))] and other_cells:
        return not first_cell or not any(cell.isdecimal() for row in rows[1:] for cell in row)
    return all(map(_ITEM_HEADER.fullmatch, other_cells)) and bool(
        _ITEM_HEADER.fullmatch(first_cell) or (other_cells and _is_basket_id_name(first_cell))
    )


def _blank_title_lines(name: str, lines: list[str], options: LoadConfig) -> list[str]:
    """Replace the title and the lines without cells by empty lines, keeping line numbers."""
    nonblank_indexes = [index for index, line in enumerate(lines) if line.strip(' ,;|\t"')]
    title_indexes = list(
        takewhile(lambda index: lines[index].lstrip('"').startswith("# "), nonblank_indexes)
    )
    # A title differs from a basket of one item only in that the file's sole gap follows it.
    gap_indexes = [
        index for index, next_index in pairwise(nonblank_indexes) if next_index > index + 1
    ]
    if len(gap_indexes) == 1 and gap_indexes[0] < 3 < len(nonblank_indexes):
        leading_indexes = [index for index in nonblank_indexes if index <= gap_indexes[0]]
        if not any(
            re.search(r"[,;|\t]", lines[index].strip(" ,;|\t")) for index in leading_indexes
        ):
            title_indexes = sorted({*title_indexes, *leading_indexes})
    if title_indexes:
        options.notes.append(
            f"Skipped the heading of {name}, from {lines[title_indexes[0]][:40]!r}."
        )
    body_indexes = {*nonblank_indexes[len(title_indexes) :]}
    return [line if index in body_indexes else "" for index, line in enumerate(lines)]


def _escape_regex_character(character: str) -> str:
    return rf"\x{{{ord(character):x}}}"


def _detect_separator(name: str, lines: list[str]) -> str:
    """Return the separator that occurs in the most `lines`. Raise if spaces are ambiguous."""
    lines = [re.sub(r'"[^"]*"', "x", line).strip() for line in lines[:SAMPLE_ROWS]]
    most_frequent = max(
        delimited.SEPARATORS, key=lambda separator: sum(separator in line for line in lines)
    )
    if any(most_frequent in line for line in lines) or not any(" " in line for line in lines):
        return most_frequent
    if all(word.isdecimal() for line in lines for word in line.split()):
        return " "
    raise SqlsimError(
        f"The spaces in {name} could be between items or within their names. "
        "Pass separator=' ' or separator=','."
    )


def _split_lines(line: Expression, separator: str, has_ids: bool) -> tuple[Expression, Expression]:
    """Build the columns (basket id or number, item), with a row for each item of each `line`."""
    if len(separator) > 1:
        line, separator = sa.func.replace(line, separator, "\t"), "\t"
    separator_pattern = _escape_regex_character(separator)
    quoted_pattern = r' *"((?:[^"]|"")*)" *'
    cell_pattern = rf"{quoted_pattern}(?:{separator_pattern}|$)|[^{separator_pattern}]+"

    def unquote_cell(text: Expression) -> Expression:
        full_pattern = f"^{quoted_pattern}{separator_pattern}?$"
        content = sa.func.replace(sa.func.regexp_extract(text, full_pattern, 1), '""', '"')
        return values.cast_to_text(
            sa.case((values.match_pattern(text, full_pattern), content), else_=text)
        )

    id: Expression = sa.func.row_number().over()
    is_nonblank = sa.func.regexp_matches(line, rf'[^\s\pZ"{separator_pattern}]')
    if has_ids:
        first_cell_pattern = f"^ *(?:{cell_pattern})"
        id = unquote_cell(sa.func.regexp_extract(line, first_cell_pattern))
        line = sa.func.regexp_replace(line, first_cell_pattern, "")
    cells = sa.func.unnest(sa.func.regexp_extract_all(line, cell_pattern)).label("cell")
    rows = sa.select(id.label("id"), cells).where(is_nonblank).subquery()
    item = unquote_cell(rows.c.cell)
    is_padding = values.strip_whitespace(item).in_(["", "NaN", "nan", "NA"])
    pairs = sa.select(rows.c.id, item.label("item")).where(~is_padding).subquery()
    return pairs.c.id, pairs.c.item


def _are_one_hot_rows(lists: Sequence[Sequence[Any]]) -> bool:
    """Return whether `lists` hold only booleans, or only 0 and 1 at one length above two.

    A shorter list could be a basket of the items 0 and 1.
    """
    distinct_cells = {str(cell).removesuffix(".0") for cells in lists for cell in cells}
    has_fixed_width = len({*map(len, lists)}) == 1 and len(lists[0]) > 2
    return bool(distinct_cells) and (
        distinct_cells <= {"True", "False"} or (distinct_cells <= {"0", "1"} and has_fixed_width)
    )


def _parse_lists(
    workspace: Workspace, name: str, data: object, options: LoadConfig
) -> RatingColumns:
    """Parse `{id: items}`, or lists of items that start with their ids or are numbered."""
    baskets: Iterable[tuple[Any, Any]]
    if isinstance(data, Mapping):
        baskets = data.items()
    else:
        baskets = enumerate(data if isinstance(data, Iterable) else [data], 1)
    starts_with_id = not isinstance(data, Mapping) and _detect_basket_ids(name, [], options)

    def iter_baskets() -> Iterator[tuple[Any, list[Any]]]:
        for id, items in baskets:
            if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
                raise SqlsimError(
                    f"Basket {id!r} of {name} is {items!r:.60}. Pass a list of items."
                )
            yield id, list(items)

    remaining_baskets = iter_baskets()
    sample = list(islice(remaining_baskets, SAMPLE_ROWS))
    if _are_one_hot_rows([items for _, items in sample]):
        rows = ([id, *items] for id, items in chain(sample, remaining_baskets))
        header = ["id", *map(str, range(1, len(sample[0][1]) + 1))]
        return parse_wide_table(
            memory.read_rows(workspace, name, header, rows), options, one_hot=True
        )

    def iter_pairs() -> Iterator[tuple[Any, Any]]:
        for id, items in chain(sample, remaining_baskets):
            user = items.pop(0) if starts_with_id and items else id
            yield from ((user, item) for item in items if memory.to_cell_text(item))

    raw_table = memory.read_rows(workspace, name, ID_ROLES, iter_pairs())
    has_ids = starts_with_id or isinstance(data, Mapping)
    return _build_rating_columns(
        name,
        raw_table.columns[0],
        raw_table.columns[1],
        has_ids,
        text_columns=[ID_ROLES[index] for index in raw_table.text_columns],
    )
