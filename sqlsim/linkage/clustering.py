"""Merges matching pairs into groups, by average linkage.

Connected components would chain unrelated rows into one group through a few false pairs. Instead,
pairs are taken from the most probable, and two groups merge only if the mean probability over all
their cross pairs reaches `MIN_MEAN_PROBABILITY`. A pair that was not compared counts as 0.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sqlsim.errors import SqlsimError

MIN_MEAN_PROBABILITY = 0.25

type ScoredPair = tuple[int, int, float, bool | None]  # two records, probability and label


@dataclass(slots=True, eq=False)
class _Group:
    records: list[int]
    # The sum of the probabilities of the cross pairs; −∞ if a label forbids the merge.
    cross_sums: dict[_Group, float] = field(default_factory=dict)


class LabelConflictError(SqlsimError):
    """Two `records` are labelled as different, and a chain of labels makes them the same."""

    def __init__(self, records: tuple[int, int]) -> None:
        super().__init__(f"Records {records} have contradictory labels.")
        self.records = records


def cluster_pairs(
    pairs: Iterable[ScoredPair], min_probability: float
) -> Iterator[tuple[int, int, float]]:
    """Yield (record, group, probability) for each record that has a match.

    `pairs` must be ordered: those labelled as the same first, then by descending probability.
    A record's probability is that of its best link within its group. A record that is paired with
    itself stands for identical rows.
    """
    groups: dict[int, _Group] = {}
    links = []
    for left, right, probability, label in pairs:
        for record in (left, right):
            if record not in groups:
                groups[record] = _Group([record])
        if left != right:
            amount = -float("inf") if label is False else probability
            groups[left].cross_sums[groups[right]] = groups[right].cross_sums[groups[left]] = amount
        if label is not False and probability >= min_probability:
            links.append((left, right, probability, label))

    min_mean = min(MIN_MEAN_PROBABILITY, min_probability)
    for left, right, _, label in links:
        larger, smaller = groups[left], groups[right]
        if larger is smaller:
            continue
        cross_sum = larger.cross_sums[smaller]
        if label and cross_sum < 0:
            raise LabelConflictError((left, right))
        if label or cross_sum >= min_mean * len(larger.records) * len(smaller.records):
            if len(larger.records) < len(smaller.records):
                larger, smaller = smaller, larger
            _merge_groups(larger, smaller)
            groups.update(dict.fromkeys(smaller.records, larger))

    best_probabilities: dict[int, float] = {}
    for left, right, probability, _ in links:
        if groups[left] is groups[right]:
            best_probabilities.setdefault(left, probability)
            best_probabilities.setdefault(right, probability)
    for record, probability in best_probabilities.items():
        yield record, groups[record].records[0], probability


def _merge_groups(target: _Group, source: _Group) -> None:
    target.records += source.records
    for neighbor, amount in source.cross_sums.items():
        del neighbor.cross_sums[source]
        if neighbor is not target:
            total = target.cross_sums.get(neighbor, 0.0) + amount
            target.cross_sums[neighbor] = neighbor.cross_sums[target] = total
