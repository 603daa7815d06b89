"""The scores of a few entities, and of a list of pairs, equal the reference's."""

import pytest
import sqlalchemy as sa

from sqlsim.execution.scores import compute_entity_scores, compute_pair_scores
from sqlsim.metrics import SimilarityConfig
from tests.execution.support import ROWS, fetch_sorted_rows, open_user_vectors
from tests.helpers import to_approximate_rows
from tests.reference import Reference
from tests.support import record_plans

USER_IDS = sorted({user for user, _, _ in ROWS})
UNKNOWN_ID = 9999


def compute_expected_rows(metric, is_expected_pair):
    reference = Reference(ROWS, "users", metric)
    rows = [(id, *neighbor) for id in USER_IDS for neighbor in reference.neighbors(id, None)]
    return to_approximate_rows(sorted(row for row in rows if is_expected_pair(*row[:2])))


@pytest.mark.parametrize(
    ("location", "grouping"),
    [("private", "lanes"), ("duckdb", "lanes"), ("private", "sparse"), ("sqlite", "sparse")],
)
@pytest.mark.parametrize(
    ("metric", "bidirectional"), [("lift", False), ("pearson", True), ("rp3beta", True)]
)
def test_entity_scores_cover_all_other_entities(metric, bidirectional, location, grouping):
    scoring, ids = SimilarityConfig.parse({"metric": metric}), {*USER_IDS[::2], UNKNOWN_ID}
    overrides = {"min_optimized_join_rows": 0, "lane_words_per_row": 1e9 * (grouping == "lanes")}
    with (
        open_user_vectors(scoring, location=location, **overrides) as (workspace, vectors),
        record_plans() as plans,
    ):
        id_table = workspace.create_table("ids", {"id": sa.Integer}, zip(ids))
        table = compute_entity_scores(
            workspace, vectors, scoring, sa.select(id_table), bidirectional=bidirectional
        )
        rows = fetch_sorted_rows(workspace, table, "id", "neighbor_id")
    assert rows == compute_expected_rows(
        metric, lambda id, neighbor_id: id in ids or (bidirectional and neighbor_id in ids)
    )
    assert (plans.names, plans.groupings) == (["unsorted join"], {grouping})


@pytest.mark.parametrize("location", ["private", "sqlite"])
@pytest.mark.parametrize("metric", ["lift", "pearson", "rp3beta", "spearman"])
def test_pair_scores_cover_only_the_listed_pairs(metric, location):
    scoring = SimilarityConfig.parse({"metric": metric})
    pairs = [(a, b) for a in USER_IDS[::7] for b in USER_IDS[::5] if a != b]
    pairs += [*pairs[:3], (0, UNKNOWN_ID), (UNKNOWN_ID, 0)]
    with (
        open_user_vectors(scoring, location=location) as (workspace, vectors),
        record_plans() as plans,
    ):
        types = {"id": sa.Integer, "neighbor_id": sa.Integer}
        pair_list = workspace.create_table("pairs", types, pairs)
        table = compute_pair_scores(workspace, vectors, scoring, pair_list)
        rows = fetch_sorted_rows(workspace, table, "id", "neighbor_id")
    listed_pairs = set(pairs)
    assert rows == compute_expected_rows(metric, lambda *pair: pair in listed_pairs)
    assert plans.names == ["pair list"]


def test_entity_scores_are_filtered_in_both_directions():
    scoring = SimilarityConfig.parse({"metric": "cosine"})
    with open_user_vectors(scoring) as (workspace, vectors):
        table = compute_entity_scores(
            workspace,
            vectors,
            scoring,
            sa.select(sa.literal(5)),
            bidirectional=True,
            select_rows=lambda ctes, scores: sa.select(scores).where(scores.c.id < 5),
        )
        rows = fetch_sorted_rows(workspace, table, "id", "neighbor_id")
    assert rows == compute_expected_rows("cosine", lambda id, neighbor_id: id < 5 == neighbor_id)
    assert rows


def test_empty_requests_give_no_scores():
    scoring = SimilarityConfig.parse({"metric": "cosine"})
    with open_user_vectors(scoring) as (workspace, vectors):
        empty = workspace.create_table("pairs", {"id": sa.Integer, "neighbor_id": sa.Integer})
        entity_scores = compute_entity_scores(workspace, vectors, scoring, sa.select(empty.c.id))
        pair_scores = compute_pair_scores(workspace, vectors, scoring, empty)
        assert (workspace.count_rows(entity_scores), workspace.count_rows(pair_scores)) == (0, 0)
