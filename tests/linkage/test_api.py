"""`Records.link` and `Records.deduplicate`."""

import gc
import logging
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pandas as pd
import polars as pl
import pytest

import sqlsim
from benchmarks import people
from sqlsim import SqlsimError, UnknownIdError
from tests.linkage.support import (
    TEN_PEOPLE,
    check_engine_equals_memory,
    generate_records,
    list_groups,
    store_table,
    write_csv,
)


def test_ten_rows_from_a_file_and_from_frames(db, tmp_path):
    result = db.records(write_csv(tmp_path / "people.csv", TEN_PEOPLE)).deduplicate()
    assert list_groups(result) == [[1, 2], [4, 5]]
    assert result.field_types["born"] == "date"
    assert result.summary().endswith("found 2 groups with 4 rows. The largest has 2.")
    for frame in (pd.DataFrame(TEN_PEOPLE), pl.DataFrame(TEN_PEOPLE[::-1])):
        assert db.records(frame).deduplicate() == result
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("suffix", ["duckdb", "sqlite"])
def test_tables_give_the_result_of_frames(tmp_path, suffix):
    with sqlsim.connect(tmp_path / f"people.{suffix}") as db:
        check_engine_equals_memory(db)


def test_unmatched_rows(db):
    result = db.records(TEN_PEOPLE).deduplicate(unmatched=True)
    assert list_groups(result) == [[1, 2], [3], [4, 5], [6], [7], [8], [9], [10]]
    assert result[-1] == (10, 10, None)
    links = db.records(TEN_PEOPLE[1:3]).link(
        db.records(TEN_PEOPLE[:1] + TEN_PEOPLE[3:]), unmatched=True
    )
    assert [row[:2] for row in links] == [(2, 1), (3, None)]
    assert links.to_polars()["match_id"].to_list() == [1, None]


@pytest.mark.parametrize(
    "convert_id", [lambda number: f"{number:03}", lambda number: uuid.UUID(int=number)]
)
def test_id_types(db, convert_id):
    records = db.records([row | {"id": convert_id(row["id"])} for row in TEN_PEOPLE])
    first, second = convert_id(1), convert_id(2)
    result = records.deduplicate(labels=[(convert_id(4), convert_id(5), False)], columns=[])
    assert [[str(row_id) for row_id in group] for group in list_groups(result)] == [
        [str(first), str(second)]
    ]
    assert result.explain(first, second).probability == result[0].probability


def test_constant_and_unique_columns_are_left_out(db):
    rows = [row | {"country": "UK", "line": 100 + row["id"]} for row in TEN_PEOPLE]
    result = db.records(rows).deduplicate()
    assert list(result.field_types) == ["first_name", "surname", "born", "town"]
    assert list_groups(result) == [[1, 2], [4, 5]]


def test_identical_rows_are_one_group(db):
    result = db.records([{"name": "Ann Lee", "town": "Hull"}] * 10_000).deduplicate(columns=[])
    assert (len(result), result.compared_pair_count) == (10_000, 1)
    assert set(result.to_dict()["group_size"]) == {10_000}


@pytest.mark.parametrize("row_count", [0, 1])
def test_tables_without_pairs(db, tmp_path, row_count):
    frame = pl.DataFrame(TEN_PEOPLE)
    records, others = db.records(frame[:row_count]), db.records(frame[2:])
    for result in (records.deduplicate(), records.link(others), others.link(records)):
        assert result == []
        result.export(tmp_path / "review.xlsx")


def test_unrelated_tables_have_no_links(db):
    left, right = (db.records(generate_records(500, seed=seed)) for seed in (1, 2))
    assert left.link(right) == []


def test_within_with_other_names_and_types(db):
    left = db.records(
        [row | {"shop": str(float(row["id"] % 2))} for row in TEN_PEOPLE],
        fields=["surname", "born"],
    )
    right = db.records([row | {"store": 1} for row in TEN_PEOPLE], fields=["surname", "born"])
    options = {"within": "shop", "right_within": "store"}
    result = left.link(right, **options)
    assert [row[:2] for row in result] == [(number, number) for number in (1, 3, 5, 7, 9)]
    assert left.link(right, model=result.model, **options) == result


def test_one_to_one(db):
    left = db.records([TEN_PEOPLE[0] | {"id": number} for number in (1, 2)])
    right = db.records(TEN_PEOPLE[:1] + TEN_PEOPLE[2:])
    assert [row[:2] for row in left.link(right)] == [(1, 1), (2, 1)]
    assert [row[:2] for row in left.link(right, one_to_one=True)] == [(1, 1)]


@pytest.mark.parametrize(
    "labels",
    [
        [(2, 1, False), (7, 8, True), (98, 99, True)],
        {(1, 2): "No", (7, 8): "yes", (4, 5): None},
        pd.DataFrame({"a": [1, 7, 4], "b": [2, 8, 5], "same": [0, 1, None]}),
    ],
)
def test_labels_are_obeyed(db, labels):
    result = db.records(TEN_PEOPLE).deduplicate(labels=labels)
    assert list_groups(result) == [[4, 5], [7, 8]]
    assert result.summary().startswith("Applied 2 labels.")


def test_saved_model_reuses_the_index_until_the_rows_change(tmp_path, caplog):
    caplog.set_level(logging.INFO, "sqlsim")
    records = generate_records(500)
    with sqlsim.connect(tmp_path / "people.sqlite") as db:
        store_table(db, "catalogue", records[100:])
        catalogue = db.records("catalogue")
        first = db.records(records[:100]).link(catalogue)
        first.model.save(tmp_path / "model.json")
        # One row, whose columns are in another order and include one that the model lacks.
        batch = db.records([dict(reversed(records[first[0].id].items())) | {"note": "new"}])

        def link_batch(right):
            caplog.clear()
            result = batch.link(right, model=tmp_path / "model.json")
            return list(result), "Index records" in caplog.text

        assert link_batch(catalogue) == ([first[0]], False)
        assert link_batch(db.records("catalogue")) == ([first[0]], True)
        table_counts = set()
        for _ in range(2):
            link_batch(catalogue)
            gc.collect()
            with catalogue._link_index.workspace.open() as workspace:
                table_counts.add(len(workspace._tables))
        assert len(table_counts) == 1
        with ThreadPoolExecutor(2) as pool:
            results = pool.map(lambda _: batch.link(catalogue, model=first.model), range(2))
            assert list(results) == [[first[0]]] * 2
        store_table(db, "catalogue", [row | {"id": -row["id"]} for row in records[100:]])
        (row,), was_indexed = link_batch(catalogue)
        assert was_indexed
        assert row.match_id < 0
        assert first.explain(*first[0][:2]).probability == first[0].probability


def test_explanation_adds_up_and_plots(db, tmp_path):
    result = db.records(TEN_PEOPLE).deduplicate()
    evidence = result.explain("1", 2)
    assert evidence[2][:4] == ("born", "1980-03-04", "4 March 1980", "equal")
    assert 1 / (1 + 2**-evidence.weight) == pytest.approx(result[0].probability)
    *terms, total = evidence.plot(tmp_path / "waterfall.png").axes[0].patches
    assert total.get_width() == pytest.approx(evidence.weight, abs=0.1)
    assert terms[1].get_x() == pytest.approx(evidence.prior)
    with pytest.raises(UnknownIdError, match="99"):
        result.explain(1, 99)


def test_evaluation_equals_a_count_of_pairs(db):
    table = people.generate_people(400)
    records = db.records(table, fields=["first_name", "surname", "town"])
    entities = table["person"].to_pylist()
    true_pairs = {(a, b) for a, b in combinations(range(400), 2) if entities[a] == entities[b]}
    for row in records.deduplicate().evaluate(true_pairs, [0.3, 0.95]):
        groups = list_groups(records.deduplicate(min_probability=row.min_probability))
        pairs = {pair for group in groups for pair in combinations(group, 2)}
        precision, recall = (len(pairs & true_pairs) / len(total) for total in (pairs, true_pairs))
        assert row[1:] == pytest.approx(
            (len(pairs), precision, recall, 2 / (1 / precision + 1 / recall))
        )


def test_evaluation_with_verdicts_counts_only_those_pairs(db):
    records = db.records(TEN_PEOPLE)
    verdicts = [(2, 1, "yes"), (7, 8, "yes"), (1, 3, "no")]
    assert records.deduplicate().evaluate(verdicts, [0.5]) == [(0.5, 1, 1, 0.5, 2 / 3)]
    links = db.records(TEN_PEOPLE[1::3]).link(db.records(TEN_PEOPLE[::3] + TEN_PEOPLE[2::3]))
    assert links.evaluate([(2, 1)], [0.5]) == [(0.5, 2, 0.5, 1, 2 / 3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_probability": 2}, "min_probability"),
        ({"min_score": 0.5}, "option of deduplicate"),
        ({"within": "nation"}, "nation"),
        ({"columns": "nation"}, "nation"),
        ({"model": 3}, "model must be"),
        ({"model": "absent.json"}, "Cannot read the model"),
        ({"labels": [(1, 2, "perhaps")]}, "Write yes or no"),
        ({"labels": [(1,)]}, "labels takes"),
        ({"labels": TEN_PEOPLE}, "needs the columns"),
        ({"labels": [(1, 2, True), (2, 1, False)]}, "both the same and different"),
    ],
)
def test_invalid_options(db, options, message):
    with pytest.raises(SqlsimError, match=message):
        db.records(TEN_PEOPLE).deduplicate(**options)


def test_invalid_records(db):
    records = db.records(TEN_PEOPLE)
    model = records.deduplicate().model
    for call, message in (
        (db.records([{"v": [1, 2]}], vector="v").deduplicate, "no fields"),
        (db.records(TEN_PEOPLE * 2).deduplicate, "id"),
        (lambda: records.link(TEN_PEOPLE), "db.records"),
        (lambda: records.link(records, model=model), "fitted by deduplicate"),
        (lambda: db.records(TEN_PEOPLE, fields="town").deduplicate(model=model), "has the fields"),
    ):
        with pytest.raises(SqlsimError, match=message):
            call()
