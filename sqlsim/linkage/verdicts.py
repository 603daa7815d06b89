"""Reads pairs of ids with verdicts from a file, a frame, a table or Python values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import open_workspace
from sqlsim.loading import values
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.raw_table import translate_read_errors
from sqlsim.loading.readers.inputs import get_input_name, read_input, resolve_inputs
from sqlsim.query.types import ColumnType
from sqlsim.records import sources
from sqlsim.sources.relation import Relation

REVIEW_COLUMNS = ("id", "match_id", "verdict")
VERDICTS: Mapping[str, bool | None] = frozendict(
    dict.fromkeys(("yes", "y", "true", "1", "1.0", "same", "match"), True)
    | dict.fromkeys(("no", "n", "false", "0", "0.0", "different"), False)
    | dict.fromkeys(("", "?", "unsure"))
)

type Verdict = tuple[Any, Any, bool]  # two ids, and whether they are the same entity


class PairTable(NamedTuple):
    """`rows` are (id, match_id), with a third cell if the input has verdicts."""

    column_names: Sequence[str]
    rows: Sequence[Sequence[Any]]

    @property
    def has_verdicts(self) -> bool:
        return any(len(row) > 2 for row in self.rows)

    def parse_verdicts(self, left_type: ColumnType, right_type: ColumnType) -> list[Verdict]:
        """Return the decided pairs whose ids have these types. A bare pair is a true one."""
        verdicts = []
        for left_id, right_id, *cells in self.rows:
            text = str("" if cells[0] is None else cells[0]).strip() if cells else "yes"
            if text.lower() not in VERDICTS:
                raise SqlsimError(
                    f"The verdict for ids {left_id!r} and {right_id!r} is {text!r:.40}. "
                    "Write yes or no, or leave it empty."
                )
            is_match = VERDICTS[text.lower()]
            ids = _parse_id(left_type, left_id), _parse_id(right_type, right_id)
            if is_match is not None and None not in ids:
                verdicts.append((*ids, is_match))
        return verdicts


def read_pairs(backend: Backend, data: Any, keyword: str) -> PairTable:
    """Read the argument `keyword`: columns named as in an export, or else the only two or three."""
    if isinstance(data, Mapping) and all(isinstance(key, tuple) for key in data):
        data = [(*pair, verdict) for pair, verdict in data.items()]
    if isinstance(data, Sequence | set | frozenset) and not isinstance(data, str):
        rows = [*data]
        if all(isinstance(row, tuple | list) for row in rows):
            if {*map(len, rows)} not in (set(), {2}, {3}):
                raise SqlsimError(f"{keyword} takes (id, match_id) or (id, match_id, verdict).")
            return PairTable((), rows)
    data = sources.resolve_source(backend, data)
    if sources.is_table(data):
        with backend.read() as connection:
            columns = Relation.inspect(backend, connection, data).build_typed_clause().c
            query = _select_pairs(columns.keys(), list(columns), keyword)
            return PairTable(columns.keys(), connection.execute(query).all())
    config = LoadConfig(layout="long", expected_columns=REVIEW_COLUMNS)
    names, rows = [], []
    with open_workspace(backend) as workspace:
        for source in resolve_inputs(data, config):
            with translate_read_errors(get_input_name(source)):
                table = read_input(workspace, source, config)
                names = table.column_names
                rows += workspace.fetch_rows(_select_pairs(names, table.columns, keyword))
    return PairTable(names, rows)


def _select_pairs(
    names: Iterable[str], columns: Sequence[sa.ColumnElement[Any]], keyword: str
) -> sa.Select[*tuple[Any, ...]]:
    names = [name.strip().lower() for name in names]
    by_name = dict(zip(names, columns, strict=False))
    pair_columns = [by_name[name] for name in REVIEW_COLUMNS if name in by_name]
    if len(pair_columns) < 3:
        pair_columns = [*columns]
        if "id" in by_name and "match_id" in by_name:
            pair_columns = [by_name.pop("id"), by_name.pop("match_id"), *by_name.values()]
        if "verdict" in [*by_name][:2]:  # it would be read as an id
            pair_columns = []
    if len(pair_columns) not in (2, 3):
        raise SqlsimError(
            f"{keyword} needs the columns id, match_id and verdict, or only two columns of ids "
            f"and at most one of verdicts. It has {names!r:.200}."
        )
    return sa.select(*(values.cast_to_text(column).label(None) for column in pair_columns))


def _parse_id(id_type: ColumnType, cell: object) -> Any:
    """Parse an id, undoing a CSV export's formula escape and a spreadsheet's zero fraction."""
    if isinstance(cell, str):
        if cell.startswith(("'=", "'+", "'-", "'@")):
            cell = cell[1:]
        if id_type.kind is int:
            cell = cell.removesuffix(".0")
    return id_type.parse_id(cell)
