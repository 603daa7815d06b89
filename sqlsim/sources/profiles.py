"""Parses a profile, which is ratings that are not stored: `{id: rating}`, ids, or a text."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlsim.errors import SqlsimError, validate_number
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.source import MAX_RATING_MAGNITUDE, Axis
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.words import split_words

# Returns each id as it is stored, or None for an id to skip.
type IdResolver = Callable[[Sequence[object]], list[Any]]


@dataclass(frozen=True)
class TextProfile:
    """A text to compare with loaded documents."""

    text: str


def is_profile(subject: object) -> bool:
    """Whether `subject` is a collection or a `TextProfile`, rather than one id."""
    if isinstance(subject, str | bytes):
        return False
    return isinstance(subject, TextProfile | Iterable)


def parse_profile(
    dataset: Dataset, axis: Axis, profile: Any, scoring: SimilarityConfig, resolve_ids: IdResolver
) -> list[tuple[Any, float]]:
    """Return (stored feature id, value) for the `profile` of an entity on `axis`."""
    features = axis.opposite
    if isinstance(profile, TextProfile):
        return _count_known_words(dataset, features, profile.text)
    if hasattr(profile, "items"):  # a mapping or a pandas Series
        ratings = {id: value for id, value in profile.items() if not _is_missing(value)}
    elif scoring.metric.family == "shared":
        raise SqlsimError(
            f"{scoring.metric.name} compares ratings, and a list has none. "
            f"Pass {{{features.noun}: rating}}, or use jaccard or cosine."
        )
    else:
        ids = (id if isinstance(id, Hashable) else repr(id) for id in profile)
        ratings = dict.fromkeys(ids, 1)
    values = (
        validate_number(f"The rating of {id!r}", value, -MAX_RATING_MAGNITUDE, MAX_RATING_MAGNITUDE)
        for id, value in ratings.items()
    )
    # Through a dict, since 42 and "42" are one feature.
    stored_ratings = dict(zip(resolve_ids(list(ratings)), values, strict=True))
    return [(id, value) for id, value in stored_ratings.items() if id is not None]


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _count_known_words(dataset: Dataset, features: Axis, text: str) -> list[tuple[Any, float]]:
    """Return (word, count) for the words of `text` that occur in a loaded document."""
    if not dataset.source_info.has_documents or features.name != "items":
        raise SqlsimError(
            "A text can be compared only with documents. Load some with layout='documents', "
            "then ask db.users."
        )
    counts: Mapping[str, int] = Counter(split_words(text))
    # A word that is in no document cannot change their order.
    stored_counts = zip(dataset.find_ids(features, list(counts)), counts.values(), strict=True)
    return [(word, float(count)) for word, count in stored_counts if word is not None]
