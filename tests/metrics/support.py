"""Ratings and ids that exercise every metric, for the tests of all engines and interfaces."""

from tests.helpers import generate_ratings

RATINGS = generate_ratings(
    11, user_count=14, item_count=12, rating_count=130, values=(-2, 0, 1, 2.5, 4, 5)
)
RATINGS += [
    (100, item, rating) for user, item, rating in RATINGS if user == 1
]  # a duplicate of user 1
RATINGS += [(101, item, 5.4) for item in range(4)]  # a constant rater
RATINGS += [(102, 99, 3.0)]  # shares nothing
USERS = sorted({user for user, _, _ in RATINGS})
ASYMMETRIC_PARAMETERS = {"asymmetric_cosine": {"alpha": 0.2}, "tversky": {"alpha": 0.25}}
SCALES = {
    "stars": [1.0, 2.0, 2.5, 4.0, 5.0],
    "constant decimals": [5.4, 5.4, 5.4, 0.7],
    "zeros and negatives": [0.0, 0.0, -1.0, -2.5, 3.0, None],
    "near 1e9": [1e9 + 0.125, 1e9 + 0.25, 1e9 + 1, 1e9 + 3.5],
    "near 1e9 among small ones": [1e9 + 0.1, 1e9 + 0.3, 1e9 + 0.7, 0.0, 2.0],
    "tiny": [1e-12, 3e-12, 7e-12, 2e-100],
    "plays": [1, 7, 70_000, 2_000_000_000],
}
NAMES = [
    "a",
    "B",
    "o'hara",
    'say "hi"',
    " x ",
    "Ünï",
    "映画",
    "'); DROP TABLE reviews; --",
    "%(x)s",
    ":1",
]
