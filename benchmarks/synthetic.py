"""Generates seeded ratings whose self-join is as large as that of public datasets of their size.

User activity and item popularity are log-normal, and ratings follow a low-rank factor model.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

LATENT_FACTOR_COUNT = 4


class Shape(NamedTuple):
    users: int
    items: int
    ratings: int
    min_user_ratings: int
    activity: float  # this and `popularity` are the sigmas of log-normal distributions
    popularity: float

    def scale_by(self, factor: float) -> Shape:
        users, ratings = max(2, round(self.users * factor)), round(self.ratings * factor)
        return self._replace(users=users, ratings=ratings)


SHAPES = {
    "dense-1m": Shape(6_040, 3_706, 1_000_000, 20, 1.05, 1.55),
    "sparse-3m": Shape(400_000, 100_000, 3_000_000, 2, 1.3, 1.6),
    "large-20m": Shape(138_000, 27_000, 22_000_000, 20, 1.15, 2.2),
}


def generate_ratings(shape: Shape, seed: int) -> pa.Table:
    rng = np.random.default_rng(seed)
    user, item = _generate_pairs(shape, rng)

    def draw_normal_per_id(ids: np.ndarray, count: int, deviation: float = 1) -> np.ndarray:
        return rng.normal(0, deviation, count)[ids]

    stars = rng.normal(3.55, 0.75, len(user))
    stars += draw_normal_per_id(user, shape.users, 0.4) + draw_normal_per_id(
        item, shape.items, 0.45
    )
    stars += (
        sum(
            draw_normal_per_id(user, shape.users) * draw_normal_per_id(item, shape.items)
            for _ in range(LATENT_FACTOR_COUNT)
        )
        / 4
    )
    return pa.table({"user_id": user + 1, "item_id": item + 1, "rating": stars.round().clip(1, 5)})


def _generate_pairs(shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw the distinct (user, item) pairs, as two arrays of 0-based indexes."""
    activity = rng.lognormal(0, shape.activity, shape.users)
    extra_counts = (
        activity / activity.sum() * (shape.ratings - shape.min_user_ratings * shape.users)
    )
    rating_counts = (shape.min_user_ratings + extra_counts).clip(max=0.55 * shape.items).astype(int)
    popularity = rng.lognormal(0, shape.popularity, shape.items)
    popularity = popularity.clip(max=np.quantile(popularity, 0.998))
    probabilities, user = (
        popularity / popularity.sum(),
        np.arange(shape.users).repeat(rating_counts),
    )
    if shape.users * shape.items >= 1e8:  # drawing without replacement would take too long
        items = rng.choice(shape.items, len(user), p=probabilities)
        return np.divmod(np.unique(user * shape.items + items), shape.items)
    return user, np.concatenate(
        [rng.choice(shape.items, count, False, probabilities) for count in rating_counts]
    )
