"""`columns=`, `export`, the review of a workbook, and the commands."""

import csv

import openpyxl
import polars as pl
import pytest
from click.testing import CliRunner
from rapidfuzz.distance import JaroWinkler

from sqlsim import SqlsimError
from sqlsim.cli import main
from sqlsim.linkage import export
from tests.linkage.support import TEN_PEOPLE, generate_records, list_groups, write_csv


def read_workbook(path):
    header, *rows = openpyxl.load_workbook(path).active.values
    return [dict(zip(header, row, strict=True)) for row in rows]


def fill_cells(path, **cells):
    workbook = openpyxl.load_workbook(path)
    for address, value in cells.items():
        workbook.active[address] = value
    workbook.save(path)


def test_columns_are_side_by_side(db):
    left = db.records(
        pl.DataFrame([TEN_PEOPLE[1] | {"price": 2.5}]), fields=["first_name", "surname", "born"]
    )
    right = db.records(
        pl.DataFrame([row | {"stock": 7} for row in TEN_PEOPLE[::2]]),
        fields=["first_name", "surname", "born"],
    )
    result = left.link(right, columns=["PRICE", "stock", "town"])
    (row,) = result.to_polars().to_dicts()
    assert (row["left_surname"], row["right_surname"]) == ("Smtih", "Smith")
    assert row["similarity_surname"] == pytest.approx(JaroWinkler.similarity("smtih", "smith"))
    assert (row["left_price"], row["right_stock"], row["right_town"]) == (2.5, 7, "Leeds")
    assert result[:1].to_arrow().to_pylist() == [row]


@pytest.mark.parametrize(
    ("features", "threshold", "weakest_link"),
    [
        ({"numbers": "x", "scale": None}, {"max_distance": 3}, 3),
        ({"vector": "v"}, {"metric": "euclidean_distance", "max_distance": 3}, 3),
    ],
)
def test_weakest_link_is_the_bridge_of_a_group(db, tmp_path, features, threshold, weakest_link):
    records = db.records(
        pl.DataFrame([{"x": x, "v": [x, 0]} for x in (0, 1, 4, 5, 5, 5, 5, 20)]), **features
    )
    result = records.groups(**threshold, unmatched=True, columns=["x"])
    columns = result.to_dict()
    assert columns["group_size"] == [7] * 7 + [1]
    assert columns["weakest_link"] == pytest.approx([weakest_link] * 7 + [None])
    assert columns["match_id"][:4] == [None, 1, 2, 3]
    result.export(tmp_path / "groups.xlsx")
    rows = read_workbook(tmp_path / "groups.xlsx")
    assert (len(rows), rows[0]["left_x"], rows[0]["right_x"]) == (7, 4, 1)


def test_groups_of_fields(db):
    records = db.records([*TEN_PEOPLE[:3], *TEN_PEOPLE[5:]])
    columns = records.groups(min_score=0.9, columns=[]).to_dict()
    assert columns["match_id"] == [None, 1]
    assert columns["weakest_link"] == pytest.approx([records.similarity(1, 2)] * 2)


def test_match_with_pooled_text(db, tmp_path):
    left = db.records([{"name": "John Smith"}], text="name")
    result = left.match(db.records(TEN_PEOPLE, text=["first_name", "surname"]), k=2)
    result.export(tmp_path / "matches.parquet")
    frame = pl.read_parquet(tmp_path / "matches.parquet")
    assert frame["score"].to_list() == [row.score for row in result]
    assert frame["left_name", "right_first_name"].row(0) == ("John Smith", "John")


def test_workbook_connects_each_group_and_starts_with_the_least_certain(db, tmp_path):
    result = db.records(generate_records(400)).deduplicate()
    result.export(tmp_path / "review.xlsx")
    rows = read_workbook(tmp_path / "review.xlsx")
    assert len(rows) == len(result) - len(list_groups(result))
    assert {int(row[key]) for row in rows for key in ("id", "match_id")} == {
        row.id for row in result
    }
    probabilities = [row["probability"] for row in rows]
    assert probabilities == sorted(probabilities)
    assert rows[0]["weakest_link"] == probabilities[0]
    assert {row["verdict"] for row in rows} == {None}


@pytest.mark.parametrize("ids", [(2**62 + 1, 2**62 + 2), ("007", "=1+1")])
def test_text_and_ids_are_preserved(db, tmp_path, ids):
    notes = ["=SUM(A1:A9)", "<r>a & b</r>"]
    records = db.records(
        [
            {"id": row_id, "name": "Ann Lee", "note": note}
            for row_id, note in zip(ids, notes, strict=True)
        ],
        fields="name",
    )
    result = records.deduplicate(columns="note")
    workbook_path, csv_path = tmp_path / "review.xlsx", tmp_path / "review.csv"
    result.export(workbook_path)
    (row,) = read_workbook(workbook_path)
    assert [row["match_id"], row["id"], row["right_note"], row["left_note"]] == [
        *map(str, ids),
        *notes,
    ]
    assert "f" not in {cell.data_type for cell in openpyxl.load_workbook(workbook_path).active[2]}
    fill_cells(workbook_path, A2="No")
    assert records.deduplicate(labels=workbook_path) == []

    result.export(csv_path)
    rows = list(csv.DictReader(csv_path.read_text().splitlines()))
    assert rows[0]["left_note"] == "'=SUM(A1:A9)"
    write_csv(csv_path, [rows[0], rows[1] | {"verdict": "no"}])
    assert records.deduplicate(labels=csv_path) == []


def test_verdicts_survive_or_prevent_a_replacement(db, tmp_path):
    path, records = tmp_path / "review.xlsx", db.records(TEN_PEOPLE)
    result = records.deduplicate()
    result.export(path)
    result.export(path)  # it has no verdict yet
    fill_cells(path, A2="no", A3="yes")
    verdicts = {(row["id"], row["match_id"], row["verdict"]) for row in read_workbook(path)}
    content = path.read_bytes()
    with pytest.raises(SqlsimError, match="lose 2 verdicts"):
        result.export(path)
    assert path.read_bytes() == content
    reviewed = records.deduplicate(labels=path)
    assert len(reviewed) == 2
    reviewed.export(path)
    assert {(row["id"], row["match_id"], row["verdict"]) for row in read_workbook(path)} == verdicts
    fill_cells(path, T1="comment", T2="twins")
    with pytest.raises(SqlsimError, match="would lose the column"):
        reviewed.export(path)
    result.export(path, overwrite=True)
    assert {row["verdict"] for row in read_workbook(path)} == {None}
    assert list(tmp_path.iterdir()) == [path]


def test_invalid_destinations(db, tmp_path, monkeypatch):
    source = write_csv(tmp_path / "people.csv", TEN_PEOPLE)
    result = db.records(source).deduplicate()
    monkeypatch.setattr(export, "MAX_WORKBOOK_ROWS", 1)
    for name, message in {
        "people.csv": "is not an export",
        "review.txt": "End its name",
        "absent/review.csv": "no directory",
        "review.xlsx": "Excel sheet holds",
    }.items():
        with pytest.raises(SqlsimError, match=message):
            result.export(tmp_path / name)
    assert list(tmp_path.iterdir()) == [source]


def test_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "people.csv", TEN_PEOPLE)
    write_csv(tmp_path / "feed.csv", [TEN_PEOPLE[5] | {"id": 50}])

    def run_command(command, exit_code=0):
        outcome = CliRunner().invoke(main, command, catch_exceptions=False)
        assert outcome.exit_code == exit_code, outcome.output
        return outcome

    command = "deduplicate people.csv --output review.xlsx"
    report = run_command(command).stderr
    assert report.count("born:date") == 1
    assert "2 groups with 4 rows. The largest has 2." in report
    fill_cells(tmp_path / "review.xlsx", A2="no")
    assert "--overwrite" in run_command(command, 1).stderr
    assert "found 1 group " in run_command(f"{command} --labels review.xlsx").stderr
    first = run_command("link feed.csv people.csv --save-model model.json --format csv").stdout
    assert first.splitlines()[1].startswith("50,")
    assert run_command("link feed.csv people.csv --model model.json --format csv").stdout == first
    run_command("match feed.csv people.csv --text-column surname --keep town --output match.xlsx")
    assert read_workbook(tmp_path / "match.xlsx")[0]["right_town"] == "Leeds"
    run_command("groups people.csv --text-column surname --min-score 0.9 --output groups.xlsx")
    assert read_workbook(tmp_path / "groups.xlsx")[0]["right_surname"] == "Smith"


def test_a_model_replaces_only_another_model(db, tmp_path):
    people, model_path = tmp_path / "people.csv", tmp_path / "model.json"
    pl.DataFrame(TEN_PEOPLE).write_csv(people)
    content = people.read_bytes()
    model = db.records(people).deduplicate().model
    model.save(model_path)
    model.save(model_path)
    with pytest.raises(SqlsimError, match="not a match model"):
        model.save(people)
    result = CliRunner().invoke(main, ["deduplicate", str(people), "--save-model", str(people)])
    assert "not a match model" in result.stderr
    assert people.read_bytes() == content


def test_an_export_keeps_a_column_of_notes_without_verdicts(db, tmp_path):
    path, records = tmp_path / "review.csv", db.records(pl.DataFrame(TEN_PEOPLE))
    result = records.deduplicate()
    result.export(path)
    records.groups(min_score=0.9).export(path)
    result.export(path)
    pl.read_csv(path).with_columns(notes=pl.lit("ask")).write_csv(path)
    with pytest.raises(SqlsimError, match="the column 'notes'"):
        result.export(path)


def test_columns_of_labels_are_not_mistaken_for_one_another(db):
    records = db.records(pl.DataFrame(TEN_PEOPLE))
    with pytest.raises(SqlsimError, match="needs the columns id, match_id and verdict"):
        records.deduplicate(labels={"id": [4], "verdict": [1]})
    expected = records.deduplicate(labels=[(1, 2, "no")])
    assert records.deduplicate(labels={"label": ["no"], "match_id": [2], "id": [1]}) == expected


def test_a_model_refuses_an_unrelated_column(db):
    frame = pl.DataFrame(TEN_PEOPLE)
    model = db.records(frame).deduplicate().model
    with pytest.raises(SqlsimError, match="Name the corresponding columns"):
        db.records(frame.rename({"town": "plan"})).deduplicate(model=model)
