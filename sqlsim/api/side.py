"""`db.users` and `db.items`: comparisons of the entities on one side of the ratings."""

from collections.abc import Iterable
from typing import Any, Unpack

from sqlsim.api import comparisons, requests
from sqlsim.api.declarations import get_option_names, should_skip_unknown, split_options
from sqlsim.api.options import (
    FitOptions,
    GroupOptions,
    MaterializeOptions,
    NeighborOptions,
    RefreshOptions,
    ScoringOptions,
)
from sqlsim.choices import Unknown
from sqlsim.execution.vector_source import VectorSource
from sqlsim.query import pipeline
from sqlsim.query.cte import Query
from sqlsim.results.explanation import Explanation
from sqlsim.results.matrix import Matrix
from sqlsim.results.result import Result
from sqlsim.results.rows import Member, Neighbor, Pair, RankedNeighbor, Run
from sqlsim.sources.dataset import VectorDataset, retrying
lazy from sqlsim.api.explain import explain_pair
lazy from sqlsim.api.jobs import JOB_FACTORIES
lazy from sqlsim.execution.neighbors import fetch_many_neighbors
lazy from sqlsim.recommender import neighbors_job
lazy from sqlsim.tables import lifecycle


class Side:
    """Users compared by the items that they rated, or items by the users who rated them.

    The compared users or items are the entities, and the other side supplies their features. The
    default metric is "tanimoto".
    """

    def __init__(self, vectors: VectorSource) -> None:
        self._vectors, self._backend, self._axis = vectors, vectors.backend, vectors.axis

    def similarity(
        self, a: object, b: object, metric: str | None = None, **options: Unpack[ScoringOptions]
    ) -> float | None:
        """Return the score of the entities `a` and `b`.

        An undefined score is 0.0 for a similarity and None for a distance.

        >>> db.users.similarity("Lisa Rose", "Gene Seymour", metric="pearson")
        0.396059...
        """
        return self.compare(a, b, metric, **options).score

    @retrying
    def compare(
        self, a: object, b: object, metric: str | None = None, **options: Unpack[ScoringOptions]
    ) -> Pair:
        """Return the score of `a` and `b` with their overlap, the number of shared features.

        >>> db.users.compare("Toby", "Lisa Rose", metric="jaccard")
        Pair(id='Toby', other_id='Lisa Rose', score=0.5, overlap=3)
        """
        request = requests.parse_pair_request(self._vectors, metric, options)
        return comparisons.compare_pair(self._dataset, request, a, b)

    @retrying
    def similarity_query(
        self, a: object, b: object, metric: str | None = None, **options: Unpack[ScoringOptions]
    ) -> Query:
        """Build the SQLAlchemy Select of (score, overlap) for `compare`, without running it."""
        request = requests.parse_pair_request(self._vectors, metric, options, standalone=True)
        left_id, right_id = (self._dataset.bind_id(self._axis, id) for id in (a, b))
        return pipeline.build_similarity_query(
            request.source, request.axis, request.scoring, left_id, right_id
        )

    @retrying
    def neighbors(
        self,
        id: object = None,
        metric: str | None = None,
        k: int | None = 10,
        *,
        text: str | None = None,
        unknown: Unknown = "error",
        **options: Unpack[NeighborOptions],
    ) -> Result[Neighbor]:
        """Return the `k` nearest entities, best first, as rows of (id, score, overlap).

        `id` is a stored id, or a profile that is not stored: `{feature: rating}` or a list of
        features. If documents were loaded, pass `text` instead to compare a text with them. All
        filters apply before the top `k` are selected, and `k=None` returns all neighbours. With
        `unknown="skip"`, an unknown id has no neighbours and is omitted from a profile.

        >>> db.users.neighbors("Toby", metric="pearson", k=1)[0]
        Neighbor(id='Lisa Rose', score=0.99124..., overlap=3)
        """
        request = requests.parse_neighbor_request(self._vectors, metric, k, options)
        return comparisons.fetch_neighbors(
            self._vectors, request, id, text, skip_unknown=should_skip_unknown(unknown)
        )

    @retrying
    def neighbors_query(
        self,
        id: object = None,
        metric: str | None = None,
        k: int | None = 10,
        *,
        text: str | None = None,
        **options: Unpack[NeighborOptions],
    ) -> Query:
        """Build the SQLAlchemy Select for `neighbors`, to run, join or pass to `db.to_sql`."""
        request = requests.parse_neighbor_request(
            self._vectors, metric, k, options, standalone=True
        )
        if requests.is_stored_id(id, text):
            return pipeline.build_neighbors_query(*request, self._dataset.bind_id(self._axis, id))
        profile = self._vectors.build_profile_query(id, text, request.scoring)
        return pipeline.build_profile_neighbors_query(*request, profile)

    @retrying
    def neighbors_many(
        self,
        ids: Iterable[object] | None,
        metric: str | None = None,
        k: int | None = 10,
        *,
        unknown: Unknown = "error",
        **options: Unpack[NeighborOptions],
    ) -> Result[RankedNeighbor]:
        """Return the `k` nearest neighbours of each of `ids`, or of all entities if it is None.

        The rows are (id, neighbor_id, rank, score, overlap), ordered by id.

        >>> len(db.users.neighbors_many(["Toby", "Lisa Rose"], k=2))
        4
        """
        request = requests.parse_neighbor_request(self._vectors, metric, k, options)
        request = requests.restrict_request_to_ids(
            self._vectors, request, ids, skip_unknown=should_skip_unknown(unknown)
        )
        rows = fetch_many_neighbors(self._dataset, request)
        labels = self._dataset.fetch_labels(self._axis, {id for row in rows for id in row[:2]})
        return Result(RankedNeighbor, rows, {"id": labels, "neighbor_id": labels})

    @retrying
    def neighbors_many_query(
        self,
        ids: Iterable[object] | None,
        metric: str | None = None,
        k: int | None = 10,
        **options: Unpack[NeighborOptions],
    ) -> Query:
        """Build the SQLAlchemy Select for `neighbors_many`, without running it."""
        request = requests.parse_neighbor_request(
            self._vectors, metric, k, options, standalone=True
        )
        request = requests.restrict_request_to_ids(self._vectors, request, ids)
        return pipeline.build_many_neighbors_query(*request)

    @retrying
    def matrix(
        self,
        ids: Iterable[object] | None = None,
        metric: str | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Matrix:
        """Score every pair among `ids`, or among all entities. The limit is 2,000 entities.

        >>> db.users.matrix(["Toby", "Lisa Rose"], metric="jaccard").scores
        [[1.0, 0.5], [0.5, 1.0]]
        """
        request = requests.parse_pair_request(self._vectors, metric, options)
        return comparisons.compute_matrix(self._dataset, request, ids)

    @retrying
    def explain(
        self, a: object, b: object, metric: str | None = None, **options: Unpack[ScoringOptions]
    ) -> Explanation:
        """Return the features that `a` and `b` share, and the metric's formula with its values.

        >>> db.users.explain("Toby", "Lisa Rose", metric="jaccard").working
        '3 / ((3 + 6) - 3)'
        """
        request = requests.parse_pair_request(self._vectors, metric, options)
        return explain_pair(self._dataset, request, a, b)

    def groups(self, metric: str | None = None, **options: Unpack[GroupOptions]) -> Result[Member]:
        """Group the entities into connected components, as rows of (id, group_id).

        Two entities are connected if their score satisfies `min_score` or `max_distance`, one of
        which is required. `group_id` is the smallest id in the group.

        >>> {row.group_id for row in db.users.groups("jaccard", min_score=1)}
        {'Gene Seymour'}
        """
        self._backend.require_feature("groups")
        request = requests.parse_match_request(self._vectors, metric, None, options)
        return comparisons.compute_groups(self._vectors, request)

    def materialize(
        self,
        name: str,
        metric: str | None = None,
        k: int | None = 10,
        **options: Unpack[MaterializeOptions],
    ) -> Run:
        """Store every entity's `k` nearest neighbours in the table `name`.

        Its columns are (id, neighbor_id, rank, score, overlap). The definition is stored too, for
        `db.refresh()`. An existing table of that name is replaced if sqlsim created it, and is an
        error otherwise. With `fit`, the scores are the fitted weights.

        >>> db.items.materialize("similar_films", metric="cosine", schedule="0 3 * * *").entities
        6
        """
        refresh_options, table_options = split_options(options, *get_option_names(RefreshOptions))
        fit_options, table_options = split_options(table_options, *get_option_names(FitOptions))
        definition = requests.parse_neighbors_definition(self._vectors, metric, k, table_options)
        if fit_options:
            definition = neighbors_job.add_recommender_options(definition, fit_options)
        return lifecycle.create_materialized_table(
            JOB_FACTORIES, self._backend, name, definition, refresh_options
        )

    def labels(self, ids: Iterable[object]) -> dict[Any, str]:
        """Return `{id: label}` for those of `ids` that have a label."""
        return self._synchronize_dataset().fetch_labels(self._axis, ids)

    def find(self, name: object) -> Any:
        """Return the stored id that equals `name`, or whose label is `name` in any letter case.

        >>> db.users.find("Toby")
        'Toby'
        """
        return self._synchronize_dataset().resolve_id_or_label(self._axis, name)

    @property
    def _dataset(self) -> VectorDataset:
        return self._vectors.dataset

    def _synchronize_dataset(self) -> VectorDataset:
        """Return the dataset, updated if its source changed. `retrying` calls this."""
        return self._vectors.synchronize_dataset()
