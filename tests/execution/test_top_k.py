"""Every plan of `compute_top_k` gives the reference's lists."""

import pytest
import sqlalchemy as sa

from sqlsim.execution.planner import MIN_UNPRUNED_K
from sqlsim.execution.top_k import compute_top_k
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.ranking import RankingConfig
from tests.execution.support import ROWS, fetch_sorted_rows, open_user_vectors
from tests.helpers import to_approximate_rows
from tests.reference import Reference
from tests.support import BLOCKED_PLANS, record_plans

USER_IDS = sorted({user for user, _, _ in ROWS})


def compute_lists(metric, ranking, rows=ROWS, location="private", **planner_overrides):
    """Return the rows and the entity count of `compute_top_k`, and the recorded plans."""
    scoring = SimilarityConfig.parse({"metric": metric})
    with (
        open_user_vectors(scoring, rows, location, **planner_overrides) as (workspace, vectors),
        record_plans() as plans,
    ):
        table, entity_count = compute_top_k(workspace, vectors, scoring, ranking)
        return fetch_sorted_rows(workspace, table, "id", "rank"), entity_count, plans


def compute_expected_rows(metric, ids, k, allowed_ids, rows=ROWS):
    reference, expected = Reference(rows, "users", metric), []
    for id in ids:
        neighbors = [row for row in reference.neighbors(id, None) if row[0] in allowed_ids]
        for rank, (neighbor_id, score, overlap) in enumerate(neighbors[:k], 1):
            expected.append((id, neighbor_id, rank, score, overlap))
    return to_approximate_rows(expected)


@pytest.mark.parametrize("plan", ["single statement", "blocked join"])
@pytest.mark.parametrize("location", ["private", "sqlite"])
@pytest.mark.parametrize("metric", ["cosine", "pearson", "tversky"])
def test_requested_entities_are_paired_with_allowed_ones(metric, location, plan):
    requested_ids = tuple(id for id in USER_IDS if id % 2 == 0)
    allowed_ids = tuple(id for id in USER_IDS if id % 3 == 0)
    ranking = RankingConfig(3, among=allowed_ids, ids=requested_ids)
    overrides = BLOCKED_PLANS if plan == "blocked join" else {}
    rows, entity_count, plans = compute_lists(metric, ranking, location=location, **overrides)
    assert rows == compute_expected_rows(metric, requested_ids, 3, allowed_ids)
    assert (entity_count, plans.names) == (len(requested_ids), [plan])


@pytest.mark.parametrize(
    ("overrides", "groupings"),
    [
        ({"lane_words_per_row": 1e9}, {"lanes"}),
        ({"lane_words_per_row": 0, "min_dense_rows_per_slot": 0}, {"dense"}),
        ({"lane_words_per_row": 0, "min_dense_rows_per_slot": 1e9}, {"sparse"}),
    ],
    ids=["lanes", "dense", "sparse"],
)
@pytest.mark.parametrize("metric", ["lift", "pearson", "rp3beta"])
def test_each_grouping_gives_all_lists(metric, overrides, groupings):
    rows, _, plans = compute_lists(
        metric, RankingConfig(3), **BLOCKED_PLANS, **overrides, max_sparse_groups=4000
    )
    assert rows == compute_expected_rows(metric, USER_IDS, 3, set(USER_IDS))
    assert (plans.names, plans.groupings) == (["blocked join"], groupings)


def test_dense_vectors_are_summed_as_arrays():
    ratings = [(user, item, 1.0 + user * item % 7) for user in range(70) for item in range(6)]
    rows, _, plans = compute_lists("cosine", RankingConfig(3), ratings, **BLOCKED_PLANS)
    assert rows == compute_expected_rows("cosine", range(70), 3, range(70), ratings)
    assert plans.names == ["arrays"]


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["cosine", "jaccard", "rp3beta", "tversky"])
def test_long_lists_are_ranked_without_thresholds(metric):
    ranking = RankingConfig(MIN_UNPRUNED_K, exclude=(1, 2))
    rows, entity_count, plans = compute_lists(metric, ranking, **BLOCKED_PLANS)
    assert rows == compute_expected_rows(metric, USER_IDS, ranking.k, set(USER_IDS) - {1, 2})
    assert (entity_count, plans.names) == (len(USER_IDS), ["unpruned join"])


@pytest.mark.parametrize("metric", ["lift", "pearson", "rp3beta", "spearman", "euclidean_distance"])
def test_the_single_statement_gives_all_lists(metric):
    rows, entity_count, plans = compute_lists(metric, RankingConfig(3, exclude=(1, 2)))
    assert rows == compute_expected_rows(metric, USER_IDS, 3, set(USER_IDS) - {1, 2})
    assert (entity_count, plans.names) == (len(USER_IDS), ["single statement"])


@pytest.mark.parametrize(
    ("ids", "max_rows", "plan"),
    [
        (None, 16, "single statement"),
        (None, 15, "blocked join"),
        (None, 2, "blocked join"),
        ((0,), 4, "single statement"),
        ((0,), 3, "blocked join"),
    ],
)
def test_the_single_statement_is_chosen_by_the_join_size(ids, max_rows, plan):
    ratings = [(user, 0, 1.0) for user in range(4)]
    ranking = RankingConfig(1, ids=ids)
    _, _, plans = compute_lists("cosine", ranking, ratings, max_single_statement_rows=max_rows)
    assert plans.names == [plan]


def test_attribute_rules_give_the_same_lists_under_both_plans():
    scoring, results = SimilarityConfig.parse({"metric": "cosine"}), {}
    for overrides in ({}, BLOCKED_PLANS):
        with (
            open_user_vectors(scoring, **overrides) as (workspace, vectors),
            record_plans() as plans,
        ):
            teams = workspace.create_table(
                "teams", {"id": sa.Integer, "value": sa.Integer}, ((id, id % 4) for id in USER_IDS)
            )
            ranking = RankingConfig(
                3, different=sa.select(teams), per=sa.select(teams), max_per_value=1
            )
            table = compute_top_k(workspace, vectors, scoring, ranking).rows
            results[plans.names[0]] = fetch_sorted_rows(workspace, table, "id", "rank")
    assert results["single statement"] == to_approximate_rows(results["unpruned join"])
    assert {row[1] % 4 for row in results["single statement"] if row[0] == 0} == {1, 2, 3}
