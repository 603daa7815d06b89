"""`sqlsim.similarity`: the score of two values that are in no database."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, Unpack

from sqlsim.api.database import connect
from sqlsim.api.options import ScoringOptions
from sqlsim.errors import SqlsimError, validate_number
from sqlsim.metrics import SimilarityConfig


def similarity(
    a: object, b: object, metric: str | None = None, **options: Unpack[ScoringOptions]
) -> float | None:
    """Return the score of two lists of numbers, two dicts of numbers, two sets or two strings.

    The default metric is "cosine", and "jaccard" for sets. An undefined score is 0.0 for a
    similarity and None for a distance.

    >>> sqlsim.similarity([1, 2, 3], [2, 4, 7], metric="pearson")
    0.993399...
    >>> sqlsim.similarity({"tea", "jam"}, {"tea"})
    0.5
    """
    kind = _classify_value(a)
    if kind is None or kind != _classify_value(b):
        raise SqlsimError(
            "similarity takes two lists of numbers, two dicts, two sets or two strings, "
            f"not {type(a).__name__} and {type(b).__name__}."
        )
    pair: Any = (a, b)
    with connect() as db:
        if kind is str:
            texts = db.records({"text": pair}, text="text", missing="")  # "None" is a word here
            return texts.similarity(1, 2, metric, **options)
        if kind is list:
            vectors = [_format_vector(values) for values in pair]
            return db.records({"v": vectors}, vector="v").similarity(1, 2, metric, **options)
        metric = metric or ("jaccard" if kind is set else "cosine")
        scoring = SimilarityConfig.parse({"metric": metric, **options})
        rows = _convert_to_ratings(pair)
        if not all(pair):
            return scoring.metric.undefined
        db.load(rows)
        return db.users.similarity(0, 1, metric, **options)


def _classify_value(value: object) -> type | None:
    """Return str, dict, set or list for the way `value` is compared, or None if it cannot be."""
    kinds = {str: str, Mapping: dict, Set: set, bytes: None, Iterable: list}
    return next((kind for base, kind in kinds.items() if isinstance(value, base)), None)


def _format_vector(values: Iterable[object]) -> str:
    """Validate a list of numbers, and format it as a cell of a vector column."""
    numbers = [validate_number("Each value", value) for value in values]
    if not numbers:
        raise SqlsimError("An empty list has no score. Pass at least one number.")
    return repr(numbers)


def _convert_to_ratings(
    collections: Iterable[Set[object] | Mapping[object, object]],
) -> list[tuple[float, ...]]:
    """Convert sets to rows of (entity, feature), and dicts to rows of (entity, feature, value)."""
    feature_ids: dict[object, int] = {}  # keys may have any type, so they are encoded as integers
    rows: list[tuple[float, ...]] = []
    for entity_id, collection in enumerate(collections):
        for key in collection:
            row: tuple[float, ...] = (entity_id, feature_ids.setdefault(key, len(feature_ids)))
            if isinstance(collection, Mapping):
                row += (validate_number(f"The value of {key!r}", collection[key]),)
            rows.append(row)
    return rows
