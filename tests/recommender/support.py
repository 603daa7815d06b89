"""A recommender in plain Python, and helpers that several recommender test modules share."""

from collections import Counter, defaultdict
from functools import cache

import numpy as np
import sqlalchemy as sa

from tests.helpers import to_approximate_rows
from tests.reference import DISTANCES, Reference

USER, ITEM = 0, 1  # indexes into a rating, and into the reference's lists for both sides

# Planner overrides under which a small input uses the upper bound and threshold pruning.
BOUNDED_PLANS = frozendict(
    upper_bound_min_history_length=0,
    upper_bound_min_join_rows=-400,
    upper_bound_candidates_per_rank=1,
    pruning_min_contributions=0,
    pruning_head_items_per_rank=5,
    max_sparse_groups=600,
)


def get_ids(rows):
    return [row.id for row in rows]


def execute_sql(db, *statements):
    with db._backend.write() as connection:
        for statement in statements:
            connection.execute(sa.text(statement))


def to_ranked_rows(lists):
    """Convert (key, rows of (id, ...)) to the approximate rows (key, id, rank, ...) of a table."""
    return to_approximate_rows(
        (key, id, rank, *values)
        for key, rows in lists
        for rank, (id, *values) in enumerate(rows, 1)
    )


class ReferenceRecommender:
    """Follows the documented definitions. `table_k` limits each entity's list of neighbours."""

    def __init__(
        self, rows, by, metric, method, neighbors=None, damping=0, table_k=None, **options
    ):
        self.by, self.method, self.neighbors, self.damping = by, method, neighbors, damping
        self.ratings = {(user, item): rating for user, item, rating in rows}
        self.mean = sum(self.ratings.values()) / len(rows)
        self.scores = Reference(rows, by, metric, **options)
        self.table_k = neighbors if method == "sum" and neighbors else table_k
        self.get_neighbors = cache(lambda id: self.scores.neighbors(id, self.table_k))
        self.rated = [{}, {}]
        for (user, item), rating in self.ratings.items():
            self.rated[USER].setdefault(user, {})[item] = rating
            self.rated[ITEM].setdefault(item, {})[user] = rating
        self.biases = [defaultdict(float), defaultdict(float)]
        for _ in range(10):
            for side, regularization in ((ITEM, 10), (USER, 15)):
                for id, ratings in self.rated[side].items():
                    residual = sum(
                        rating - self.mean - self.biases[1 - side][other_id]
                        for other_id, rating in ratings.items()
                    )
                    self.biases[side][id] = residual / (regularization + len(ratings))

    def predict_baseline(self, user, item):
        if self.method == "baseline":
            return self.mean + self.biases[USER][user] + self.biases[ITEM][item]
        if self.method != "centered":
            return 0
        ratings = self.rated[USER][user] if self.by == "users" else self.rated[ITEM][item]
        return sum(ratings.values()) / len(ratings)

    def list_contributions(self, user, item):
        """Return (similarity, deviation) for each contributor, the most similar first."""
        contributions, round_score = [], self.scores.round_score
        for contributor in self.rated[ITEM][item] if self.by == "users" else self.rated[USER][user]:
            id, neighbor_id, pair = user, contributor, (contributor, item)
            if self.by == "items":
                id, neighbor_id, pair = contributor, item, (user, contributor)
            for other_id, score, overlap in self.get_neighbors(id):
                similarity = 1 / (1 + score) if self.scores.metric in DISTANCES else score
                if other_id == neighbor_id and round_score(similarity) > 0:
                    sort_key = (-round_score(similarity), -overlap, contributor)
                    deviation = self.ratings[pair] - self.predict_baseline(*pair)
                    contributions.append((sort_key, similarity, deviation))
        limit = None if self.method == "sum" else self.neighbors
        return [contribution[1:] for contribution in sorted(contributions)[:limit]]

    def predict(self, user, item, clip=True):
        """Return (score, support)."""
        has_ids = user in self.rated[USER] and item in self.rated[ITEM]
        contributions = self.list_contributions(user, item) if has_ids else []
        has_baseline = self.method == "baseline" or (self.method == "centered" and has_ids)
        if not (contributions or has_baseline):
            return None, 0
        offset = sum(similarity * deviation for similarity, deviation in contributions)
        if contributions and self.method != "sum":
            offset /= sum(similarity for similarity, _ in contributions) + self.damping
        score, values = self.predict_baseline(user, item) + offset, self.ratings.values()
        if clip:
            score = min(max(score, min(values)), max(values))
        return float(score), len(contributions)

    def recommend(self, user, k, among=None):
        """Return the top k of (item, score, support), filled up with popular items."""
        candidates = [
            (item, *self.predict(user, item, clip=False))
            for item in self.rated[ITEM]
            if item not in self.rated[USER][user] and (among is None or item in among)
        ]
        scored_rows = [row for row in candidates if row[2]]
        scored_rows.sort(key=lambda row: (-float(f"{row[1]:.8e}"), -row[2], row[0]))
        counts = Counter(item for _, item in self.ratings)
        unscored_items = [item for item, _, support in candidates if not support]
        unscored_items.sort(key=lambda item: (-counts[item], item))
        return [*scored_rows, *((item, None, 0) for item in unscored_items)][:k]


def solve_ridge_weights(rows, metric, candidate_count=50, regularization=100, **options):
    """Return {(item, target): (weight, overlap)} for the positive weights, by NumPy's solver."""
    reference = Reference(rows, "items", metric, **options)
    users, items = (sorted({row[side] for row in rows}) for side in (USER, ITEM))
    matrix = np.zeros((len(users), len(items)))
    for user, item, rating in rows:
        matrix[users.index(user), items.index(item)] = rating != 0
    gram, weights = matrix.T @ matrix, {}
    for target_index, target in enumerate(items):
        candidates = [row[0] for row in reference.neighbors(target, candidate_count)]
        indexes = [items.index(item) for item in candidates]
        system = gram[np.ix_(indexes, indexes)] + regularization * np.eye(len(indexes))
        overlaps = gram[indexes, target_index]
        solution = np.linalg.solve(system, overlaps)
        for item, weight, overlap in zip(candidates, solution, overlaps, strict=True):
            if weight > 1e-12:
                weights[item, target] = float(weight), int(overlap)
    return weights
