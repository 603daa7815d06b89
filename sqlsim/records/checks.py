"""Validates the rows of a record source, and names the first row that would give a wrong result."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.functions import Expression, absolute, double, is_present
from sqlsim.loading import values
from sqlsim.loading.raw_table import get_python_type
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import Query
from sqlsim.query.source import MAX_RATING_MAGNITUDE, NUMERIC_TYPES
from sqlsim.query.types import DOUBLE_ARRAY
from sqlsim.records import cells
from sqlsim.records.encoding import RecordFields
from sqlsim.records.sources import RecordSource, get_within_columns

LIST_SEPARATORS = "|;,"
SAMPLE_SIZE = 1000  # distinct cells of each column that are examined for lists


def get_feature_cells(source: RecordSource, rows: sa.FromClause) -> list[Expression]:
    return [rows.c[f"c{index}"] for index in range(len(source.features.columns))]


def parse_dense_row(source: RecordSource, rows: sa.FromClause) -> Expression:
    """Parse a row's `numbers` or `vector` as a list of doubles."""
    features, row = source.features, get_feature_cells(source, rows)
    if len(features.vector) == 1:
        return cells.parse_vector(row[0], features.missing, features.list_separator)
    return cells.parse_numbers(row, features.missing, source.decimal_separator)


def validate_records(
    connection: sa.Connection, source: RecordSource, rows: sa.FromClause
) -> int | None:
    """Raise for the first invalid row. Return the length of the rows' vectors, if dense."""
    features = source.features
    _validate_ids(connection, source, rows)
    _validate_within_columns(connection, source, rows)
    if features.categories and features.list_separator is None:
        _reject_unsplit_lists(connection, source, rows)
    if len(features.vector) == 1:
        return _validate_vectors(connection, source, rows)
    if not features.is_dense:
        return None
    _validate_numbers(connection, source, rows)
    _validate_units(connection, source, rows)
    return len(features.columns)


def _fetch_first_match(
    connection: sa.Connection, rows: sa.FromClause, *columns: Expression, where: Expression
) -> sa.Row[*tuple[Any, ...]] | None:
    """Fetch (id, *columns) of the row with the smallest id that satisfies `where`."""
    query = sa.select(rows.c.id, *columns).where(where).order_by(rows.c.id, *columns)
    return connection.execute(query.limit(1)).first()


def _unpivot_cells(
    rows: sa.FromClause, row: Sequence[Expression], **lists: Expression
) -> sa.Subquery:
    """Select (id, position, text, *lists) for each cell, to validate all columns at once."""
    texts = sa.func.list_value(*map(cells.format_cell, row))
    position = sa.func.unnest(sa.func.range(len(row))).label("position")
    elements = (sa.func.unnest(array).label(name) for name, array in lists.items())
    text = sa.func.unnest(texts, type_=sa.Text).label("text")
    return sa.select(rows.c.id, position, text, *elements).subquery()


def _validate_ids(connection: sa.Connection, source: RecordSource, rows: sa.FromClause) -> None:
    id, name = rows.c.id, source.name
    has_no_id = ~sa.func.coalesce(is_present(id), False)
    first_cell = values.cast_to_text(rows.c.c0)
    if row := _fetch_first_match(connection, rows, first_cell, where=has_no_id):
        raise SqlsimError(f"In {name}, the row with {row[1]!r:.60} has no id. Give it one.")
    duplicates = sa.select(id, sa.func.count()).group_by(id).having(sa.func.count() > 1)
    for duplicate_id, row_count in connection.execute(duplicates.order_by(id).limit(1)):
        hint = ", or pass id_column=None to number the rows" * source.is_copy
        raise SqlsimError(
            f"In {name}, {row_count} rows have the id {duplicate_id!r}. Name a column of unique "
            f"ids with id_column{hint}."
        )


def _validate_within_columns(
    connection: sa.Connection, source: RecordSource, rows: sa.FromClause
) -> None:
    for column in get_within_columns(rows):
        text = cells.format_cell(column)
        is_list = cells.parse_list(text).is_not(None)
        if row := _fetch_first_match(connection, rows, text, where=is_list):
            raise SqlsimError(
                f"In {source.name}, row {row[0]!r} has the list {row[1]:.60} in a within "
                "column, which needs one value in each row. Compare lists as categories."
            )


def _reject_unsplit_lists(
    connection: sa.Connection, source: RecordSource, rows: sa.FromClause
) -> None:
    """Raise if a category column seems to hold delimited lists, and name `list_separator`."""
    features = source.features
    unpivoted = _unpivot_cells(rows, get_feature_cells(source, rows)[len(features.text) :])
    filled_cells = sa.select(*unpivoted.c["position", "text"]).where(unpivoted.c.text.is_not(None))
    counted_cells = filled_cells.add_columns(sa.func.count().label("row_count"))
    distinct = counted_cells.group_by(*filled_cells.selected_columns).subquery().c
    has_separator = sa.func.regexp_matches(distinct.text, f"[{LIST_SEPARATORS}]", type_=sa.Boolean)
    sample = sa.func.min_by(distinct.text, sa.func.hash(distinct.text), SAMPLE_SIZE)
    samples = (
        sa.select(distinct.position, sample, sa.func.max(distinct.row_count) == 1)
        .where(cells.parse_list(distinct.text).is_(None))
        .where(~values.match_pattern(distinct.text, r"-?\d+,\d+|-?\d{1,3}(,\d{3})+(\.\d+)?"))
        .group_by(distinct.position)
        .having(sa.func.bool_or(has_separator))
    )
    for position, texts, are_unique in connection.execute(samples.order_by(distinct.position)):
        for separator in LIST_SEPARATORS:
            if example := _find_list_example(texts, separator, are_unique=are_unique):
                raise SqlsimError(
                    f"In {source.name}, column {features.categories[position]!r} seems to hold "
                    f"lists, such as {example!r:.60}. Pass list_separator={separator!r} to split "
                    "them, or list_separator='' to compare whole cells."
                )


def _find_list_example(texts: Sequence[str], separator: str, *, are_unique: bool) -> str | None:
    """Return one of the distinct `texts` as an example, if they seem to be lists.

    In a compound value, such as "Salem, OR", a part keeps its index and the number of parts. In
    lists, the same element occurs at other indexes, or in lists of other lengths. If no two rows
    have the same text (`are_unique`), whole cells can match nothing, so any shared part suffices.
    """
    lists = {text: [part.strip(" []{}") for part in text.split(separator)] for text in texts}
    compounds = [text for text, parts in lists.items() if len(parts) > 1]
    # Place names can look like lists: "Seattle, Washington" and "Washington, DC".
    if not are_unique and all(len(lists[text]) == 2 and ", " in text for text in texts):
        return None
    occurrences: dict[str, set[object]] = {}
    for text, parts in lists.items():
        for index, part in enumerate(parts):
            occurrences.setdefault(part, set()).add(text if are_unique else (index, len(parts)))
    examples = [
        text for text in compounds if any(len(occurrences[part]) > 1 for part in lists[text])
    ]
    return min(examples) if 2 * len(examples) > len(compounds) else None


def _validate_numbers(connection: sa.Connection, source: RecordSource, rows: sa.FromClause) -> None:
    features = source.features
    numbers = _unpivot_cells(
        rows, get_feature_cells(source, rows), number=parse_dense_row(source, rows)
    )
    is_valid = sa.func.coalesce(
        absolute(numbers.c.number) <= MAX_RATING_MAGNITUDE, bool(features.numbers)
    )
    if row := _fetch_first_match(
        connection, numbers, numbers.c.position, numbers.c.text, where=~is_valid
    ):
        id, position, text = row
        hint = ", or pass it as missing= if it means unknown" if features.numbers else ""
        if {*(text or "")} & {*".,"}:
            hint = ", or pass decimal='.' or decimal=',' for a file"
        raise SqlsimError(
            f"In {source.name}, row {id!r} has {text!r:.60} in column "
            f"{features.columns[position]!r}, which is not plainly a finite number. "
            f"Correct it{hint}."
        )


def _validate_units(connection: sa.Connection, source: RecordSource, rows: sa.FromClause) -> None:
    """Raise if a column of numbers mixes units, such as $ and €."""
    row = get_feature_cells(source, rows)
    if all(get_python_type(cell) in NUMERIC_TYPES for cell in row):
        return
    unpivoted = _unpivot_cells(rows, row)
    text = unpivoted.c.text
    unit = sa.func.regexp_extract(text, values.UNIT_PATTERN).label("unit")
    has_digit = sa.func.regexp_matches(text, r"\d", type_=sa.Boolean)
    is_number = has_digit & ~cells.is_missing(text, source.features.missing)
    units = sa.select(unpivoted.c.position, unit).where(is_number).subquery()
    last = sa.func.max(units.c.unit)
    # A bare amount beside prices is in their currency, but 15 beside 12% may be 15 or 0.15.
    has_percent = sa.func.bool_or(units.c.unit == "%")
    first = sa.case(
        (has_percent, sa.func.min(units.c.unit)),
        else_=sa.func.min(sa.func.nullif(units.c.unit, "")),
    )
    query = sa.select(units.c.position, first, last)
    mixed_columns = query.group_by(units.c.position).having(first != last)
    for position, *symbols in connection.execute(mixed_columns.limit(1)):
        raise SqlsimError(
            f"In {source.name}, column {source.features.columns[position]!r} has amounts in both "
            f"{' and '.join(symbol or 'no unit' for symbol in symbols)}. Convert them to one unit."
        )


def _validate_vectors(
    connection: sa.Connection, source: RecordSource, rows: sa.FromClause
) -> int | None:
    """Raise unless all vectors are finite and of one length, and return that length."""
    parsed = sa.select(rows.c.id, parse_dense_row(source, rows).label("vector")).subquery()
    vector = parsed.c.vector
    length, highest = sa.func.len(vector), sa.func.list_max(vector)  # NaN is the highest
    is_valid = (sa.func.list_count(vector) == length) & (highest <= MAX_RATING_MAGNITUDE)
    is_valid &= sa.func.list_min(vector) >= -MAX_RATING_MAGNITUDE
    is_invalid = vector.is_not(None) & ~sa.func.coalesce(is_valid, False)
    if row := _fetch_first_match(connection, parsed, where=is_invalid):
        raise SqlsimError(
            f"In {source.name}, the vector of row {row[0]!r} is not a list of finite numbers. "
            "Correct it, or set it to NULL."
        )
    usual_length: int | None = connection.scalar(sa.select(sa.func.mode(length)))
    if row := _fetch_first_match(connection, parsed, length, where=length != (usual_length or 0)):
        raise SqlsimError(
            f"In {source.name}, the vector of row {row[0]!r} has {row[1]} values, and most "
            f"have {usual_length}. Give all the same length."
        )
    return usual_length


def select_first_length(vector: Expression) -> Expression:
    """Select the length of the first vector that is not NULL."""
    query = sa.select(sa.func.len(vector)).where(vector.is_not(None))
    return query.limit(1).correlate(None).scalar_subquery()


def select_vectors(source: RecordSource, rows: sa.FromClause, *, is_validated: bool) -> Query:
    """Select (entity, vector) for the rows that have a vector.

    Unless `is_validated`, the statement raises when it reads a vector that `validate_records` would
    reject, and also has the column `squares`, which is the vector's inner product with itself.
    """
    vector = parse_dense_row(source, rows)
    id = sa.type_coerce(rows.c.id, source.id_type)
    parsed = sa.select(id.label("entity"), vector.label("vector"))
    if len(source.features.vector) == 1:
        cell, markers = rows.c.c0, source.features.missing
        is_list = get_python_type(cell) is list
        parsed = parsed.where(
            cell.is_not(None) if is_list else ~cells.is_missing(values.cast_to_text(cell), markers)
        )
    if is_validated:
        return parsed
    entity, array = parsed.subquery().c
    if getattr(rows.c.c0.type, "name", "").endswith("[]"):  # any other type is copied by its cast
        # DuckDB's list functions refuse a stored list if its buffer holds a NULL element, even of
        # a row that is NULL, filtered out or since updated. list_resize is the fastest copy.
        copy = sa.func.list_resize(array, sa.func.len(array)).label("vector")
        entity, array = sa.select(entity, copy).subquery().c
    product = sa.func.list_inner_product(array, array, type_=sa.Double)  # raises for a NULL
    entity, array, squares = sa.select(entity, array, product.label("squares")).subquery().c
    length = sa.func.len(array)
    is_valid = length == select_first_length(vector)
    is_valid &= squares <= double(length) * MAX_RATING_MAGNITUDE**2
    message = sa.func.concat(
        "The vector of row ", entity, " must hold finite numbers, and as many as the others."
    )
    guarded = sa.case((is_valid, array), else_=sa.func.error(message))
    return sa.select(entity, sa.type_coerce(guarded, DOUBLE_ARRAY).label("vector"), squares)


def validate_metric(
    connection: sa.Connection, table: RecordFields, scoring: SimilarityConfig
) -> None:
    """Raise if a set metric is applied to vectors with values other than 0 and 1."""
    if table.vector is not None and scoring.metric.family == "set":
        (value,) = sa.select(sa.func.unnest(table.vector).label("value")).subquery().c
        for (example,) in connection.execute(sa.select(value).where(value.not_in([0, 1])).limit(1)):
            raise SqlsimError(
                f"{scoring.metric.name} counts which values are not 0, and ignores the size of "
                f"values such as {example:g}. Use cosine or tanimoto."
            )
