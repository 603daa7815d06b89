"""Deduplication and linking, from input tables to result rows."""

import random
from dataclasses import replace
from datetime import date

import pytest
import sqlalchemy as sa

from benchmarks import linkage, people
from sqlsim.errors import SqlsimError, UnknownIdError
from sqlsim.linkage.model import MatchModel
from sqlsim.linkage.pipeline import Linker
from tests.linkage.support import TEN_ROWS, create_input, open_private_workspace

NAMES = ("first_name", "surname", "born", "town")


def generate_rows(row_count, **options):
    table = people.generate_people(row_count, **options).drop_columns("person")
    return [tuple(row.values()) for row in table.to_pylist()]


def generate_titles(row_count):
    """Return a catalogue, and a feed with two shortened copies of each of its first titles."""
    generator = random.Random(0)
    words = people.ZipfWords(generator, 300)
    titles = [[words.draw_word() for _ in range(7)] for _ in range(row_count)]
    feed = [" ".join(generator.sample(title, size)) for title in titles[:60] for size in (6, 4)]
    return [*enumerate(map(" ".join, titles))], [*enumerate(feed)]


def fetch_rows(workspace, result):
    return sorted(map(tuple, workspace.fetch_rows(sa.select(result.rows))))


def fetch_groups(workspace, result):
    groups = {}
    for row_id, group_id, *_ in fetch_rows(workspace, result):
        groups.setdefault(group_id, []).append(row_id)
    assert all(group_id == min(ids) for group_id, ids in groups.items())
    return [*groups.values()]


def fetch_matches(workspace, result):
    return {row_id: match_id for row_id, match_id, _ in fetch_rows(workspace, result)}


def create_labels(workspace, *rows):
    types = {"left_id": sa.BigInteger, "right_id": sa.BigInteger, "is_match": sa.Boolean}
    return workspace.create_table("labels", types, rows)


def deduplicate(workspace, names, rows, **options):
    return Linker(workspace, create_input(workspace, names, rows), **options).deduplicate()


def test_ten_rows_with_typos_and_swapped_names(workspace):
    assert fetch_groups(workspace, deduplicate(workspace, NAMES, TEN_ROWS)) == [[1, 2], [4, 5]]


@pytest.mark.parametrize("rows", [[], TEN_ROWS[:1], TEN_ROWS[-1:]])
def test_table_without_pairs_has_no_groups_or_matches(workspace, rows):
    assert fetch_rows(workspace, deduplicate(workspace, NAMES, rows)) == []
    table, others = (
        create_input(workspace, NAMES, rows),
        create_input(workspace, NAMES, TEN_ROWS[5:]),
    )
    assert fetch_rows(workspace, Linker(workspace, table).link(others)) == []
    assert fetch_rows(workspace, Linker(workspace, others).link(table)) == []


def test_one_field_groups_equal_normal_forms(workspace):
    rows = [(row[0], f"{row[1]} {row[2]}") for row in TEN_ROWS[:9] if row[0] not in (2, 3, 5)]
    rows += [(20, "OLGA  PETROVA"), (21, "María García")]
    assert fetch_groups(workspace, deduplicate(workspace, ["name"], rows)) == [[4, 21], [7, 20]]


def test_constant_and_unique_columns_do_not_change_the_groups(workspace):
    rows = [(*row, "UK", f"ref{row[0] * 7919}x") for row in TEN_ROWS[:9]]
    result = deduplicate(workspace, (*NAMES, "country", "reference"), rows)
    assert fetch_groups(workspace, result) == [[1, 2], [4, 5]]


@pytest.mark.parametrize("other_rows", [[], TEN_ROWS[5:]])
def test_identical_rows_are_compared_once(workspace, other_rows):
    copies = [(100 + index, *TEN_ROWS[0][1:]) for index in range(10_000)]
    result = deduplicate(workspace, NAMES, copies + other_rows)
    assert fetch_groups(workspace, result) == [[row[0] for row in copies]]
    assert result.compared_pair_count <= 11


def test_result_is_independent_of_row_order_ids_and_threads():
    rows = generate_rows(600)
    outcomes = []
    for threads, sign in ((1, 1), (2, -1)):
        with open_private_workspace(threads) as workspace:
            renumbered = [(sign * row[0], *row[1:]) for row in rows[::sign]]
            result = deduplicate(workspace, people.FIELDS, renumbered)
            groups = {frozenset(map(abs, ids)) for ids in fetch_groups(workspace, result)}
            probabilities = {abs(row[0]): row[2:] for row in fetch_rows(workspace, result)}
            outcomes.append((groups, probabilities, result.model))
    assert outcomes[0] == outcomes[1]
    assert len(outcomes[0][0]) > 50


def test_within_separates_partitions(workspace):
    rows = [(*row, "a") for row in TEN_ROWS]
    rows += [
        (11, *TEN_ROWS[0][1:], "b"),
        (12, *TEN_ROWS[0][1:], None),
        (13, *TEN_ROWS[0][1:], None),
    ]
    table = create_input(workspace, (*NAMES, "shop"), rows)
    table = replace(
        table, fields=table.fields[:4], columns=table.columns[:4], within=table.columns[4]
    )
    assert fetch_groups(workspace, Linker(workspace, table).deduplicate()) == [[1, 2], [4, 5]]
    assert fetch_matches(workspace, Linker(workspace, table).link(table))[11] == 11


def test_labels_override_the_evidence(workspace):
    rows = [*TEN_ROWS, (11, *TEN_ROWS[6][1:])]
    labels = create_labels(workspace, (2, 1, False), (8, 10, True), (7, 11, False), (1, 99, True))
    result = deduplicate(workspace, NAMES, rows, labels=labels)
    assert fetch_groups(workspace, result) == [[4, 5], [8, 10]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(1, 2, True), (2, 1, False)], "ids 1 and 2 as both"),
        ([(1, 2, True), (2, 3, True), (1, 3, False)], "would group two rows"),
    ],
)
def test_contradictory_labels_are_rejected(workspace, rows, message):
    with pytest.raises(SqlsimError, match=message):
        deduplicate(workspace, NAMES, TEN_ROWS, labels=create_labels(workspace, *rows))


def test_link_with_labels_and_one_to_one(workspace):
    right = create_input(workspace, NAMES, [TEN_ROWS[0], *TEN_ROWS[2:4], *TEN_ROWS[5:]])
    left_rows = [TEN_ROWS[1], TEN_ROWS[4], (20, *TEN_ROWS[0][1:]), (21, *TEN_ROWS[0][1:])]
    left = create_input(workspace, NAMES, left_rows)
    linker = Linker(workspace, right)
    assert fetch_matches(workspace, linker.link(left)) == {2: 1, 5: 4, 20: 1, 21: 1}
    assert fetch_matches(workspace, linker.link(left, one_to_one=True)) == {5: 4, 20: 1}
    linker = Linker(workspace, right, labels=create_labels(workspace, (2, 1, True), (5, 4, False)))
    assert fetch_matches(workspace, linker.link(left, one_to_one=True)) == {2: 1}
    linker = Linker(workspace, right, labels=create_labels(workspace, (2, 1, True), (2, 3, True)))
    with pytest.raises(SqlsimError, match="left id 2 with both 1 and 3"):
        linker.link(left)


def test_duplicates_in_the_right_table_do_not_prevent_a_match(workspace):
    rows = generate_rows(400, duplicate_share=0)
    row = next(row for row in rows if all(row))
    variants = [(1000 + index, *row[1:index], None, *row[index + 1 :]) for index in (4, 5, 6)]
    right = create_input(workspace, people.FIELDS, [r for r in rows if r != row] + variants)
    result = Linker(workspace, right).link(create_input(workspace, people.FIELDS, [row]))
    assert fetch_matches(workspace, result)[row[0]] in (1004, 1005, 1006)


@pytest.mark.parametrize("kind", ["people", "titles"])
def test_saved_model_gives_a_row_the_same_match_in_any_batch(workspace, tmp_path, kind):
    if kind == "people":
        names, rows = people.FIELDS, generate_rows(700, duplicate_share=0.6)
        right_rows, left_rows = rows[:500], rows[500:]
    else:
        names, (right_rows, left_rows) = ["title"], generate_titles(400)
    right = create_input(workspace, names, right_rows)
    result = Linker(workspace, right).link(create_input(workspace, names, left_rows))
    result.model.save(tmp_path / "model.json")
    model = MatchModel.load(tmp_path / "model.json")
    assert model == result.model
    linker = Linker(workspace, right, model=model)
    batches = (create_input(workspace, names, left_rows[start::2]) for start in (0, 1))
    rows = sorted(row for batch in batches for row in fetch_rows(workspace, linker.link(batch)))
    assert rows == fetch_rows(workspace, result)
    assert len(rows) > 50
    if kind == "titles":
        assert sum(match_id == row_id // 2 for row_id, match_id, _ in rows) >= 100
    row_id, match_id, probability = rows[0]
    assert result.explain_pair(row_id, match_id).probability == probability


def test_evidence_adds_up_to_the_probability(workspace):
    result = deduplicate(workspace, NAMES, TEN_ROWS)
    evidence = result.explain_pair(2, 1)
    assert [field.level for field in evidence.fields] == ["one edit", "one edit", "equal", "equal"]
    assert evidence.fields[0].left_value == "jonh"
    assert evidence.probability == fetch_rows(workspace, result)[0][2]
    assert 1 / (1 + 2**-evidence.weight) == pytest.approx(evidence.probability)
    missing = result.explain_pair(1, 9).fields[3]
    assert (missing.level, missing.weight) == (None, 0)
    with pytest.raises(UnknownIdError, match="99"):
        result.explain_pair(1, 99)


def test_pair_that_blocking_missed_can_be_explained(workspace):
    evidence = deduplicate(workspace, people.FIELDS, generate_rows(2000)).explain_pair(0, 1)
    assert not evidence.is_candidate
    assert evidence.probability < 0.001


def test_unrelated_tables_have_no_links(workspace):
    left, right = (
        create_input(workspace, people.FIELDS, generate_rows(800, seed=seed)) for seed in (1, 2)
    )
    assert fetch_rows(workspace, Linker(workspace, right).link(left)) == []


def test_households_are_not_duplicates(workspace):
    rows = generate_rows(2000, duplicate_share=0, household_share=0.6)
    assert len(fetch_rows(workspace, deduplicate(workspace, people.FIELDS, rows))) < 0.005 * 2000


def test_columns_that_differ_in_every_duplicate_do_not_hide_it(db):
    dataset, generator = linkage.load_people(1500), random.Random(0)
    rows = [
        (
            person,
            [
                *values,
                date.fromordinal(generator.randrange(734_000, 740_000)).isoformat(),
                f"k{generator.getrandbits(40):x}",
            ],
        )
        for person, values in dataset.left
    ]
    dataset = linkage.Dataset((*people.FIELDS, "created", "key"), rows)
    assert linkage.measure_quality(dataset, linkage.run_linkage(db, dataset))[2] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "min_f1"),
    [
        ("fake_1000", 0.96),
        ("febrl3", 0.99),
        ("febrl4-all", 0.995),
        ("cora", 0.8),
        ("abt-buy", 0.94),
        ("walmart-amazon", 0.73),
    ],
)
def test_f1_on_public_data(db, shared_data, monkeypatch, name, min_f1):
    monkeypatch.setattr(linkage, "DATA_DIRECTORY", shared_data)
    dataset = linkage.LOADERS[name]()
    rows = linkage.run_linkage(db, dataset)
    assert linkage.measure_quality(dataset, rows)[2] >= min_f1
