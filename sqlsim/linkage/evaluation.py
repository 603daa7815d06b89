"""Pairwise precision, recall and F1 of a linkage against known pairs."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from sqlsim.execution.connected_components import DisjointSet
from sqlsim.linkage.model import Task
from sqlsim.linkage.verdicts import Verdict
from sqlsim.results.linkage import LinkQuality


def measure_quality(
    task: Task,
    min_probability: float,
    matched_ids: Mapping[Hashable, Hashable],
    verdicts: Sequence[Verdict],
    *,
    is_complete: bool,
) -> LinkQuality:
    """Measure `matched_ids`, which maps each matched id to its `match_id` or `group_id`.

    If `is_complete`, every pair outside `verdicts` is false, except that two duplicates of one row
    are duplicates of each other. Otherwise only the pairs of `verdicts` are counted.
    """
    if task == "deduplicate" and is_complete:
        entities = _find_entities(verdicts)
        true_count = _count_pairs(entities.values())
        predicted_count = _count_pairs(matched_ids.values())
        correct_count = _count_pairs(
            (matched_ids[row_id], entity)
            for row_id, entity in entities.items()
            if row_id in matched_ids
        )
    else:
        true_pairs, predicted_pairs = set(), set()
        for left_id, right_id, is_match in verdicts:
            pair = (left_id, right_id) if task == "link" else frozenset((left_id, right_id))
            expected_match_id = right_id if task == "link" else matched_ids.get(right_id)
            if is_match:
                true_pairs.add(pair)
            if left_id in matched_ids and matched_ids[left_id] == expected_match_id:
                predicted_pairs.add(pair)
        true_count, correct_count = len(true_pairs), len(true_pairs & predicted_pairs)
        predicted_count = len(matched_ids) if is_complete else len(predicted_pairs)
    totals = predicted_count, true_count, (predicted_count + true_count) / 2
    precision, recall, f1 = (correct_count / total if total else None for total in totals)
    return LinkQuality(min_probability, predicted_count, precision, recall, f1)


def _find_entities(true_pairs: Sequence[Verdict]) -> dict[Hashable, int]:
    """Map each id to the number of its connected component."""
    indexes: dict[Hashable, int] = {}
    components = DisjointSet()
    components.add_edges(
        [indexes.setdefault(row_id, len(indexes)) for row_id in pair[:2]] for pair in true_pairs
    )
    roots = dict(components.list_roots())
    return {row_id: roots[index] for row_id, index in indexes.items()}


def _count_pairs(keys: Iterable[Hashable]) -> int:
    return sum(count * (count - 1) // 2 for count in Counter(keys).values())
