"""Explanations and plots."""

import math

import pytest

import sqlsim
from sqlsim.metrics import list_metrics
from tests.conftest import CRITICS
from tests.helpers import METRICS, connect_to_table
from tests.metrics.support import RATINGS
from tests.reference import DISTANCES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("metric", METRICS)
def test_the_explanation_adds_up_to_the_score(engine, metric):
    _, db = connect_to_table(engine, RATINGS)
    options = {} if metric in DISTANCES else {"shrinkage": 2}
    explanation = db.users.explain(0, 2, metric, **options)
    pair = db.users.compare(0, 2, metric, **options)
    assert (explanation.score, explanation.overlap, explanation.reason) == (
        pytest.approx(pair.score),
        pair.overlap,
        None,
    )
    stored = {(user, item): rating for user, item, rating in RATINGS}
    assert all(
        (row.x, row.y) == (stored[0, row.feature], stored[2, row.feature]) for row in explanation
    )
    if list_metrics()[metric].additive:
        assert sum(row.contribution for row in explanation) == pytest.approx(explanation.score)
    if "CASE" not in explanation.working:
        names = {"sqrt": math.sqrt, "power": math.pow, "greatest": max, "least": min}
        assert eval(explanation.working, names) == pytest.approx(explanation.score, rel=1e-3)


def test_weighted_contributions_add_up_beside_the_stored_ratings(critics):
    explanation = critics.users.explain("Toby", "Lisa Rose", "cosine", weighting="tfidf")
    assert explanation[0][:3] == ("Snakes on a Plane", 4.5, 3.5)
    assert sum(row.contribution for row in explanation) == pytest.approx(explanation.score)


@pytest.mark.parametrize(
    ("other", "options", "reason"),
    [
        (102, {}, "they share no items"),
        (101, {}, "101 has the same rating, 5.4"),
        (2, {"min_overlap": 50}, "min_overlap is 50"),
    ],
)
def test_the_reason_for_no_score(engine, other, options, reason):
    explanation = connect_to_table(engine, RATINGS)[1].users.explain(0, other, "pearson", **options)
    assert explanation.score == 0
    assert reason in explanation.reason
    assert reason in repr(explanation)


def test_the_scatter_has_the_ratings_and_their_line(shared_critics):
    (axes,) = shared_critics.users.explain("Toby", "Lisa Rose", "pearson").plot().axes
    assert sorted(map(tuple, axes.collections[0].get_offsets())) == [(1, 2.5), (4, 3.5), (4.5, 3.5)]
    assert axes.lines[0].get_ydata() == pytest.approx([2.5116, 3.5698], abs=1e-4)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Toby", "Lisa Rose")


@pytest.mark.parametrize("metric", ["jaccard", "euclidean_distance"])
def test_the_heat_map_puts_similar_entities_together(tmp_path, metric):
    db = sqlsim.connect()
    db.load(
        {
            f"{index} $^{'ab'[index % 2]}{{$": {"ab"[index % 2]: index, f"own {index}": 1}
            for index in range(6)
        }
    )
    axes = db.users.matrix(metric=metric).plot(tmp_path / "map.png").axes[0]
    groups = "".join(label.get_text()[5] for label in axes.get_yticklabels())
    assert groups in ("aaabbb", "bbbaaa")


def test_the_commands_save_plots(cli, tmp_path):
    cli("explain", CRITICS, "--users", "Toby", "Lisa Rose", "--plot", tmp_path / "why.png")
    cli("matrix", CRITICS, "--of", "items", "--plot", tmp_path / "map.svg")
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")
    assert "Superman Returns" in (tmp_path / "map.svg").read_text()
    failed = cli("matrix", CRITICS, "--of", "items", "--plot", tmp_path / "map.doc", status=1)
    assert "Cannot save the plot" in failed.stderr
