"""Matches the left entities of one set of vectors with the right ones, which are all integers.

Entities whose vectors differ only in the names of features that the other side lacks form a
*class*. It is scored once, through its smallest entity.

A one-to-one match is the greedy matching over all pairs, ordered by score, overlap, left entity and
right entity. Under a strict order of pairs, that is the only stable matching. So deferred
acceptance finds it from a prefix of each left entity's candidates, and only an entity whose whole
prefix is rejected needs more. As in the Suitor algorithm (Manne and Halappanavar, 2014), it then
fetches only candidates that score at least as well as the right entity's current match.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.execution.block_scorer import NEIGHBOR_COLUMNS
from sqlsim.execution.duplicates import mask_unshared_features, select_duplicate_vectors
from sqlsim.execution.stages import log_stage
from sqlsim.execution.top_k import compute_top_k
from sqlsim.execution.workspace import Workspace
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import Query, select_with_columns
from sqlsim.query.ranking import NO_THRESHOLD, RankingConfig, round_score

type SortKey = tuple[float, int]  # the rounded score and the overlap, such that smaller is better
type Classes = dict[int, list[int]]  # each representative's entities, in ascending order
# Stores the top k of the `ids` of a ranking, given (entity, floor) for its `among`, or None.
type ListSearch = Callable[[RankingConfig, sa.Table | None], sa.FromClause]


class Edge(NamedTuple):
    """A candidate pair of two classes, named by their representatives."""

    key: SortKey
    left: int
    right: int
    score: float
    overlap: int


class Match(NamedTuple):
    left: int
    right: int
    edge: Edge


def match_top_k(
    workspace: Workspace,
    vectors: sa.FromClause,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    right_count: int,
) -> sa.Table:
    """Store (id, neighbor_id, rank, score, overlap) for the best `ranking.k` of each left entity.

    The right entities are those below `right_count`.
    """
    k = ranking.k or max(right_count, 1)
    left, right = _store_classes(workspace, vectors, scoring, right_count)
    # Ties go to the smaller entity, so only the first k of a right class can be listed.
    ranking = replace(
        ranking, k=k, ids=_select_first_members(left, 1), among=_select_first_members(right, k)
    )
    vectors = _filter_vectors(workspace, vectors, ranking)
    lists = compute_top_k(workspace, vectors, scoring, ranking).rows
    expanded = select_with_columns(lists, id=left.c.entity).where(
        left.c.representative == lists.c.id
    )
    return workspace.create_table_as("matches", expanded)


def match_one_to_one(
    workspace: Workspace,
    vectors: sa.FromClause,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    right_count: int,
) -> sa.Table:
    """Like `match_top_k`, but store the greedy matching, which uses each entity at most once."""
    left, right = _store_classes(workspace, vectors, scoring, right_count)
    representatives = replace(
        ranking, ids=_select_first_members(left, 1), among=_select_first_members(right, 1)
    )
    vectors = _filter_vectors(workspace, vectors, representatives)

    def search_lists(ranking: RankingConfig, floors: sa.Table | None) -> sa.FromClause:
        # A metric that counts all features needs the other vectors too.
        needs_all = floors is None or scoring.sums.counts_features
        subset = vectors if needs_all else _filter_vectors(workspace, vectors, ranking)
        return compute_top_k(workspace, subset, scoring, ranking, floors=floors).rows

    return match_classes(workspace, left, right, scoring, ranking, search_lists)


def match_classes(
    workspace: Workspace,
    left: sa.FromClause,
    right: sa.FromClause,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    search_lists: ListSearch,
) -> sa.Table:
    """Store the greedy matching of `left` and `right`, each (entity, representative, ordinal)."""
    ranking = replace(
        ranking, k=1, ids=_select_first_members(left, 1), among=_select_first_members(right, 1)
    )
    matching = GreedyMatching(_fetch_classes(workspace, left), _fetch_classes(workspace, right))
    matching.add_candidates(_fetch_candidates(workspace, search_lists(ranking, None), scoring), k=1)

    config = workspace.planner_config
    k, previous_count = 1, 0
    while (pending := matching.get_pending()) and (floors := matching.get_floors(pending)):
        has_progressed = len(matching.matches) > previous_count
        min_k = max(config.matching_min_refetch_k, k if has_progressed else 2 * k)
        k = max(min_k, min(8 * k, config.matching_max_round_pairs // len(pending)))
        previous_count = len(matching.matches)
        with workspace.open_table_scope():
            ids = workspace.create_table("pending", {"entity": sa.Integer}, zip(pending))
            among = workspace.create_table(
                "floors", {"entity": sa.Integer, "floor": sa.Double}, floors
            )
            ranking = replace(ranking, k=k, ids=sa.select(ids), among=sa.select(among.c.entity))
            candidates = _fetch_candidates(workspace, search_lists(ranking, among), scoring)
        matching.add_candidates({left: candidates.get(left, []) for left in pending}, k)
    rows = ((left, right, 1, edge.score, edge.overlap) for left, right, edge in matching.matches)
    return workspace.create_table("matches", NEIGHBOR_COLUMNS, rows)


def _store_classes(
    workspace: Workspace, vectors: sa.FromClause, scoring: SimilarityConfig, right_count: int
) -> tuple[sa.Table, sa.Table]:
    """Store (entity, representative, ordinal) for the left entities and for the right ones."""
    is_right = vectors.c.entity < right_count
    left: sa.FromClause = sa.select(vectors).where(~is_right).subquery()
    right: sa.FromClause = sa.select(vectors).where(is_right).subquery()
    # Leaving out an entity with features of its own would change the number of features.
    if not scoring.sums.counts_features:
        left, right = mask_unshared_features(left, right), mask_unshared_features(right, left)
    return (
        workspace.store_stage("Classify left vectors", "classes", select_duplicate_vectors(left)),
        workspace.store_stage("Classify right vectors", "classes", select_duplicate_vectors(right)),
    )


def _select_first_members(classes: sa.FromClause, count: int) -> Query:
    """Select the smallest `count` entities of each class."""
    return sa.select(classes.c.entity).where(classes.c.ordinal <= count)


def _filter_vectors(
    workspace: Workspace, vectors: sa.FromClause, ranking: RankingConfig
) -> sa.Table:
    """Store the vectors of the entities in `ranking.ids` or `ranking.among`."""
    entities = sa.union_all(*(sa.select(query.subquery()) for query in ranking.queries.values()))
    return workspace.create_table_as(
        "filtered_vectors", sa.select(vectors).where(vectors.c.entity.in_(entities))
    )


def _fetch_classes(workspace: Workspace, classes: sa.FromClause) -> Classes:
    query = sa.select(classes.c.representative, classes.c.entity).order_by(classes.c.entity)
    members: Classes = {}
    for representative, entity in workspace.fetch_rows(query):
        members.setdefault(representative, []).append(entity)
    return members


def _fetch_candidates(
    workspace: Workspace, lists: sa.FromClause, scoring: SimilarityConfig
) -> dict[int, list[Edge]]:
    """Fetch the edges of each left class, best first."""
    rounded_score = round_score(lists.c.score, scoring.metric.angular)
    cost = rounded_score if scoring.metric.distance else -rounded_score
    query = sa.select(cost, *lists.c["id", "neighbor_id", "score", "overlap"])
    candidates = defaultdict(list)
    for key, left, right, score, overlap in workspace.fetch_rows(query.order_by(lists.c.rank)):
        candidates[left].append(Edge((key, -overlap), left, right, score, overlap))
    return candidates


class GreedyMatching:
    """The greedy matching over the candidates that have been fetched so far."""

    def __init__(self, left_classes: Classes, right_classes: Classes) -> None:
        self.matches: list[Match] = []
        self._left_classes, self._right_classes = left_classes, right_classes
        self._edges: dict[tuple[int, int], Edge] = {}
        self._cutoffs: dict[int, Edge] = {}  # the last edge of each truncated candidate list
        self._worst_matches: dict[int, Match] = {}  # of each right class with no free entity

    def add_candidates(self, candidates: dict[int, list[Edge]], k: int) -> None:
        """Add the best `k` edges of some left classes, and recompute `matches`."""
        for left, edges in candidates.items():
            self._edges.update(((left, edge.right), edge) for edge in edges)
            if len(edges) == k:
                self._cutoffs[left] = edges[-1]
            else:
                self._cutoffs.pop(left, None)
        with log_stage("Match greedily") as stage:
            self._recompute_matches()
            stage.row_count = len(self.matches)

    def _recompute_matches(self) -> None:
        """Match all edges in order, and then discard those that can never match again."""
        free_left, free_right = (
            {representative: deque(entities) for representative, entities in classes.items()}
            for classes in (self._left_classes, self._right_classes)
        )
        self.matches = [
            match
            for _, tied_edges in groupby(sorted(self._edges.values()), attrgetter("key"))
            for match in self._match_ties(tied_edges, free_left, free_right)
        ]
        self._worst_matches = {
            match.edge.right: match for match in self.matches if not free_right[match.edge.right]
        }
        self._edges = {
            pair: edge
            for pair, edge in self._edges.items()
            if not self._is_rejected(edge.right, edge.key, edge.left)
        }

    def get_pending(self) -> dict[int, int]:
        """Return the first unmatched entity of each left class that may have more candidates."""
        counts = Counter(match.edge.left for match in self.matches)
        return {
            left: self._left_classes[left][counts[left]]
            for left in self._cutoffs
            if counts[left] < len(self._left_classes[left])
        }

    def get_floors(self, pending: dict[int, int]) -> list[tuple[int, float]]:
        """Return (right class, minimum sort score) for each class that `pending` may take."""
        best_key, entity = min((self._cutoffs[left].key, first) for left, first in pending.items())
        floors = {right: -match.edge.key[0] for right, match in self._worst_matches.items()}
        return [
            (right, floors.get(right, NO_THRESHOLD))
            for right in self._right_classes
            if not self._is_rejected(right, best_key, entity)
        ]

    def _is_rejected(self, right: int, key: SortKey, left_entity: int) -> bool:
        """Test whether all of class `right` has better matches, which later rounds only improve."""
        worst = self._worst_matches.get(right)
        return worst is not None and (worst.edge.key, worst.left) < (key, left_entity)

    def _match_ties(
        self,
        edges: Iterator[Edge],
        free_left: dict[int, deque[int]],
        free_right: dict[int, deque[int]],
    ) -> Iterator[Match]:
        """Give each free left entity, in order, the smallest free right entity among `edges`."""
        # Each heap is keyed by a lower bound on the first free entity of the edge's right class.
        heaps: dict[int, list[tuple[int, Edge]]] = defaultdict(list)
        for edge in edges:
            if free_left[edge.left] and free_right[edge.right]:
                heaps[edge.left].append((edge.right, edge))  # sorted, and so a heap
        queue = sorted((free_left[left][0], left) for left in heaps)
        while queue:
            _, left = heapq.heappop(queue)
            heap, cutoff = heaps[left], self._cutoffs.get(left)
            while heap:
                bound, edge = heap[0]
                if not (free := free_right[edge.right]):
                    heapq.heappop(heap)
                elif free[0] != bound:
                    heapq.heapreplace(heap, (free[0], edge))
                else:
                    # Beyond the cutoff, an unfetched tied class may have a smaller entity.
                    if cutoff is None or (edge.key, bound) <= (cutoff.key, cutoff.right):
                        yield Match(free_left[left].popleft(), free.popleft(), edge)
                        if free_left[left]:
                            heapq.heappush(queue, (free_left[left][0], left))
                    break
