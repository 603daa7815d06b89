"""Files of records, as people save them."""

import duckdb
import numpy as np
import openpyxl
import pytest
import sqlalchemy as sa

import sqlsim
from tests.loading.support import (
    get_load_error,
    load_and_fetch,
    open_records,
    read_rows,
    write_file,
)


def get_scores(records, id):
    return [(row.id, round(row.score, 6)) for row in records.neighbors(id)]


def test_a_file_without_a_header_keeps_its_first_row(tmp_path):
    path = write_file(tmp_path, "11.5,3.25,1\n18.25,7.5,1\n11.75,3.5,2\n25.5,9.25,2\n")
    records = open_records(path, numbers=1)
    assert get_scores(records, 1) == [(3, 0.043623), (2, 1.177816), (4, 2.442877)]
    assert "Found no header" in records.notes[0]


def test_a_row_that_contains_the_column_numbers_is_not_a_header(tmp_path):
    path = write_file(tmp_path, "7001,4,2,2,9\n7002,5,2,3,9\n7003,1,8,8,4\n")
    assert get_scores(open_records(path, numbers=[2, 3]), 1) == [(2, 0.588348), (3, 2.759599)]


@pytest.mark.parametrize("header", [None, False])
def test_one_text_on_each_line_is_not_split(tmp_path, header):
    path = write_file(tmp_path, "Ann Lee\nBob Ray\nAcme, Ltd\n")
    assert read_rows(path, text=1, header=header) == [
        (1, "Ann Lee"),
        (2, "Bob Ray"),
        (3, "Acme, Ltd"),
    ]


def test_numbers_may_name_columns(tmp_path):
    assert read_rows(write_file(tmp_path, "id,2,1\n7,5,6\n"), numbers=1) == [(7, "6")]
    assert read_rows(write_file(tmp_path, "2023,2024\n5,6\n"), numbers=2024) == [(1, "6")]
    with pytest.raises(sqlsim.SqlsimError, match="header=True or header=False"):
        read_rows(write_file(tmp_path, "0,1,2\n5,6,7\n"), numbers=1)


@pytest.mark.parametrize(
    "content",
    [
        "Name\nid,name\n1,Ann Lee\n2,Bob\n",
        "Sorted by,name\n\nid,name\n1,Ann Lee\n2,Bob\n",
        "Our staff\n\nname\nAnn Lee\nBob\n",
        ",name\n0,Ann Lee\n1,Bob\n",
        "name,\nAnn Lee,\nBob,\n",
        "name;tags\nAnn Lee;a,b,c\nBob;d,e,f\n",
    ],
)
def test_the_header_is_found_by_its_names(tmp_path, content):
    assert read_rows(write_file(tmp_path, content), text="name") == [(1, "Ann Lee"), (2, "Bob")]


def test_a_totals_row_is_left_out_and_reported(tmp_path):
    path = write_file(tmp_path, "id,height\n1,10\n2,12\n3,30\nTotal,52\n")
    records = open_records(path, numbers="height")
    assert get_scores(records, 1) == [(2, 0.222375), (3, 2.223748)]
    assert records.notes == [f"Left out line 5 of {path} ('Total'), which is not a record."]


@pytest.mark.parametrize(
    "content",
    [
        "id,name,height\n1,a,10\n2,b,12\n3,c,30\n,Grand Total,17\n",
        "id,name,height\n1,a,10\n2,b,12\n3,c,30\n,,52\n",
        "id,height\n1,10\n2,12\n3,30\n\nData of the county office\n",
        "id,height\n1,10\n2,12\nid,height\n3,30\n",
        "name,height\na,10\nb,12\nc,30\nTOTAL:,52\nAverage,17.33\n,\nSource: survey\n",
        "```csv\nname,height\na,10\nb,12\nc,30\n```\n",
        "name,height\nTotal,52\na,10\nb,12\nc,30\n",
        "name,height\na,10\nb,12\nc,30\n,52\n",
        "name,height\na,10\nb,12\nc,30\nTotal of May,52\n",
        "name,height\na,10\nb,12\nNorth Total,22\nc,30\nSouth Total,30\nGrand Total,52\n",
    ],
)
def test_rows_that_are_not_records(tmp_path, content):
    assert read_rows(write_file(tmp_path, content), numbers="height") == [
        (1, "10"),
        (2, "12"),
        (3, "30"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        "id,name,size\n1,BP,10\n2,Shell,12\n3,Total,22\n",
        "name,id,size\nBP,1,10\nShell,2,12\nTotal,3,22\n",
        "name,size\nBP,10\nShell,12\nTotal,15\n",
        "name,size\nAlien,10\nUp,12\nTotal Recall,15\n",
        "name\nBP\nShell\nTotal\n",
        "no,name,size\n1,BP,10\n2,Shell,12\n3,Total,15\n",
        "name,size\nTide,10\nAll,22\nGain,12\n",
        "name,kind,size\nCrest,Mint,10\nOral,Mint,12\nColgate,Total,22\n",
        "name,size\nGood,5\nPoor,1\nAverage,3\n",
    ],
)
def test_a_record_may_be_called_total(tmp_path, content):
    assert [id for id, _ in read_rows(write_file(tmp_path, content), text="name")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("id,name,height\n,,cm\n1,Fern,12\n2,Aloe,13\n", "line 2"),
        ("Plants\n\nname,height\n,(cm)\nFern,12\nAloe,13\n", "line 4"),
        ("name,height\n,-\nFern,12\nAloe,13\n", "line 2"),
        ("id,name\n1,Fern\n\n,Aloe\n", "line 4 has no id"),
    ],
)
def test_a_row_of_units_or_without_an_id_is_named(tmp_path, content, line):
    with pytest.raises(sqlsim.SqlsimError, match=line):
        open_records(write_file(tmp_path, content), text="name")


@pytest.mark.parametrize(
    "content",
    [
        ",name,h\n0,a,1\n1,b,2\n2,c,4\n3,Total,7\n",
        "year,name,h\n2024,a,1\n2024,b,2\n2024,c,4\n2024,Total,7\n",
        "day,name,h\n2024-01-31,a,1\n2024-01-31,b,2\n2024-01-31,c,4\n2024-01-31,Total,7\n",
        "h,name\n1,a\n2,b\n4,c\n7,Total\n",
        "name,h\na,1\nb,2\nc,4\nAll,7\n",
        "name,h\na,1\nb,2\nc,4\nAll,2.3333\n",
        "name,h\na,$1.00\nb,$2.00\nc,$4.00\nTotal,$7.00\n",
        "name;h\na;1,50 €\nb;2,00 €\nc;4,00 €\nTotal;7,50 €\n",
        "name,h\na,10%\nb,20%\nc,70%\nTotal,100%\n",
    ],
)
def test_totals_after_key_columns_or_with_units_are_left_out(tmp_path, content):
    records = open_records(write_file(tmp_path, content), numbers="h")
    assert [row.id for row in records.neighbors(1)] == [2, 3]
    assert [note.partition(" of ")[0] for note in records.notes] == ["Left out line 5"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (",name,h\n0,a,1\n1,b,2\n2,c,4\n3,Total,9\n", "does not hold the sums"),
        ("year,name,h\n2024,a,1\n2024,b,2\n2024,c,4\n2024,Average,9\n", "does not hold the sums"),
        ("id,name,h\n1,a,1\n2,b,2\n3,c,4\n4,Total,7\n", "has an id"),
    ],
)
def test_a_last_record_with_a_summary_label_is_reported(tmp_path, content, reason):
    records = open_records(write_file(tmp_path, content), numbers="h")
    assert [row.id for row in records.neighbors(1)] == [2, 3, 4]
    assert f"as a record, since it {reason}" in records.notes[0]


def test_the_only_unique_candidate_is_the_id(tmp_path):
    path = write_file(tmp_path, "Book Id,Title,ISBN\n31,Salt,11\n32,Moth,0\n33,Fern,0\n")
    assert [id for id, _ in read_rows(path, text="Title")] == [31, 32, 33]
    with pytest.raises(sqlsim.SqlsimError, match="'Book Id' or 'ISBN'"):
        read_rows(write_file(tmp_path, "Book Id,Title,ISBN\n31,Salt,11\n"), text="Title")


def test_several_files_keep_their_own_types_and_column_orders(tmp_path):
    duckdb.sql("SELECT 1 id, 10 size").write_parquet(str(tmp_path / "a.parquet"))
    duckdb.sql("SELECT 10.4::DOUBLE size, '007' id").write_parquet(str(tmp_path / "b.parquet"))
    write_file(tmp_path, "ID,Size\n7,0.5\n", "c.csv")
    assert read_rows(tmp_path, numbers="size") == [("1", "10"), ("007", "10.4"), ("7", "0.5")]


def test_a_numpy_file_is_a_matrix(tmp_path):
    path = tmp_path / "vectors.npy"
    np.save(path, np.array([[1, 0, 0.5], [0.9, 0.1, 0.5], [0, 1, -0.5]]))
    with sqlsim.connect() as db:
        db.load(path, layout="wide")
        scores = [row.score for row in db.users.neighbors(1, "cosine")]
    assert scores == pytest.approx([0.994377, -0.2], abs=1e-6)
    np.save(path, np.array([[1, 2]], dtype=">f2"))
    assert read_rows(path, vector=[1, 2]) == [(1, 1, 2)]
    np.save(path, np.array([[{}]]))
    assert "as a NumPy array" in get_load_error(path, layout="wide")
    np.save(path, np.arange(3))
    assert "shape (3,)" in get_load_error(path, layout="wide")


def test_mostly_blank_columns_are_not_the_user_or_the_item(tmp_path):
    path = write_file(
        tmp_path,
        "Name,Email,Lineitem quantity,Lineitem name,Price,Lineitem sku,Device ID,Payment ID\n"
        "#1,a@x,1,Mat,10,,,p1\n#1,a@x,2,Cup,10,C-1,,\n#2,b@x,1,Mat,10,,,p2\n#2,b@x,1,Bag,15,,,\n",
    )
    expected = [("Cup", 2), ("Mat", 1), ("Bag", 1), ("Mat", 1)]
    assert [row[1:] for row in load_and_fetch(path)] == expected
    assert [row[1:] for row in load_and_fetch(path, user_column="Name")] == expected


@pytest.mark.parametrize("depth", [2_000, 200_000])
@pytest.mark.parametrize("template", ["[%s]", "%s\n{}", "%s"])
def test_deeply_nested_json_is_read_or_refused(tmp_path, template, depth):
    record = '{"user": 1, "item": 2, "extra": ' + "[" * depth + "]" * depth + "}"
    path = write_file(tmp_path, template % record, "deep.json")
    try:
        outcome = load_and_fetch(path)
    except sqlsim.SqlsimError as error:
        outcome = str(error)
    assert outcome in ([(1, 2, 1)], f"Cannot read {path}: its values are nested too deeply.")


@pytest.mark.parametrize("name", ["one.json", "one.jsonl"])
def test_a_json_file_may_hold_one_record(tmp_path, name):
    assert read_rows(write_file(tmp_path, '{"name": "tea"}', name), text="name") == [(1, "tea")]
    with pytest.raises(sqlsim.SqlsimError, match="list of values for each column"):
        open_records({"name": "tea"}, text="name")


def test_the_sheet_with_the_named_columns_is_read(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["order_id", "sku"], [1, "A"]):
        workbook.active.append(row)
    sheet = workbook.create_sheet("Plants")
    for row in (["name", "height"], ["Fern", 10], ["Aloe", 12], ["Total", 22]):
        sheet.append(row)
    workbook.save(path := tmp_path / "plants.xlsx")
    assert read_rows(path, text="name") == [(1, "Fern"), (2, "Aloe")]


def test_the_expression_that_trims_cells_is_not_repeated_for_each_column(tmp_path):
    names = [f"x{number}" for number in range(300)]
    path = write_file(tmp_path, ",".join(names) + "\n" + ",".join([" 1 "] * 300) + "\n")
    statements = []

    def record_statement(connection, cursor, statement, *arguments):
        statements.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", record_statement)
    try:
        assert read_rows(path, numbers=names) == [(1, *["1"] * 300)]
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", record_statement)
    assert 0 < "".join(statements).count("nfc_normalize") < 10


def test_a_totals_row_below_many_records(tmp_path):
    numbers = range(1, 50_001)
    lines = "".join(f"part {number},{number}\n" for number in numbers)
    path = write_file(tmp_path, f"name,size\n{lines}Total,{sum(numbers)}\n")
    assert read_rows(path, numbers="size") == [(number, str(number)) for number in numbers]
