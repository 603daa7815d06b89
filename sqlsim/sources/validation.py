"""Detects ratings that would give an empty or wrong result, and names the cause."""

import sqlalchemy as sa

from sqlsim.errors import SqlsimError, user_suggestions_enabled
from sqlsim.functions import is_present
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import RowFetcher
from sqlsim.query.source import RatingSource
from sqlsim.sources import lookups
from sqlsim.sources.inspection import SourceInfo, SourceOptions
from sqlsim.sources.times import validate_time_encoding


def find_source_error(
    fetch_rows: RowFetcher, source_info: SourceInfo, options: SourceOptions
) -> str | None:
    """Return the message for a fault in the user's own table that affects every metric, if any."""
    source, rating_column = source_info.source, source_info.columns.rating
    if source.values and (unmapped := fetch_rows(lookups.select_unmapped_rating(source))):
        return (
            f"Column {rating_column!r} holds {unmapped[0][0]!r:.60}, which values lacks. "
            "Give it a number, or None to leave those rows out."
        )
    if not fetch_rows(lookups.select_any_row(source.select_rows().subquery())):
        is_empty = not fetch_rows(lookups.select_any_row(source.relation))
        return None if is_empty else _describe_unusable_rows(fetch_rows, source_info)
    needs_policy = source.duplicates == "sum" and options.duplicates is None
    if needs_policy and (duplicate := _describe_duplicate(fetch_rows, source)):
        return (
            f"{duplicate}, and {rating_column!r} may hold counts, which need adding up. "
            "Choose duplicates='sum', or else last, mean or max."
        )
    return None


def _describe_unusable_rows(fetch_rows: RowFetcher, source_info: SourceInfo) -> str:
    """Return the reason why a table that has rows has no usable one."""
    source = source_info.source
    for role, id in (("user", source.user), ("item", source.item)):
        any_id = lookups.select_any_row(source.relation, is_present(id), *source.conditions)
        if not fetch_rows(any_id):
            return (
                f"No row is usable, because column {id.name!r} holds no {role}. "
                f"Name another with {role}_column."
            )
    if source.rating is None:
        return "No row is usable, because none has both a user and an item."
    values = fetch_rows(sa.select(source.rating).where(source.rating.is_not(None)).limit(1))
    example = f", but values such as {values[0][0]!r:.60}" if values else ""
    return (
        f"No row is usable, because column {source_info.columns.rating!r} holds no finite number "
        f"beside a user and an item{example}. Convert it in a view, name another with "
        "rating_column, or pass rating_column=None to count every row as 1."
    )


def _describe_duplicate(fetch_rows: RowFetcher, source: RatingSource) -> str | None:
    """Describe one (user, item) pair that has several rows, if there is one."""
    duplicates = fetch_rows(source.select_duplicates().limit(1))
    if not duplicates:
        return None
    user, item, row_count = duplicates[0]
    subject = f"User {user!r}" if user_suggestions_enabled.get() else "One user"
    return f"{subject} has {row_count} rows for item {item!r}"


def validate_source_for_scoring(
    fetch_rows: RowFetcher, source_info: SourceInfo, scoring: SimilarityConfig
) -> None:
    """Raise if the source lacks the ratings or times that `scoring` reads, or breaks its policy."""
    source = source_info.source
    if scoring.metric.family == "shared" and not source_info.has_ratings:
        raise SqlsimError(
            f"{scoring.metric.name} compares ratings, and this source has none. "
            "Use jaccard or cosine, or name the rating with rating_column."
        )
    if scoring.uses_time or (source.duplicates == "last" and source.rating is not None):
        _validate_text_times(fetch_rows, source_info)
    if scoring.uses_time:
        if source.time is None or not fetch_rows(lookups.select_any_time(source)):
            raise SqlsimError(
                "trend, half_life, since and until need the ratings' times, and this source has "
                "none. Name them with time_column."
            )
        validate_time_encoding(fetch_rows, source)
    if source.duplicates == "error" and (duplicate := _describe_duplicate(fetch_rows, source)):
        raise SqlsimError(
            f"{duplicate}, and duplicates='error'. "
            "Remove the duplicates, or choose last, mean, sum or max."
        )


def _validate_text_times(fetch_rows: RowFetcher, source_info: SourceInfo) -> None:
    """Raise if the time column is text, and one of its first values is not an ISO time."""
    time = source_info.source.time
    is_text = time is not None and getattr(time.type, "kind", None) is str
    if time is not None and is_text and (invalid := fetch_rows(lookups.select_invalid_time(time))):
        raise SqlsimError(
            f"Column {source_info.columns.time!r} holds {invalid[0][0]!r}, which is no ISO time. "
            "Convert it in a view, or pass time_column=None."
        )
