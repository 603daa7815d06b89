"""Ranks candidate models on a validation fold, in rounds on growing samples of its users."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.evaluation.folds import Fold, ModelRow
from sqlsim.evaluation.intervals import Estimate, Estimates
from sqlsim.evaluation.specifications import ModelSpecification
from sqlsim.evaluation.splits import select_shuffled_users
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.results.rows import Trial

INITIAL_SAMPLE_USERS = 250  # a smaller sample cannot separate even poor candidates from good ones
HALVING_FACTOR = 4  # each round multiplies the users, and divides the candidates, by this
FINALIST_COUNT = 3


class ScoredCandidate(NamedTuple):
    """A candidate with its NDCG (or, if it only predicts, its RMSE) on `user_count` users."""

    specification: ModelSpecification
    estimate: Estimate
    user_count: int

    @property
    def loss(self) -> float:
        """The score, negated for NDCG so that lower is always better."""
        return -self.estimate.value if self.specification.recommend else self.estimate.value

    def to_trial(self) -> Trial:
        return Trial(self.specification.name, self.estimate.value, self.user_count)


class Search:
    """Scores candidates on `fold`, and remembers each one's score on its largest sample."""

    def __init__(self, workspace: Workspace, fold: Fold, *, is_prediction: bool) -> None:
        self._fold = fold
        test = fold.test if is_prediction else fold.relevant
        self._users = workspace.create_table_as("users", select_shuffled_users(test, fold.training))
        self.user_count = workspace.count_rows(self._users)
        self._scores: dict[str, ScoredCandidate] = {}

    def run_round(
        self, candidates: Iterable[ModelSpecification], sample_size: int
    ) -> list[ScoredCandidate]:
        """Score `candidates` on `sample_size` users, or on all if that is over half. Best first."""
        if 2 * sample_size > self.user_count:
            sample_size = self.user_count
        by_name = {candidate.name: candidate for candidate in candidates}
        unscored = [
            candidate
            for name, candidate in by_name.items()
            if name not in self._scores or self._scores[name].user_count != sample_size
        ]
        with log_stage(f"Try {len(unscored)} candidates on {sample_size:,} users"):
            self._score_candidates(unscored, sample_size)
        return sorted((self._scores[name] for name in by_name), key=lambda scored: scored.loss)

    def run_successive_halving(self, candidates: Sequence[ModelSpecification]) -> None:
        """Score all `candidates` on a small sample, and the best ones on ever larger samples."""
        round_count = max(len(candidates) // FINALIST_COUNT, 1).bit_length()
        sample_size = max(INITIAL_SAMPLE_USERS, self.user_count // HALVING_FACTOR**round_count)
        while len(candidates) > FINALIST_COUNT and 2 * sample_size <= self.user_count:
            survivor_count = max(FINALIST_COUNT, math.ceil(len(candidates) / HALVING_FACTOR))
            survivors = self.run_round(candidates, sample_size)[:survivor_count]
            candidates = [scored.specification for scored in survivors]
            sample_size *= HALVING_FACTOR
        self.run_round(candidates, self.user_count)

    def rank_candidates(self) -> list[ScoredCandidate]:
        """List every scored candidate: those with the largest sample first, and then by score."""
        return sorted(self._scores.values(), key=lambda scored: (-scored.user_count, scored.loss))

    def _score_candidates(self, candidates: Sequence[ModelSpecification], sample_size: int) -> None:
        fold, rows = self._fold, []
        users = sa.select(self._users.c.user_id).where(self._users.c.position <= sample_size)
        models = [model for candidate in candidates for model in candidate.models]
        fold.precompute_shared_sums(models, keep_sums=True)
        for candidate in candidates:
            estimates = Estimates()
            if candidate.recommend:
                rows.append(ModelRow(candidate.name, candidate.recommend, estimates))
            else:
                fold.measure_prediction_errors(estimates, candidate.name, candidate.predict, users)
            estimate = estimates["ndcg" if candidate.recommend else "rmse"]
            self._scores[candidate.name] = ScoredCandidate(candidate, estimate, sample_size)
        fold.measure_recommendations(rows, users)
