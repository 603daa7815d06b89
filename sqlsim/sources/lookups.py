"""Builds the small statements that look up ids, labels and invalid values."""

import sqlalchemy as sa

from sqlsim.functions import Expression, bytewise, exact, to_seconds
from sqlsim.query.attributes import select_ids
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.source import RatingSource, build_rating_lookup
from sqlsim.storage import schema

IDS_PARAMETER: sa.BindParameter[str] = sa.bindparam("sqlsim_ids", type_=sa.Text)  # as JSON rows
MAX_SUGGESTION_CANDIDATES = 2000
SAMPLE_ROWS = 1000  # rows that show what form a column's values have


def select_distinct_ids(id: Expression) -> Query:
    """Select the distinct values of the column `id`, in order."""
    return sa.select(id).group_by(id).order_by(bytewise(id))


def select_existing_ids(id: Expression, is_single: bool = False) -> Query:
    """Select the ids in `IDS_PARAMETER` that the column `id` holds.

    With `is_single`, the parameter has the variants of one id, so the first match is enough.
    """
    ctes = CTEBuilder()
    ctes.reserve_names(sa.select(id))
    requested_ids = ctes.add_json_rows("ids", {"id": id.type}, IDS_PARAMETER)
    query = sa.select(id).where(id.in_(sa.select(requested_ids)))
    return ctes.build_query(query.limit(1) if is_single else query.distinct())


def select_similar_ids(id: Expression, text: str) -> Query:
    """Select the values of the column `id` that are likeliest to be a correction of `text`."""
    (distinct_id,) = sa.select(id).group_by(id).subquery().c
    query = sa.select(distinct_id).order_by(_build_similarity_order(distinct_id, text), distinct_id)
    return query.limit(MAX_SUGGESTION_CANDIDATES)


def _build_similarity_order(column: Expression, text: str) -> Expression:
    """Order by how many quarters of `text` a value contains. One typo affects only one quarter."""
    text = text.lower()[:60].replace("\0", "").encode(errors="replace").decode()
    size = max(1, -(-len(text) // 4))
    value = sa.func.lower(sa.cast(column, sa.Text), type_=sa.Text)
    quarters = [text[start : start + size] for start in range(0, max(len(text), 1), size)]
    hits = [sa.case((value.contains(quarter, autoescape=True), 1), else_=0) for quarter in quarters]
    return sum(hits[1:], hits[0]).desc()


def select_labels(side: str, ids: tuple[str, ...]) -> Query:
    """Select (id, label) for those of `ids` that have a stored label."""
    ctes, labels = CTEBuilder(), schema.labels
    is_requested = exact(labels.c.id).in_(select_ids(ctes, "ids", ids, labels.c.id.type))
    query = sa.select(labels.c.id, labels.c.label).where(labels.c.side == side, is_requested)
    return ctes.build_query(query)


def select_similar_labels(side: str, text: str) -> Query:
    """Select (id, label) for the stored labels that are likeliest to be a correction of `text`."""
    labels = schema.labels
    return (
        sa.select(labels.c.id, labels.c.label)
        .where(labels.c.side == side)
        .order_by(_build_similarity_order(labels.c.label, text), sa.func.length(labels.c.label))
        .limit(MAX_SUGGESTION_CANDIDATES)
    )


def select_any_row(rows: sa.FromClause, *conditions: Expression) -> Query:
    """Select one row if any of `rows` meets the `conditions`."""
    return sa.select(sa.literal(1)).select_from(rows).where(*conditions).limit(1)


def select_unmapped_rating(source: RatingSource) -> Query:
    """Select one value of the rating column that is neither blank nor a key of `source.values`."""
    assert source.rating is not None
    words = sa.select(exact(sa.cast(source.rating, sa.Text)).label("word")).distinct().subquery()
    word, mapped_words = words.c.word, dict.fromkeys([*(source.values or ()), ""], 1)
    is_unmapped = build_rating_lookup(word, mapped_words).is_(None)
    return sa.select(word).where(word.is_not(None), is_unmapped).limit(1)


def select_any_time(source: RatingSource) -> Query:
    """Select the time of one usable row that has one."""
    rows = source.select_rows(include_time=True).subquery()
    return sa.select(rows.c.rated_at).where(rows.c.rated_at.is_not(None)).limit(1)


def select_invalid_time(time: Expression) -> Query:
    """Select one of the first values of the text column `time` that is neither blank nor a time."""
    (text,) = sa.select(time).limit(SAMPLE_ROWS).subquery().c
    return sa.select(text).where(sa.func.trim(text) != "", to_seconds(text).is_(None)).limit(1)
