"""The statistics of the reference table: the right table of a link, or the only table.

Every frequency comes from the reference table alone. The candidates of a left row and the evidence
for them therefore do not depend on the other left rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from sqlsim.execution.workspace import Workspace
from sqlsim.functions import double, least
from sqlsim.linkage.preparation import RecordTable
from sqlsim.linkage.text_index import TextIndex, store_postings, store_text_index
from sqlsim.records.field_types import Field, build_normal_form

# A row counts at most twice in any frequency, or 10,000 copies would make its values look common.
MAX_COUNTED_COPIES = 2
MAX_FIELD_COUNT_FOR_SEARCH = 3  # with more fields, a true pair nearly always has an equal one
MIN_TEXT_SHARE = 0.45  # of a table's characters, above which its text is tokenised


@dataclass(frozen=True)
class FieldStatistics:
    """With c for the frequency of each value, `row_count` is Σc and `square_sum` is Σc²."""

    frequencies: sa.Table  # (value, frequency) of the values that occur more than once
    row_count: int
    square_sum: int
    character_count: int

    @property
    def mean_frequency(self) -> float:
        """The expected frequency of a random row's value."""
        return self.square_sum / self.row_count if self.row_count else 1.0


@dataclass(frozen=True)
class FeatureTable:
    """Records, with all that blocking and comparison read.

    `features` adds to the columns of `table.records` the `partition_size` and each `frequency_i`
    in the reference table, and `vector_i` and `norm_i` for each tokenised field.
    """

    table: RecordTable
    features: sa.Table
    postings: sa.Table | None


class Reference:
    """Indexes a table once, for any number of left tables in the same workspace.

    `tokenized_fields` are the indexes of the text fields to compare by tf-idf cosine. By default
    that is all of them if the table is mostly text, and otherwise none: a street address beside a
    name and a date is compared by edit distance, which is several times faster.
    """

    def __init__(
        self,
        workspace: Workspace,
        table: RecordTable,
        tokenized_fields: Sequence[int] | None = None,
    ) -> None:
        self.workspace = workspace
        records, types = table.records, [field.type for field in table.fields]
        self._count_rows = sa.cast(
            sa.func.sum(least(records.c.copy_count, MAX_COUNTED_COPIES)), sa.Integer
        )
        self.row_count: int = workspace.fetch_scalar(sa.select(self._count_rows)) or 0
        self.statistics = [self._count_values(records, index) for index in range(len(types))]
        sizes = sa.select(records.c.partition, self._count_rows.label("size"))
        self.partition_sizes = workspace.create_table_as(
            "sizes", sizes.group_by(records.c.partition)
        )

        if tokenized_fields is None:
            lengths = [statistics.character_count for statistics in self.statistics]
            text_fields = [index for index, kind in enumerate(types) if kind == "text"]
            text_length = sum(lengths[index] for index in text_fields)
            tokenized_fields = text_fields if text_length > MIN_TEXT_SHARE * sum(lengths) else []
        self.tokenized_fields = tokenized_fields
        should_search = bool(tokenized_fields) or len(types) <= MAX_FIELD_COUNT_FOR_SEARCH
        self._searched_fields = [
            index
            for index, kind in enumerate(types)
            if should_search and kind in ("text", "name", "code")
        ]
        self.text_index: TextIndex | None = None
        postings = self._store_postings(table)
        if postings is not None:
            self.text_index = store_text_index(workspace, postings, table.record_count)
        self.right = self._store_features(table, postings)

    def store_left(self, table: RecordTable) -> FeatureTable:
        return self._store_features(table, self._store_postings(table))

    def _count_values(self, records: sa.Table, index: int) -> FieldStatistics:
        value, count = records.c[f"value_{index}"], self._count_rows
        counts = sa.select(value.label("value"), count.label("frequency")).where(value.is_not(None))
        frequencies = self.workspace.create_table_as(
            "frequencies", counts.group_by(value).having(count > 1)
        )
        frequency = sa.cast(frequencies.c.frequency, sa.BigInteger)
        repeat_sum = sa.select(sa.func.sum(frequency * (frequency - 1))).scalar_subquery()
        length = sa.func.sum(sa.func.strlen(sa.cast(value, sa.Text)))
        totals = self.workspace.fetch_first_row(
            sa.select(count, repeat_sum, length).where(value.is_not(None))
        )
        row_count, repeat_total, character_count = (total or 0 for total in totals)
        return FieldStatistics(frequencies, row_count, row_count + repeat_total, character_count)

    def _store_postings(self, table: RecordTable) -> sa.Table | None:
        if not self._searched_fields:
            return None
        return store_postings(self.workspace, table.records, self._searched_fields)

    def _store_features(self, table: RecordTable, postings: sa.Table | None) -> FeatureTable:
        records, sizes = table.records, self.partition_sizes
        source = records.outerjoin(sizes, sizes.c.partition == records.c.partition)
        columns = [double(sizes.c.size).label("partition_size")]
        for index, statistics in enumerate(self.statistics):
            value, frequencies = records.c[f"value_{index}"], statistics.frequencies
            source = source.outerjoin(frequencies, frequencies.c.value == value)
            frequency = sa.case((value.is_not(None), sa.func.coalesce(frequencies.c.frequency, 1)))
            columns.append(frequency.label(f"frequency_{index}"))
        for index in self.tokenized_fields:
            assert self.text_index is not None
            assert postings is not None
            vectors = self.text_index.select_vectors(postings, index).subquery()
            source = source.outerjoin(vectors, vectors.c.record == records.c.record)
            columns += [vectors.c[name].label(f"{name}_{index}") for name in ("vector", "norm")]
        if self.tokenized_fields:
            text = sa.func.concat(*(records.c[f"value_{index}"] for index in self.tokenized_fields))
            columns.append(build_normal_form(Field("", "code"), text).label("compact_text"))
        features = sa.select(records, *columns).select_from(source)
        return FeatureTable(table, self.workspace.create_table_as("features", features), postings)
