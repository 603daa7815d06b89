"""The cascade over arbitrary scorers, against plain Python, and what it costs a stored call."""

from collections import Counter
from dataclasses import dataclass

import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

import sqlsim
from sqlsim.query.cte import CTEBuilder, encode_json_rows
from sqlsim.query.ranking import RankingConfig
from sqlsim.recommender.popularity import PopularityScorer
from sqlsim.recommender.ranker import Ranker, Scorer

USERS, ITEMS = range(3), range(8)
PAIR_TYPES = {"user_id": sa.Integer(), "item_id": sa.Integer()}
BRANDS = {item: "ab"[item % 2] for item in ITEMS if item % 3}
pairs = st.tuples(st.sampled_from(USERS), st.sampled_from(ITEMS))


def add_rows(ctes, types, rows):
    return ctes.add_json_rows("rows", types, sa.literal(encode_json_rows(rows), sa.Text))


@dataclass
class FixedScorer(Scorer):
    scores: dict

    def select_candidates(self, ctes, ranking, lists):
        types = PAIR_TYPES | {"score": sa.Double(), "support": sa.Integer()}
        return add_rows(ctes, types, [(*pair, score, 1) for pair, score in self.scores.items()])


def compute_expected_list(user, score_maps, popular_items, rated_pairs, k, brand_limit):
    candidates = []
    for scores in score_maps:
        items = [item for item in ITEMS if (user, item) in scores]
        candidates += sorted(items, key=lambda item: -scores[user, item])
    candidates += [item for item in popular_items if (user, item) not in rated_pairs]
    brand_counts, items = Counter(), []
    for item in dict.fromkeys(candidates):
        brand_counts[BRANDS.get(item)] += 1
        if not brand_limit or item not in BRANDS or brand_counts[BRANDS[item]] <= brand_limit:
            items.append(item)
    return items[:k]


@pytest.fixture(scope="module", params=["duckdb", "sqlite"])
def fetch_rows(request, tmp_path_factory):
    with sqlsim.connect(tmp_path_factory.mktemp("ranker") / f"a.{request.param}") as db:
        db.load([(1, 1, 1)])
        yield db._dataset.fetch_rows


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    score_maps=st.lists(st.dictionaries(pairs, st.integers(1, 3), max_size=8), max_size=2),
    popular_items=st.permutations(ITEMS),
    rated_pairs=st.sets(pairs),
    k=st.integers(1, 6),
    brand_limit=st.integers(0, 2),
)
def test_each_scorer_fills_what_the_earlier_ones_left(
    fetch_rows, score_maps, popular_items, rated_pairs, k, brand_limit
):
    ctes, item_types = CTEBuilder(), {"place": sa.Integer(), "item_id": sa.Integer()}
    popularity = PopularityScorer(
        add_rows(ctes, item_types, enumerate(popular_items, 1)),
        add_rows(ctes, {"user_id": sa.Integer()}, zip(USERS)),
        add_rows(ctes, PAIR_TYPES, sorted(rated_pairs)),
    )
    scorers = dict(enumerate([*map(FixedScorer, score_maps), popularity]))
    ranking = RankingConfig(
        k, per=tuple(BRANDS.items()) if brand_limit else None, max_per_value=brand_limit
    )
    lists = Ranker(scorers, ranking).select_lists(ctes)
    query = sa.select(lists.c.user_id, lists.c.item_id).order_by(lists.c.user_id, lists.c.rank)
    arguments = score_maps, popular_items, rated_pairs, k, brand_limit
    assert fetch_rows(ctes.build_query(query)) == [
        (user, item) for user in USERS for item in compute_expected_list(user, *arguments)
    ]


@pytest.mark.parametrize(
    ("user", "k", "using", "sources", "statement_count"),
    [
        (2, 1, "near", ["near"], 1),
        (2, 2, "near", ["near", "popularity"], 2),
        (2, 3, ["near", "wider"], ["near", "wider", "popularity"], 2),
        ([], 1, "near", ["popularity"], 1),
    ],
)
def test_a_fallback_adds_one_statement(db, user, k, using, sources, statement_count):
    db.load([(1, 1, 1), (1, 2, 1), (1, 3, 1), (2, 1, 1), (3, 4, 1)])
    db.items.materialize("near", "cosine", k=1)
    db.items.materialize("wider", "cosine", k=2)
    statements = []

    def record_statement(connection, cursor, statement, *arguments):
        statements.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", record_statement)
    try:
        assert db.recommend(user, k, using=using).sources == sources
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", record_statement)
    assert sum("support" in statement for statement in statements) == statement_count
