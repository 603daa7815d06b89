"""Reads `sqlsim_labels`, the table of display names for users and items."""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import compress

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.base import select_all_columns
from sqlsim.errors import format_suggestion
from sqlsim.query.source import AXES, Axis
from sqlsim.query.types import ColumnType
from sqlsim.results.columns import IdLabels
from sqlsim.sources import lookups
from sqlsim.sources.relation import find_relation
from sqlsim.sources.versions import VersionedValue
from sqlsim.sources.words import split_words
from sqlsim.storage import schema

type LabelRow = tuple[str, str]  # (id as text, label)


def format_label_side(side: str, source_sql: str | None) -> str:
    """Return the stored `side` of the labels that a handle on the query `source_sql` loads.

    Without a query, they are the labels that all handles share.
    """
    if source_sql is None:
        return side
    return f"{side}:{hashlib.sha256(source_sql.encode()).hexdigest()[:16]}"


def find_label_side(connection: sa.Connection, side: str, source_sql: str | None) -> str | None:
    """Return the stored `side` to read: the source's own, else the shared one, else None."""
    sides = list(dict.fromkeys((format_label_side(side, source_sql), side)))
    has_rows = (sa.exists().where(schema.labels.c.side == name) for name in sides)
    return next(compress(sides, connection.execute(sa.select(*has_rows)).one()), None)


def format_source_sql(backend: Backend) -> str | None:
    """Return the handle's `table` as SQL if it is a query, which may select one tenant's rows."""
    table = backend.settings.source_table
    if table is None or isinstance(table, str | sa.TableClause):
        return None
    with backend.read() as connection:
        return backend.to_sql(select_all_columns(find_relation(backend, connection, table, set())))


class LabelStore:
    """The labels that one handle sees."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stored_sides = VersionedValue(self._fetch_stored_sides, expires=True)

    def fetch_labels(self, axis: Axis, ids: Iterable[object], id_type: ColumnType) -> IdLabels:
        """Fetch the labels of those `ids` that have one."""
        side = self._stored_sides.get().get(axis.name)
        if side is None:
            return IdLabels(id_type)
        ids_by_text = {str(id): id for id in ids}
        with self._backend.read() as connection:
            rows = connection.execute(lookups.select_labels(side, tuple(ids_by_text))).all()
        return IdLabels(id_type, ((ids_by_text[id], label) for id, label in rows), has_labels=True)

    def fetch_similar_labels(self, axis: Axis, text: str) -> list[LabelRow]:
        """Fetch the labels that are most like `text`."""
        side = self._stored_sides.reload().get(axis.name)
        if side is None:
            return []
        with self._backend.read() as connection:
            rows = connection.execute(lookups.select_similar_labels(side, text))
            return [(id, label) for id, label in rows]

    def _fetch_stored_sides(self) -> dict[str, str | None]:
        source_sql = format_source_sql(self._backend)
        with self._backend.read() as connection:
            if not has_labels(connection, self._backend.list_tables(connection)):
                return {}
            return {side: find_label_side(connection, side, source_sql) for side in AXES}


def has_labels(connection: sa.Connection, table_names: set[str]) -> bool:
    """Whether the table of labels exists and has a row."""
    if schema.labels.name not in table_names:
        return False
    return connection.scalar(lookups.select_any_row(schema.labels)) is not None


def find_labelled_ids(labels: Sequence[LabelRow], text: str) -> list[str]:
    """Return the ids whose label equals `text`, ignoring letter case and outer spaces."""
    return [id for id, label in labels if _normalize_label(label) == _normalize_label(text)]


def _normalize_label(label: str) -> str:
    return unicodedata.normalize("NFC", label).strip().casefold()


def format_label_hint(labels: Sequence[LabelRow], text: str) -> str:
    """Return a sentence that suggests some of `labels` for the unknown id `text`, or ""."""
    if ids := find_labelled_ids(labels, text):
        return f" That is the label of {ids[0]}. Pass that id, which find() gives."
    words = set(split_words(text))  # in any order, since "The Matrix" is filed as "Matrix, The"
    supersets = [repr(label) for _, label in labels if words and words <= set(split_words(label))]
    if supersets:
        return f" Did you mean {' or '.join(supersets[:3])}?"
    return format_suggestion(text, (label for _, label in labels))
