"""Records that are compared field by field, against a reference in plain Python."""

import csv
import pickle
import random

import pandas as pd
import pytest
import sqlalchemy as sa

import sqlsim
from tests.records.gower_reference import GowerReference
from tests.records.support import match_greedily
from tests.support import configure_planner, record_plans

TYPES = {
    "surname": "name",
    "born": "date",
    "phone": "code",
    "height": "number",
    "tags": "category",
    "street": "text",
    "note": "text",
}
WEIGHTS = {"phone": 2, "street": 3, "height": 0.5}
OPTIONS = {"fields": TYPES, "weights": WEIGHTS, "list_separator": "|"}
SURNAMES = ["smith", "smyth", "martha", "marhta", "dixon", "dicksonx", "ng", "jones"]
WORDS = ["high", "street", "mill", "lane", "north", "road", "old", "millers"]


def generate_people(seed, count):
    """Return rows with gaps, in which the last is all gaps and the three before it are equal."""
    generator = random.Random(seed)
    rows = []
    for _ in range(count - 3):
        row = {
            "surname": generator.choice(SURNAMES),
            "born": f"{generator.randint(1950, 2000)}-0{generator.randint(1, 9)}-15",
            "phone": "".join(generator.choices("123", k=generator.randint(4, 6))),
            "height": generator.randint(150, 200) + 0.5,
            "tags": "|".join(generator.sample("abcd", generator.randint(1, 3))),
            "street": " ".join(generator.sample(WORDS, 3)),
            "note": " ".join(generator.sample(WORDS, generator.randint(1, 2))),
        }
        rows.append({name: None if generator.random() < 0.2 else row[name] for name in row})
    rows[-1] = row
    rows += [row, row, dict.fromkeys(TYPES)]
    return [{"id": 10 * index, "town": "xy"[index % 2], **row} for index, row in enumerate(rows, 1)]


PEOPLE = generate_people(0, 30)
REFERENCE = GowerReference(PEOPLE, TYPES, WEIGHTS)


def approximate_rows(rows):
    return [pytest.approx(tuple(row), abs=1e-9) for row in rows]


def rank_others(row, min_overlap=None):
    return REFERENCE.rank_rows(row, [other for other in PEOPLE if other is not row], min_overlap)


def build_lists(k):
    return [
        (row["id"], id, rank, score, overlap)
        for row in PEOPLE
        for rank, (id, score, overlap) in enumerate(rank_others(row)[:k], 1)
    ]


@pytest.fixture(scope="module")
def blocked_db():
    """A handle whose blocks hold three rows each."""
    with sqlsim.connect() as db:
        yield configure_planner(
            db, max_sparse_groups=100, matching_min_refetch_k=2, matching_max_round_pairs=1
        )


@pytest.fixture(scope="module")
def people(blocked_db):
    return blocked_db.records(PEOPLE, **OPTIONS)


@pytest.mark.parametrize("min_overlap", [None, 1, 7])
def test_neighbors_equal_the_reference(people, min_overlap):
    for row in PEOPLE[::3]:
        neighbors = people.neighbors(row["id"], k=None, min_overlap=min_overlap)
        assert neighbors == approximate_rows(rank_others(row, min_overlap))


def test_a_row_of_gaps_has_no_score(people):
    empty_id = PEOPLE[-1]["id"]
    lists = people.neighbors_many(None, k=None, min_overlap=0)
    assert len(lists) == 29 * 28
    assert empty_id not in {id for row in lists for id in row[:2]}
    assert people.compare(10, empty_id) == (10, empty_id, 0, 0)


def test_a_query_record_has_unknown_tokens_and_values_out_of_range(people):
    record = PEOPLE[-2] | {"street": "mill quay", "height": 230, "note": None, "tags": "a|z"}
    assert people.neighbors(record, k=None) == approximate_rows(REFERENCE.rank_rows(record, PEOPLE))
    partial_record = {"surname": "smithe"}
    expected = REFERENCE.rank_rows(partial_record, PEOPLE, min_overlap=1)[:3]
    assert people.neighbors({"Surname": "Smithé"}, k=3) == approximate_rows(expected)


def test_thresholds_filters_and_rules_apply_before_k(people):
    ranked = rank_others(PEOPLE[0])
    threshold = ranked[4][1]
    assert people.neighbors(10, k=None, min_score=threshold) == approximate_rows(ranked[:5])
    assert people.neighbors(10, k=None, max_distance=1 - threshold) == approximate_rows(ranked[:5])
    assert people.neighbors(10, k=2, exclude=[ranked[0][0]]) == approximate_rows(ranked[1:3])
    towns = {row["id"]: row["town"] for row in PEOPLE}
    expected = [row for row in ranked if towns[row[0]] == towns[10]][:3]
    assert people.neighbors(10, k=3, same=towns) == approximate_rows(expected)
    assert [row[1] for row in people.neighbors_many([10], k=3, same=towns)] == [
        row[0] for row in expected
    ]


def test_lists_are_the_same_in_one_statement_and_in_blocks(people, monkeypatch):
    assert people.neighbors_many(None, k=3) == approximate_rows(build_lists(3))
    monkeypatch.setattr("sqlsim.records.field_dataset.MAX_LIVE_PAIRS", 100)
    with record_plans() as plans:
        assert people.neighbors_many(None, k=3) == approximate_rows(build_lists(3))
    assert plans.names == ["field blocks"]


def test_the_matrix_equals_the_reference(people, monkeypatch):
    monkeypatch.setattr("sqlsim.records.field_dataset.MAX_LIVE_PAIRS", 400)
    expected = [[REFERENCE.score_pair(a, b)[0] or 0 for b in PEOPLE] for a in PEOPLE]
    assert people.matrix().scores == [pytest.approx(row) for row in expected]


@pytest.mark.parametrize("shrinkage", [0, 3])
def test_explain_has_a_row_for_each_field(people, shrinkage, tmp_path):
    left, right = PEOPLE[-2], next(row for row in PEOPLE if [*row.values()].count(None) == 2)
    explanation = people.explain(left["id"], right["id"], shrinkage=shrinkage)
    similarities = REFERENCE.compare_fields(left, right)
    assert [(row.field, row.type, row.similarity) for row in explanation] == approximate_rows(
        (name, field_type, similarities.get(name)) for name, field_type in TYPES.items()
    )
    expected_score = REFERENCE.score_pair(left, right)[0] * 5 / (5 + shrinkage)
    assert explanation.score == pytest.approx(expected_score)
    assert sum(row.contribution or 0 for row in explanation) == pytest.approx(expected_score)
    assert explanation.overlap == 5
    assert list(explanation.to_pandas()["weight"]) == [WEIGHTS.get(name, 1) for name in TYPES]
    assert left["surname"] in str(explanation)
    if not shrinkage:
        assert len(explanation.plot(tmp_path / "fields.png").axes) == 2
        reason = people.explain(left["id"], right["id"], min_overlap=6).reason
        assert reason == "their overlap is 5, and min_overlap is 6."


@pytest.mark.parametrize("within", [None, "town"])
def test_groups_are_the_connected_components(people, within):
    groups = {row["id"]: {row["id"]} for row in PEOPLE}
    for left in PEOPLE:
        for right in PEOPLE:
            is_comparable = not within or left[within] == right[within]
            if is_comparable and (REFERENCE.score_pair(left, right)[0] or 0) >= 0.66:
                merged = groups[left["id"]] | groups[right["id"]]
                groups |= dict.fromkeys(merged, merged)
    expected = {id: min(group) for id, group in groups.items() if len(group) > 1}
    assert 1 < len({*expected.values()}) < len(expected) < 29
    assert dict(people.groups(min_score=0.66, within=within)) == expected


@pytest.mark.parametrize("within", [None, "town"])
def test_match_equals_the_reference_over_both_tables(blocked_db, people, within):
    feed_rows = generate_people(1, 14)
    reference = GowerReference(PEOPLE + feed_rows, TYPES, WEIGHTS)
    ranked = [
        (row["id"], id, rank, score, overlap)
        for row in feed_rows
        for rank, (id, score, overlap) in enumerate(
            reference.rank_rows(
                row, [other for other in PEOPLE if not within or other[within] == row[within]]
            ),
            1,
        )
    ]
    feed = blocked_db.records(feed_rows, fields=[*reversed(TYPES)], list_separator="|")
    expected = [row for row in ranked if row[2] <= 2]
    assert feed.match(people, k=2, within=within) == approximate_rows(expected)
    ranked.sort(key=lambda row: (-round(row[3], 9), -row[4], row[0], row[1]))
    matches = feed.match(people, one_to_one=True, within=within)
    assert [row[:2] for row in matches] == match_greedily(row[:2] for row in ranked)


def test_identical_rows_are_scored_once():
    with sqlsim.connect() as db, record_plans() as plans:
        records = db.records({"name": ["Ann"] * 3000, "age": [30] * 3000})
        assert {row.group_id for row in records.groups(min_score=1)} == {1}
        assert [row.match_id for row in records.match(records, one_to_one=True)] == [
            *range(1, 3001)
        ]
    assert 0 < plans.joined_rows < 10


def test_files_and_frames_give_the_same_result(tmp_path):
    path = tmp_path / "people.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, PEOPLE[0])
        writer.writeheader()
        writer.writerows({name: value or "N/A" for name, value in row.items()} for row in PEOPLE)
    with sqlsim.connect() as db:
        for source in (path, pd.DataFrame(PEOPLE)):
            assert db.records(source, **OPTIONS).neighbors(10, k=None) == approximate_rows(
                rank_others(PEOPLE[0])
            )


def test_mixed_kinds_read_amounts_and_ignore_texts_without_tokens():
    houses = {
        "price": ["$1,000.00", "($1,000)", "$0"],
        "district": ["North", "North", "South"],
        "description": ["flat", "---", "flat"],
    }
    with sqlsim.connect() as db:
        records = db.records(
            houses, numbers={"price": 2}, categories="district", text="description"
        )
        assert records.neighbors(1) == approximate_rows([(3, 2 / 4, 3), (2, 1 / 3, 2)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda people: people.neighbors(10, "cosine"), "by the metric gower"),
        (lambda people: people.neighbors(10, weighting="log"), "option for gower"),
        (lambda people: people.neighbors(text="smith"), "Pass a record"),
        (lambda people: people.neighbors(["smith"]), "Pass a record as a dict"),
        (lambda people: people.neighbors({"surnam": "smith"}), "has no 'surname'"),
        (lambda people: people.neighbors(11), "Unknown record 11"),
        (lambda people: people.neighbors_query(10), "no standalone SQL"),
        (lambda people: people.groups(), "needs a threshold"),
    ],
)
def test_invalid_requests_are_named(people, call, message):
    with pytest.raises(sqlsim.SqlsimError, match=message):
        call(people)


def test_a_declared_number_that_holds_words_is_an_error():
    with (
        sqlsim.connect() as db,
        pytest.raises(sqlsim.SqlsimError, match="'surname' are not a number"),
    ):
        db.records(PEOPLE, fields={"surname": "number"}).neighbors(10)


def test_the_command_line_prints_the_inferred_fields(cli, tmp_path):
    left, right = tmp_path / "left.csv", tmp_path / "right.csv"
    left.write_text("id,surname,born\n1,Smith,1990-01-01\n2,Smyth,1990-01-01\n3,Ng,1950-06-01\n")
    right.write_text("born,surname\n1 June 1950,NG\n")
    result = cli("neighbors", left, "--id", 1, "-k", 1, "--format", "csv")
    assert "surname:name, born:date" in result.stderr
    assert result.stdout.splitlines()[1].startswith("2,Smyth · 1990-01-01,0.94")
    flags = "--field", "surname:code", "--field", "born", "--weight", "born=3", "--format", "csv"
    assert ",0.95,2" in cli("neighbors", left, "--id", 1, *flags).stdout
    assert (
        "surname,code,Smith,Smyth,0.8" in cli("explain", left, "--id", 1, "--id", 2, *flags).stdout
    )
    assert cli("match", right, left, "--format", "csv").stdout.endswith(
        ",3,Ng · 1950-06-01,1,1.0,2\n"
    )


class TestEveryEngine:
    def test_a_table_is_compared_materialized_and_refreshed(self, with_table):
        db = with_table(**{name: [row[name] for row in PEOPLE] for name in PEOPLE[0]})
        people = db.records("things", **OPTIONS | {"fields": TYPES | {"born": None}})
        assert people.fields == TYPES
        assert pickle.loads(pickle.dumps(people)).neighbors(10) == approximate_rows(
            rank_others(PEOPLE[0])[:10]
        )
        assert people.materialize("alike", k=3).entities == 30
        table = db.materialized("alike")
        rows = db._dataset.fetch_rows(sa.select(table.table).order_by("id", "rank"))
        assert [*map(tuple, rows)] == approximate_rows(build_lists(3))
        assert db.refresh("alike")[0].kind == "unchanged"

        columns = ", ".join(["id + 1", *[*PEOPLE[0]][1:]])
        with db._backend.write() as connection:
            connection.execute(
                sa.text(f"INSERT INTO things SELECT {columns} FROM things WHERE id = 10")
            )
        assert people.neighbors(10)[0][:2] == (11, pytest.approx(1))
        assert db.refresh("alike")[0].kind == "full"
        assert table.neighbors(10) == approximate_rows(people.neighbors(10, k=3))
