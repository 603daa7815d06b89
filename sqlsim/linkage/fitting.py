"""Fits the model by expectation maximisation (EM) over counts of patterns.

Unconstrained EM gives the match class whichever pairs agree more than chance predicts. In a table
with few duplicates those are relatives, neighbours or variants of a product. Four rules keep them
out of it:

1. A field disagrees in at most `MAX_DISAGREEMENT` of the true pairs.
2. A stronger level of agreement never has a smaller weight.
3. Errors in the fields of a true pair are about independent. If far more matched pairs disagree on
   some set of fields than that predicts, the set becomes an alternative of the model.
4. Texts are similar in every degree, so a table of mostly text has an alternative of similar rows,
   whose level distributions are fitted. False pairs must get rarer with each level of the cosine.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlsim.linkage.comparison import LEVELS, Method
from sqlsim.linkage.model import Alternative, FieldModel, MatchModel, Task
from sqlsim.linkage.sampling import Pattern, Population
from sqlsim.records.field_types import Field

MAX_DISAGREEMENT = 0.25
PRIOR_PAIR_COUNT = 20  # the strength of the Dirichlet prior on m
TEXT_PRIOR_PAIR_COUNT = 200  # stronger, since rule 4's class could take any part of the matches
U_PSEUDOCOUNT = 0.1
MAX_MATCHED_SHARE = 0.98  # of the rows of either table of a link
MAX_ALTERNATIVE_COUNT = 7  # that rule 3 adds
MIN_EXCESS_RATIO, MIN_EXCESS_COUNT = 2.0, 3.0
MIN_AGREEMENT = 0.05  # a field that agrees in fewer matched pairs does not identify an entity
MIN_TAIL_DECAY = 2.0
UNLIMITED_LEVEL_COUNT = 3  # the lowest cosine levels, whose counts blocking truncates
MAX_ITERATION_COUNT, TOLERANCE = 15, 0.005

type FieldSet = tuple[int, ...]


@dataclass
class ClassCounts:
    """The expected number of pairs in a class, in all and at each level of each field."""

    pair_count: float
    level_counts: list[list[float]]

    def add_pairs(self, levels: Sequence[int | None], count: float) -> None:
        self.pair_count += count
        for counts, level in zip(self.level_counts, levels, strict=True):
            if level is not None:
                counts[level] += count


class ModelFitter:
    """Holds the current `model`, and the expected counts from which it was estimated."""

    def __init__(
        self,
        task: Task,
        fields: Sequence[tuple[Field, Field, Method]],
        population: Population,
        cut_pair_counts: Mapping[FieldSet, int],
    ) -> None:
        self._task, self._fields, self._population = task, fields, population
        self._methods = [method for *_, method in fields]
        self._levels = [LEVELS[method] for method in self._methods]
        self._is_textual = "tokens" in self._methods
        # The start is optimistic, since EM can shrink a class but cannot revive an empty one.
        self._matches = self._create_counts(population.left_count / 2)
        # Pairs that share only dependent fields, such as town and postcode, are a class that EM
        # cannot count if blocking has cut them. The counts are of pairs in the reference table.
        scale = 2 * population.left_count / max(population.right_count, 1) if task == "link" else 1
        self._min_related_counts = {
            tuple(index for index in range(len(fields)) if index not in shared): scale * count
            for shared, count in cut_pair_counts.items()
            if len(shared) < len(fields)
        }
        self._related = {fields: self._create_counts() for fields in self._min_related_counts}
        self._similar = self._create_counts()
        self._probabilities: list[float] = []  # of the patterns in the last iteration
        self.model = self._maximize()

    def fit_patterns(self, patterns: Sequence[Pattern]) -> None:
        """Run EM to convergence, and again after each alternative that rule 3 adds."""
        while True:
            for _ in range(MAX_ITERATION_COUNT):
                if self.run_iteration(patterns):
                    break
            if not self._add_alternative(patterns):
                return

    def run_iteration(self, patterns: Sequence[Pattern]) -> bool:
        """Run one step of EM, and return whether the number of matches has converged."""
        previous_count = self._matches.pair_count
        self._expect(patterns)
        self.model = self._maximize()
        return abs(self._matches.pair_count - previous_count) <= TOLERANCE * previous_count

    def _create_counts(self, pair_count: float = 0.0) -> ClassCounts:
        return ClassCounts(pair_count, [[0.0] * len(levels) for levels in self._levels])

    def _expect(self, patterns: Sequence[Pattern]) -> None:
        """Divide each pattern's pairs among the classes, in proportion to their likelihoods."""
        model = self.model
        weight_tables = [model.get_weights(alternative) for alternative in model.alternatives]
        has_similar_class = self._similar.pair_count > 0
        self._matches, self._similar = self._create_counts(), self._create_counts()
        self._related = {fields: self._create_counts() for fields in self._related}
        classes = [*self._related.values(), *[self._similar] * has_similar_class]
        self._probabilities = []
        for pattern in patterns:
            levels = pattern.levels
            # The likelihood of each alternative, relative to that of a match.
            likelihoods = []
            for alternative, weights in zip(model.alternatives, weight_tables, strict=True):
                log_odds = alternative.prior
                log_odds += sum(
                    weights[i][level] for i in weights if (level := levels[i]) is not None
                )
                if len(weights) == len(levels):  # a pattern has only the sum over all fields
                    log_odds += pattern.adjustment
                likelihoods.append(2.0 ** -min(max(log_odds, -500), 500))
            total = sum(likelihoods)
            inverse_odds = min(total, 0.01) if self._is_anchor(levels) else total
            probability = 1 / (1 + inverse_odds * 2.0**pattern.competition)
            if pattern.label is not None:
                probability = float(pattern.label)
            self._probabilities.append(probability)
            self._matches.add_pairs(levels, pattern.count * probability)
            false_count = pattern.count * (1 - probability)
            for counts, likelihood in zip(classes, likelihoods[1:], strict=True):
                counts.add_pairs(levels, false_count * likelihood / total)
            if self._is_textual and not has_similar_class:
                # The class starts from the false pairs that unrelated rows explain badly.
                self._similar.add_pairs(levels, false_count / (1 + total / 16))

    def _is_anchor(self, levels: Sequence[int | None]) -> bool:
        """Whether the pair counts as a match in fitting, because nothing in it differs.

        With only texts or only one field, an alternative could otherwise absorb every pair.
        """
        return (self._is_textual or len(levels) == 1) and all(
            level in ((0, 1) if method == "tokens" else (0, None))
            for level, method in zip(levels, self._methods, strict=True)
        )

    def _maximize(self) -> MatchModel:
        population, all_fields = self._population, tuple(range(len(self._fields)))
        match_count = max(self._matches.pair_count, 1.0)

        def compute_prior(pair_count: float) -> float:
            return math.log2(match_count / max(pair_count, 0.01))

        field_models = tuple(map(self._estimate_field, all_fields))
        unrelated_count = max(population.pair_count - match_count, 1.0)
        alternatives = [Alternative(all_fields, compute_prior(unrelated_count))]
        for fields, counts in self._related.items():
            u = tuple(map(_estimate_related_u, field_models, counts.level_counts, strict=True))
            pair_count = max(counts.pair_count, self._min_related_counts.get(fields, 0))
            alternatives.append(Alternative(fields, compute_prior(pair_count), u))
        if self._similar.pair_count > 0:
            u = tuple(
                _estimate_u(field.method, field.m, counts)
                for field, counts in zip(field_models, self._similar.level_counts, strict=True)
            )
            alternatives.append(Alternative(all_fields, compute_prior(self._similar.pair_count), u))

        # Where rows compete, a pair's prior odds are relative to the rows that have no match.
        row_counts = [population.left_count, population.right_count][: 1 + self._is_textual]
        shares = (min(match_count / (count + 1), MAX_MATCHED_SHARE) for count in row_counts)
        bonus = -sum(math.log2(1 - share) for share in shares) if self._task == "link" else 0.0
        return MatchModel(self._task, field_models, tuple(alternatives), bonus)

    def _estimate_field(self, index: int) -> FieldModel:
        levels, match_counts = self._levels[index], self._matches.level_counts[index]
        strength = TEXT_PRIOR_PAIR_COUNT if self._is_textual else PRIOR_PAIR_COUNT
        m = _normalize(
            [
                count + strength * level.prior
                for count, level in zip(match_counts, levels, strict=True)
            ]
        )
        disagreement = self._sum_disagreement(index, m)
        if disagreement > MAX_DISAGREEMENT:
            factors = MAX_DISAGREEMENT / disagreement, (1 - MAX_DISAGREEMENT) / (1 - disagreement)
            m = [
                share * factors[level.is_agreement] for share, level in zip(m, levels, strict=True)
            ]
        # Unrelated pairs are those that no other class accounts for.
        classes = [self._matches, self._similar]
        classes += [counts for fields, counts in self._related.items() if index not in fields]
        unrelated_counts = [
            max(total - sum(counts.level_counts[index][level] for counts in classes), 0)
            for level, total in enumerate(self._population.level_counts[index])
        ]
        return FieldModel(
            *self._fields[index], tuple(m), _estimate_u(self._methods[index], m, unrelated_counts)
        )

    def _sum_disagreement(self, index: int, amounts: Sequence[float]) -> float:
        levels = zip(amounts, self._levels[index], strict=True)
        return sum(amount for amount, level in levels if not level.is_agreement)

    def _add_alternative(self, patterns: Sequence[Pattern]) -> bool:
        """Add the set of disagreeing fields with the greatest excess of matches, if any."""
        if len(self._related) - len(self._min_related_counts) >= MAX_ALTERNATIVE_COUNT:
            return False
        observed: defaultdict[FieldSet, ClassCounts] = defaultdict(self._create_counts)
        for pattern, probability in zip(patterns, self._probabilities, strict=True):
            if pattern.label is None:
                disagreeing = tuple(
                    index
                    for index, level in enumerate(pattern.levels)
                    if level is not None and not self._levels[index][level].is_agreement
                )
                observed[disagreeing].add_pairs(pattern.levels, probability * pattern.count)
        match_count = max(self._matches.pair_count, 1.0)
        rates = [
            self._sum_disagreement(index, field.m)
            * sum(self._matches.level_counts[index])
            / match_count
            for index, field in enumerate(self.model.fields)
        ]
        excess_counts = {}
        for fields, counts in observed.items():
            shares = (rate if index in fields else 1 - rate for index, rate in enumerate(rates))
            excess_count = counts.pair_count - MIN_EXCESS_RATIO * match_count * math.prod(shares)
            if excess_count >= MIN_EXCESS_COUNT:
                excess_counts[fields] = excess_count
        for fields in sorted(excess_counts, key=excess_counts.__getitem__, reverse=True):
            supersets = [counts for other, counts in observed.items() if set(fields) <= set(other)]
            # A field that is often missing is absent from the most frequent set of its class.
            completed = tuple(
                index
                for index in range(len(self._fields))
                if self._is_mostly_disagreeing(index, supersets)
            )
            if self._can_distinguish(completed):
                self._related[completed] = self._create_counts(observed[fields].pair_count)
                self.model = self._maximize()
                return True
        return False

    def _is_mostly_disagreeing(self, index: int, classes: Sequence[ClassCounts]) -> bool:
        field_counts = [counts.level_counts[index] for counts in classes]
        disagreement = sum(self._sum_disagreement(index, counts) for counts in field_counts)
        return 2 * disagreement > sum(map(sum, field_counts))

    def _can_distinguish(self, fields: FieldSet) -> bool:
        """Whether rows that disagree only on `fields` may be different entities.

        Counts cannot tell a household from a person who has moved, since both disagree on a few
        fields together. The types can: relatives differ in a name and in their date of birth.
        """
        if fields in self._related or len(fields) == len(self._fields):
            return False

        def is_identifying(index: int) -> bool:
            counts, method = self._matches.level_counts[index], self._methods[index]
            is_stable = self._sum_disagreement(index, counts) < (1 - MIN_AGREEMENT) * sum(counts)
            return method == "name" or (
                is_stable and method in ("code", "text", "identifier", "tokens")
            )

        dates = {index for index, method in enumerate(self._methods) if method == "date"}
        return dates <= set(fields) and any(map(is_identifying, fields))


def _normalize(counts: Sequence[float]) -> list[float]:
    total = sum(counts)
    return [count / total for count in counts]


def _estimate_related_u(field: FieldModel, counts: Sequence[float]) -> tuple[float, ...]:
    """Related rows have equal values in an independent field as rarely as random ones, but may
    differ by less: two e-mail addresses that share a surname are similar.
    """
    levels = [
        index
        for index, level in enumerate(LEVELS[field.method])
        if not level.is_agreement or level.name == "similar"
    ]
    total = sum(field.u[level] for level in levels)
    shares = _normalize([counts[level] + field.u[level] for level in levels])
    u = dict(enumerate(field.u)) | {
        level: total * share for level, share in zip(levels, shares, strict=True)
    }
    return tuple(u.values())


def _limit_tail(counts: Sequence[float]) -> list[float]:
    """Cap the counts of cosine levels so that they fall by `MIN_TAIL_DECAY` with each level up."""
    limited = list(counts)
    for level in reversed(range(len(counts) - UNLIMITED_LEVEL_COUNT)):
        limited[level] = min(limited[level], limited[level + 1] / MIN_TAIL_DECAY)
    return limited


def _estimate_u(method: Method, m: Sequence[float], counts: Sequence[float]) -> tuple[float, ...]:
    """Return the smoothed distribution of `counts`, such that m / u never rises with the level.

    Adjacent levels that violate the order are pooled, and get the ratio of their sums.
    """
    if method == "tokens":
        counts = _limit_tail(counts)
    pools: list[tuple[list[float], float]] = []
    for m_share, u_share in zip(
        m, _normalize([count + U_PSEUDOCOUNT for count in counts]), strict=True
    ):
        m_shares, u_sum = [m_share], u_share
        while pools and sum(pools[-1][0]) / pools[-1][1] < sum(m_shares) / u_sum:
            previous_shares, previous_sum = pools.pop()
            m_shares, u_sum = previous_shares + m_shares, previous_sum + u_sum
        pools.append((m_shares, u_sum))
    return tuple(u_sum * share / sum(shares) for shares, u_sum in pools for share in shares)
