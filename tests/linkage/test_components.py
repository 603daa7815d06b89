"""Blocking, the cosine, clustering and the model file, against plain-Python references."""

import json
import math
from collections import Counter
from itertools import combinations

import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import people
from sqlsim.errors import SqlsimError
from sqlsim.linkage import blocking
from sqlsim.linkage.clustering import MIN_MEAN_PROBABILITY, cluster_pairs
from sqlsim.linkage.model import Alternative, FieldModel, MatchModel
from sqlsim.linkage.preparation import store_records
from sqlsim.linkage.reference import Reference
from sqlsim.linkage.text_index import build_cosine
from sqlsim.records.field_types import Field
from tests.linkage.support import create_input


def create_reference(workspace, names, rows):
    return Reference(workspace, store_records(workspace, create_input(workspace, names, rows)))


def test_candidates_are_the_pairs_that_share_a_rare_set_of_values(workspace, monkeypatch):
    monkeypatch.setattr(blocking, "FREE_PAIR_COUNT", 0)
    monkeypatch.setattr(blocking, "TYPICAL_SET_RANK", 1)  # no block is cut
    names = ("first_name", "surname", "town", "postcode")
    table = people.generate_people(300).select(names)
    rows = dict.fromkeys(tuple(row.values()) for row in table.to_pylist())
    reference = create_reference(workspace, names, [(i, *row) for i, row in enumerate(rows)])
    records = workspace.fetch_rows(sa.select(reference.right.table.records))
    values = {
        row.record: set(enumerate(row[4:])) - {(i, None) for i in range(4)} for row in records
    }
    frequencies = Counter(value for row in values.values() for value in row)

    def is_rare(subset):
        chance = math.prod((frequencies[value] - 1) / len(values) for value in subset)
        return 1 + len(values) * chance <= blocking.MIN_RARITY_LIMIT

    expected = {
        (left, right)
        for left, right in combinations(sorted(values), 2)
        if any(
            is_rare(subset)
            for size in (1, 2, 3)
            for subset in combinations(values[left] & values[right], size)
        )
    }
    candidates = workspace.fetch_rows(
        blocking.Blocker(reference).select_candidates(reference.right)
    )
    assert sorted(candidates) == sorted(expected)
    assert len(expected) > 50


def test_cosine_agrees_with_tf_idf_of_words_and_trigrams(workspace):
    texts = ["red wool winter scarf", "red wool winter hat", "blue cotton summer scarf"]
    features = create_reference(workspace, ["title"], [*enumerate(texts)]).right.features
    token_sets = {
        text: {
            token
            for word in (f"_{word}_" for word in text.split())
            for token in (word, *(word[start : start + 3] for start in range(len(word) - 2)))
        }
        for text in texts
    }
    frequencies = Counter(token for tokens in token_sets.values() for token in tokens)

    def compute_dot_product(left, right):
        shared = token_sets[left] & token_sets[right]
        return sum((math.log(4 / (1 + frequencies[token])) + 1) ** 2 for token in shared)

    left, right = features.alias(), features.alias()
    query = sa.select(left.c.value_0, right.c.value_0, build_cosine(left, right, 0))
    rows = workspace.fetch_rows(query.where(left.c.record <= right.c.record))
    assert len(rows) == 6
    for first, second, cosine in rows:
        norm = math.sqrt(compute_dot_product(first, first) * compute_dot_product(second, second))
        assert cosine == pytest.approx(compute_dot_product(first, second) / norm, abs=0.01)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.dictionaries(
        st.sampled_from([*combinations(range(8), 2)]),
        st.integers(0, 16).map(lambda count: count / 16),  # sums of these are exact
    )
)
def test_clustering_agrees_with_naive_average_linkage(probabilities):
    """A probability of 0 stands for a pair that is labelled as different."""
    ordered = sorted(probabilities, key=lambda pair: (-probabilities[pair], pair))
    groups = {record: frozenset([record]) for record in range(8)}
    for left, right in ordered:
        cross = [
            probabilities.get((min(a, b), max(a, b))) for a in groups[left] for b in groups[right]
        ]
        mean = sum(filter(None, cross)) / len(cross)
        is_allowed = groups[left] != groups[right] and 0 not in cross
        if is_allowed and probabilities[left, right] >= 0.5 and mean >= MIN_MEAN_PROBABILITY:
            merged = groups[left] | groups[right]
            groups |= dict.fromkeys(merged, merged)
    pairs = [
        (*pair, probabilities[pair], None if probabilities[pair] else False) for pair in ordered
    ]
    rows = [*cluster_pairs(pairs, 0.5)]
    actual = {frozenset(row[0] for row in rows if row[1] == root) for _, root, _ in rows}
    assert actual == {group for group in groups.values() if len(group) > 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "version 99"),
        ({"format": "other"}, "not a valid match model"),
        ({"fields": [{}]}, "not a valid match model"),
        ({"alternatives": [{"independent_fields": [5], "prior": 0, "u": None}]}, "indexes"),
        ({"bonus": "high"}, "bonus"),
    ],
)
def test_invalid_model_file_is_rejected(change, message):
    field = Field("colour", "category")
    fields = (FieldModel(field, field, "category", (0.8, 0.1, 0.1), (0.1, 0.1, 0.8)),)
    document = json.loads(MatchModel("link", fields, (Alternative((0,), -3.0),)).to_json())
    with pytest.raises(SqlsimError, match=message):
        MatchModel.from_json(json.dumps(document | change))


def test_unreadable_model_file_is_rejected(tmp_path):
    with pytest.raises(SqlsimError, match="Cannot read the model"):
        MatchModel.load(tmp_path / "absent.json")
    with pytest.raises(SqlsimError, match="not a valid match model"):
        MatchModel.from_json(b"\xff\x00id,name")
