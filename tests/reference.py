"""The metrics in plain Python, from their definitions and with none of sqlsim's code.

Sums are exact fractions, so the reference has no rounding error of its own.
"""

import math
from collections import defaultdict
from fractions import Fraction

DISTANCES = {"euclidean_distance", "manhattan_distance", "chebyshev_distance", "minkowski_distance"}
ANGLES = {"pearson", "spearman", "pearson_baseline"}
VECTOR = {"cosine", "tanimoto", "dot", "asymmetric_cosine", "rp3beta"}
SETS = {
    "jaccard",
    "dice",
    "overlap_coefficient",
    "cooccurrence",
    "tversky",
    "confidence",
    "lift",
    "log_likelihood",
}


def merge_duplicates(rows, policy="last"):
    """{(user, item): rating} from (user, item, rating[, time]) rows."""
    groups = defaultdict(list)
    for user, item, rating, *time in rows:
        if rating is not None:
            groups[user, item].append((rating, time[0] if time else None))
    ratings = {}
    for pair, group in groups.items():
        times = [time for _, time in group if time is not None]
        if policy == "last" and times:
            group = [(rating, time) for rating, time in group if time == max(times)]
        values = [Fraction(rating) for rating, _ in group]
        combine = {"sum": sum, "max": max}.get(policy, compute_mean)
        ratings[pair] = Fraction(float(combine(values)))
    return ratings


def compute_mean(values):
    values = list(values)
    return sum(values) / len(values)


def compute_cosine(xs, ys, all_xs=None, all_ys=None):
    product = sum(x * y for x, y in zip(xs, ys, strict=True))
    squares = sum(x * x for x in all_xs or xs) * sum(y * y for y in all_ys or ys)
    return math.copysign(math.sqrt(product * product / squares), product) if squares else None


def compute_pearson(xs, ys):
    return compute_cosine([x - compute_mean(xs) for x in xs], [y - compute_mean(ys) for y in ys])


def compute_ranks(values):
    ordered = sorted(values)
    return [
        compute_mean(Fraction(i) for i, v in enumerate(ordered) if v == value) for value in values
    ]


def compute_residuals(ratings):
    global_mean = float(compute_mean(ratings.values()))
    users, items = defaultdict(float), defaultdict(float)
    for _ in range(10):
        for biases, others, index, regularization in ((items, users, 1, 10), (users, items, 0, 15)):
            errors = defaultdict(list)
            for pair, rating in ratings.items():
                errors[pair[index]].append(float(rating) - global_mean - others[pair[1 - index]])
            biases.update({id: sum(e) / (regularization + len(e)) for id, e in errors.items()})
    return {
        (u, i): Fraction(float(r) - global_mean - users[u] - items[i])
        for (u, i), r in ratings.items()
    }


def compute_entropy(*counts):
    return sum(count * math.log(sum(counts) / count) for count in counts if count)


class Reference:
    def __init__(
        self, rows, side, metric, duplicates="last", min_overlap=1, shrinkage=None, **parameters
    ):
        self.metric, self.min_overlap, self.parameters = metric, min_overlap, parameters
        self.shrinkage = 100 * (metric == "pearson_baseline") if shrinkage is None else shrinkage
        ratings = merge_duplicates(rows, duplicates)
        if metric == "pearson_baseline" and ratings:
            ratings = compute_residuals(ratings)
        self.vectors, self.columns = {}, defaultdict(list)
        for pair, rating in ratings.items():
            entity, feature = pair if side == "users" else pair[::-1]
            vector = self.vectors.setdefault(entity, {})
            is_absent = (rating == 0 and metric in VECTOR | SETS) or (
                rating < 0 and metric == "rp3beta"
            )
            if not is_absent:
                vector[feature] = rating
                self.columns[feature].append(rating)

    def score(self, a, b):
        """(score or None, overlap)"""
        x, y = self.vectors[a], self.vectors[b]
        shared = [feature for feature in x if feature in y]
        n = len(shared)
        if n < max(1, self.min_overlap) or (score := self._evaluate_formula(x, y, shared)) is None:
            return None, n
        weight = n - (self.metric == "pearson_baseline")
        if weight + self.shrinkage == 0:
            return None, n
        return float(score) * weight / (weight + self.shrinkage), n

    def _evaluate_formula(self, x, y, shared):
        xs, ys, n = [x[f] for f in shared], [y[f] for f in shared], len(shared)
        differences = [abs(p - q) for p, q in zip(xs, ys, strict=True)]
        dd, xy = (
            sum(difference * difference for difference in differences),
            sum(p * q for p, q in zip(xs, ys, strict=True)),
        )
        xx, yy = (sum(v * v for v in vector.values()) for vector in (x, y))
        a, b, total = len(x), len(y), len(self.columns)

        def compute_minkowski(p=2):
            return max(differences) and max(differences) * sum(
                float(g / max(differences)) ** p for g in differences
            ) ** (1 / p)

        def compute_centered_cosine():
            p, q = (
                {f: v - compute_mean(vector.values()) for f, v in vector.items()}
                for vector in (x, y)
            )
            return compute_cosine(
                [p[f] for f in shared], [q[f] for f in shared], p.values(), q.values()
            )

        def compute_rp3beta(alpha=0.8, beta=0.5):
            steps = (x[f] / sum(x.values()) * y[f] / sum(self.columns[f]) for f in shared)
            return sum(float(step) ** alpha for step in steps) / float(sum(y.values())) ** beta

        def compute_log_likelihood():
            cells = compute_entropy(n, a - n, b - n, total - a - b + n)
            ratio = 2 * (compute_entropy(a, total - a) + compute_entropy(b, total - b) - cells)
            return 0 if n * total == a * b else 1 - 1 / (1 + ratio)

        return {
            "euclidean": lambda: 1 / (1 + dd),
            "euclidean_sqrt": lambda: 1 / (1 + math.sqrt(dd)),
            "msd": lambda: 1 / (1 + dd / n),
            "euclidean_distance": lambda: math.sqrt(dd),
            "manhattan_distance": lambda: sum(differences),
            "chebyshev_distance": lambda: max(differences),
            "minkowski_distance": compute_minkowski,
            "pearson": lambda: compute_pearson(xs, ys),
            "spearman": lambda: compute_pearson(compute_ranks(xs), compute_ranks(ys)),
            "cosine_shared": lambda: compute_cosine(xs, ys),
            "pearson_baseline": lambda: compute_cosine(xs, ys),
            "adjusted_cosine": lambda: compute_cosine(
                *([vector[f] - compute_mean(self.columns[f]) for f in shared] for vector in (x, y))
            ),
            "centered_cosine": compute_centered_cosine,
            "cosine": lambda: compute_cosine(xs, ys, x.values(), y.values()),
            "tanimoto": lambda: xy / (xx + yy - xy),
            "dot": lambda: xy,
            "asymmetric_cosine": lambda alpha=0.5: xy / (xx**alpha * yy ** (1 - alpha)),
            "rp3beta": compute_rp3beta,
            "jaccard": lambda: n / len(x.keys() | y.keys()),
            "dice": lambda: 2 * n / (a + b),
            "overlap_coefficient": lambda: n / min(a, b),
            "cooccurrence": lambda: n,
            "tversky": lambda alpha=1, beta=1: n / (n + alpha * (a - n) + beta * (b - n)),
            "confidence": lambda: n / a,
            "lift": lambda: n * total / (a * b),
            "log_likelihood": compute_log_likelihood,
        }[self.metric](**self.parameters)

    def similarity(self, a, b):
        score, _ = self.score(a, b)
        return 0.0 if score is None and self.metric not in DISTANCES else score

    def round_score(self, score):
        is_angle = self.metric in ANGLES or "cosine" in self.metric
        return round(score, 9) if is_angle else float(f"{score:.8e}")

    def neighbors(self, id, k=10, min_score=None):
        scored = [(other, *self.score(id, other)) for other in self.vectors if other != id]
        rows = [row for row in scored if row[1] is not None]
        if min_score is not None:
            rows = [row for row in rows if self.round_score(row[1]) >= self.round_score(min_score)]
        sign = 1 if self.metric in DISTANCES else -1
        return sorted(rows, key=lambda row: (sign * self.round_score(row[1]), -row[2], row[0]))[:k]

    def is_near_rounding_boundary(self, id):
        """Whether some score's rounding, and so the order, may depend on its last digits."""
        scores = filter(None, (self.score(id, other)[0] for other in self.vectors))
        return any(
            self.round_score(s * (1 - 1e-12)) != self.round_score(s * (1 + 1e-12)) for s in scores
        )
