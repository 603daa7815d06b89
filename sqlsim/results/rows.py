"""The row types of results. An id has the type of its column in the database."""

from datetime import datetime
from typing import Any, Literal, NamedTuple


class Neighbor(NamedTuple):
    """`overlap` counts the features that the two entities share."""

    id: Any
    score: float
    overlap: int


class RankedNeighbor(NamedTuple):
    id: Any
    neighbor_id: Any
    rank: int
    score: float
    overlap: int


class Match(NamedTuple):
    """With `unmatched=True`, a row without a match has None in every field except `id`."""

    id: Any
    match_id: Any | None
    rank: int | None
    score: float | None
    overlap: int | None


class Member(NamedTuple):
    """`group_id` is the smallest id in the group."""

    id: Any
    group_id: Any


class Pair(NamedTuple):
    id: Any
    other_id: Any
    score: float | None
    overlap: int


class SharedFeature(NamedTuple):
    """`x` and `y` are the two ratings as stored, before any weighting or centring."""

    feature: Any
    x: float
    y: float
    contribution: float | None


class Prediction(NamedTuple):
    """`support` counts the votes. `score` is None if the rating cannot be predicted."""

    user_id: Any
    item_id: Any
    score: float | None
    support: int


class Recommendation(NamedTuple):
    """An item from the popularity fallback has no score and support 0."""

    id: Any
    score: float | None
    support: int


class Reason(NamedTuple):
    """One vote: an item that the user rated, or a neighbour who rated the item."""

    id: Any
    similarity: float
    rating: float
    share: float


class ExplainedRecommendation(NamedTuple):
    id: Any
    score: float | None
    support: int
    because: tuple[Reason, ...]


class Quality(NamedTuple):
    """A measure is None if it does not apply. `unanswered` is a fraction of the test ratings."""

    name: str
    rmse: float | None = None
    mae: float | None = None
    unanswered: float | None = None
    precision: float | None = None
    recall: float | None = None
    ndcg: float | None = None
    coverage: float | None = None


class Interval(NamedTuple):
    """A measure's 95% interval over users. `low` and `high` are None below three users.

    `like_best` is true if a paired comparison finds no significant difference from the best row.
    """

    name: str
    measure: str
    value: float
    low: float | None
    high: float | None
    like_best: bool


class Basis(NamedTuple):
    """Counts the test ratings of the "predictions" or the "lists", or one excluded group.

    The part "repeats" counts those of the lists whose (user, item) also occurs in training.
    """

    part: str
    users: int
    ratings: int


class Trial(NamedTuple):
    """A candidate's NDCG or RMSE in its last round, and the number of `users` in that round."""

    name: str
    score: float
    users: int


type RunKind = Literal["full", "incremental", "unchanged", "failed"]


class Run(NamedTuple):
    """One build or refresh. `recomputed` counts the rebuilt lists, of `entities` in total."""

    name: str
    started_at: datetime
    seconds: float
    kind: RunKind
    recomputed: int
    entities: int
    error: str | None = None


class Status(NamedTuple):
    """`stale` says whether a refresh has work to do, and is None where that is not known."""

    name: str
    state: Literal["ok", "overdue", "failed"]
    refreshed_at: datetime
    age_seconds: int
    stale: bool | None
    schedule: str | None
    next_run: datetime | None
    last_run: str
    last_error: str | None
