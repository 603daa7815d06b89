"""Ratings with encoded ids in a workspace, and the neighbours that models compute from them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from sqlsim.execution.block_scorer import BlockScorer
from sqlsim.execution.cost import warn_if_expensive
from sqlsim.execution.id_encoding import encode_ids, map_ids
from sqlsim.execution.stages import log_plan, log_stage
from sqlsim.execution.top_k import compute_top_k, prepare_vectors
from sqlsim.execution.workspace import Workspace
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import pairs
from sqlsim.query.cte import CTEBuilder
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import Axis
from sqlsim.recommender.aggregation import PAIR_COLUMNS
from sqlsim.recommender.fit_options import FitConfig
from sqlsim.recommender.gram import compute_gram_matrix
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.recommender.ridge import fit_weights
from sqlsim.recommender.trend_factors import TrendFactors

type _ScoringKey = tuple[Axis, SimilarityConfig]


class EncodedRatings:
    """Encodes `copies["ratings"]`, which one model or several may then share.

    Under a time window, `copies["seen"]` has all rated pairs, including those outside the window.
    """

    def __init__(
        self, workspace: Workspace, copies: Mapping[str, sa.FromClause], model: RecommenderConfig
    ) -> None:
        self.workspace = workspace
        ratings, rated_pairs = copies["ratings"], copies.get("seen", copies["ratings"])
        if model.table is None:
            warn_if_expensive(workspace, ratings, model.axis, model.scoring)
        with log_stage("Encode ids"):
            self.ids = {
                "user_id": encode_ids(workspace, rated_pairs.c.user_id),
                "item_id": encode_ids(workspace, model.build_item_id_column(rated_pairs.c.item_id)),
            }
            self.ratings = self.rated_pairs = self.store_encoded("ratings", ratings)
            if "seen" in copies:
                self.rated_pairs = self.store_encoded("rated_pairs", rated_pairs)
        # Only `precompute_shared_sums` fills these, since other callers drop their tables.
        self._scorers: dict[_ScoringKey, BlockScorer] = {}
        self._neighbors: dict[_ScoringKey, tuple[int, sa.FromClause]] = {}
        self._weights: dict[tuple[SimilarityConfig, FitConfig], sa.Table] = {}
        self._summed_scorers: dict[object, BlockScorer] = {}  # by the key of their pair sums

    def store_encoded(self, purpose: str, rows: sa.FromClause) -> sa.Table:
        """Store `rows` with their user_id and item_id encoded. An unknown id becomes NULL."""
        return self.workspace.create_table_as(purpose, map_ids(rows, self.ids), PAIR_COLUMNS)

    def store_trend_factors(self, model: RecommenderConfig) -> TrendFactors | None:
        """Store the factors of `model.trend`, or return None if it has no trend."""
        ctes = CTEBuilder()
        factors = TrendFactors.from_model(ctes, self.ratings, model)
        if factors is None:
            return None
        query = ctes.build_query(sa.select(*factors.items.c["item_id", "trend"]))
        return factors._replace(items=self.workspace.create_table_as("trends", query, ["item_id"]))

    def count_entities(self, axis: Axis) -> int:
        return self.workspace.count_rows(self.ids[axis.entity])

    def get_scorer(self, model: RecommenderConfig) -> BlockScorer:
        """Return the precomputed scorer of `model`, or else create one."""
        if (model.axis, model.scoring) in self._scorers:
            return self._scorers[model.axis, model.scoring]
        workspace = self.workspace
        vectors = BlockScorer.store_vectors(workspace, sa.select(self._prepare_vectors(model)))
        feature_count = workspace.fetch_scalar(sa.select(pairs.build_feature_count(vectors)))
        return BlockScorer(workspace, vectors, model.scoring, feature_count)

    def compute_neighbors(self, model: RecommenderConfig, k: int) -> sa.FromClause:
        """Return (id, neighbor_id, rank, score, overlap) for at least each entity's top k.

        A stored table and fitted weights are returned in full, whatever `k` is.
        """
        if model.table is not None:
            ids = dict.fromkeys(("id", "neighbor_id"), self.ids[model.axis.entity])
            return map_ids(model.table, ids).subquery()
        if model.fit is None:
            return self._compute_nearest(model, k)
        weights = self._weights.get((model.scoring, model.fit))
        return self._fit_models([model])[model.scoring, model.fit] if weights is None else weights

    def precompute_shared_sums(
        self, models: Iterable[RecommenderConfig], *, keep_sums: bool = False
    ) -> None:
        """Compute once, and cache, what `models` have in common and earlier calls have not cached.

        Models that differ only in formula, shrinkage or k share their pair sums, which `keep_sums`
        retains for a later call. Fits that differ only in regularization share their Gram matrix.
        """
        sums_groups: dict[object, list[RecommenderConfig]] = defaultdict(list)
        fit_groups: dict[object, list[RecommenderConfig]] = defaultdict(list)
        for model in models:
            sums_groups[model.axis, model.scoring.sums_key].append(model)
            if model.fit and (model.scoring, model.fit) not in self._weights:
                fit_groups[model.scoring, model.fit.candidate_count].append(model)
        for sums_key, group in sums_groups.items():
            self._precompute_group(sums_key, group, keep_sums=keep_sums)
        for group in fit_groups.values():
            self._weights |= self._fit_models(group)

    def _prepare_vectors(self, model: RecommenderConfig) -> sa.FromClause:
        return prepare_vectors(self.workspace, self.ratings, model.axis, model.scoring)

    def _get_cached_k(self, model: RecommenderConfig) -> int:
        return self._neighbors.get((model.axis, model.scoring), (0, None))[0]

    def _compute_nearest(self, model: RecommenderConfig, k: int) -> sa.FromClause:
        """Return at least each entity's `k` nearest neighbours under `model.scoring`."""
        if self._get_cached_k(model) >= k:
            return self._neighbors[model.axis, model.scoring][1]
        vectors = self._prepare_vectors(model)
        return compute_top_k(self.workspace, vectors, model.scoring, RankingConfig(k))[0]

    def _fit_models(
        self, models: list[RecommenderConfig]
    ) -> dict[tuple[SimilarityConfig, FitConfig], sa.Table]:
        """Store the ranked weights of `models`, which have the same candidates."""
        workspace, scoring = self.workspace, models[0].scoring
        fits = {model.fit for model in models if model.fit}
        (candidate_count,) = {fit.candidate_count for fit in fits}
        with workspace.open_table_scope() as retained_tables:
            neighbors = self._compute_nearest(models[0], candidate_count)
            candidates = sa.select(neighbors).where(neighbors.c.rank <= candidate_count).subquery()
            gram = compute_gram_matrix(workspace, self.ratings, candidates, scoring.max_frequency)
            weights = {
                (scoring, fit): fit_weights(
                    workspace, gram, fit.regularization, RankingConfig(None)
                )
                for fit in fits
            }
            retained_tables += weights.values()
        return weights

    def _precompute_group(
        self, sums_key: object, models: list[RecommenderConfig], *, keep_sums: bool
    ) -> None:
        """Cache the neighbours or the scorer of `models`, which all have the same pair sums."""
        axis, workspace = models[0].axis, self.workspace
        unlimited_scorings = {model.scoring for model in models if not _get_neighbor_count(model)}
        largest_models = {
            model.scoring: model
            for model in sorted(models, key=_get_neighbor_count)
            if _get_neighbor_count(model) > self._get_cached_k(model)
        }
        scorings = {*largest_models, *unlimited_scorings}
        can_share = all(scoring.is_reversible for scoring in scorings)
        if can_share and len(scorings) > 1 and sums_key not in self._summed_scorers:
            self._store_pair_sums(sums_key, models[0])
        scorers = {}
        if can_share and (summed := self._summed_scorers.get(sums_key)):
            scorers = {
                scoring: BlockScorer(
                    workspace, summed.vectors, scoring, summed.feature_count, summed.pair_sums_table
                )
                for scoring in scorings
            }
        for scoring, model in largest_models.items():
            k = _get_neighbor_count(model)
            neighbors: sa.FromClause
            if scorers:
                entity_count = self.count_entities(axis)
                neighbors = scorers[scoring].compute_top_k(RankingConfig(k), entity_count)
            else:
                neighbors = self._compute_nearest(model, k)
            self._neighbors[axis, scoring] = k, neighbors
        for scoring in unlimited_scorings & scorers.keys():
            self._scorers[axis, scoring] = scorers[scoring]
        is_in_use = any((key[0], key[1].sums_key) == sums_key for key in self._scorers)
        if sums_key in self._summed_scorers and not (keep_sums or is_in_use):
            pair_sums = self._summed_scorers.pop(sums_key).pair_sums_table
            assert pair_sums is not None
            workspace.drop_tables(pair_sums)

    def _store_pair_sums(self, sums_key: object, model: RecommenderConfig) -> None:
        """Cache a scorer with a table of all pair sums, unless that table would be too large."""
        workspace, scorer = self.workspace, self.get_scorer(model)
        entity_count = self.count_entities(model.axis)
        blocks = scorer.plan_blocks(entity_count)
        max_pair_count = sum(
            min(block.cost, (block.last - block.first + 1) * entity_count) for block in blocks
        )
        if max_pair_count > workspace.planner_config.max_shared_pairs:
            return
        log_plan("shared pair sums")
        ctes = CTEBuilder()
        query = ctes.build_query(sa.select(scorer.build_block_sums(ctes, None)))
        pair_sums = workspace.create_table_as("pair_sums", query.params(first=0, last=-1), ["id"])
        workspace.insert_blocks("Summing", pair_sums, query, blocks)
        scorer.pair_sums_table = pair_sums
        self._summed_scorers[sums_key] = scorer


def _get_neighbor_count(model: RecommenderConfig) -> int:
    """Return how many nearest neighbours `model` needs for each entity, or 0 if it needs all."""
    if model.fit is not None:
        return model.fit.candidate_count
    return int(model.neighbors) if model.limits_neighbors else 0
