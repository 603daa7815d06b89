"""Long tables in files, as people save them."""

import csv
import gzip
import io
import json
from datetime import datetime

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sqlsim
from tests.loading.support import fetch_stored_ratings, get_load_error, load_and_fetch, write_file

pytestmark = pytest.mark.slow

HEADER = "user,item,rating\n"
CLEAN_CSV = f"{HEADER}Ann,1,3.5\nAnn,2,0\nZoé,1,-2\n"
ROWS = [("Ann", 1, 3.5), ("Ann", 2, 0.0), ("Zoé", 1, -2.0)]
HEADERLESS_CSV = CLEAN_CSV.removeprefix(HEADER)
RECORDS = [{"userId": user, "sku": item, "stars": rating} for user, item, rating in ROWS]

EQUIVALENT_FILES = {
    "bom": f"\ufeff{CLEAN_CSV}",
    "mixed line ends": "user,item,rating\r\nAnn,1,3.5\nAnn,2,0\rZoé,1,-2",
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "spaces": ' user , item , rating \n Ann , 1 , 3.5 \n "Ann" ,2,0\t\nZoé\xa0,1,−2\n',
    "blank rows": f"\n{HEADER}\nAnn,1,3.5\n,,\n  \nAnn,2,0\nZoé,1,-2\n\n",
    "title": f"Ratings for May,,\nExported by,Ann\n\n{CLEAN_CSV}",
    "title and no header": f"Ratings for May\n{HEADERLESS_CSV}",
    "sep line": f"sep=|\n{CLEAN_CSV.replace(',', '|')}",
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "other columns": 'Book-Rating,note,ISBN,User-ID\n3.5,a,1,Ann\n0,"b\nc",2,Ann\n-2,,1,Zoé\n',
    "frame index": ",user,item,rating\n0,Ann,1,3.5\n1,Ann,2,0\n2,Zoé,1,-2\n",
    "decomposed accent": CLEAN_CSV.replace("é", "e\u0301"),
    "tabs": HEADERLESS_CSV.replace(",", "\t"),
    "colons": HEADERLESS_CSV.replace(",", "::"),
    "aligned": "user  item rating\n Ann     1    3.5\n Ann     2      0 \n Zoé     1     -2\n",
    "json": json.dumps(RECORDS, indent=1),
    "json lines": "\n".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("form", EQUIVALENT_FILES)
def test_equivalent_files_load_the_same_rows(tmp_path, form):
    assert load_and_fetch(write_file(tmp_path, EQUIVALENT_FILES[form], "RATINGS [1].TXT")) == ROWS


def test_compressed_and_encoded(tmp_path):
    assert (
        load_and_fetch(write_file(tmp_path, gzip.compress(CLEAN_CSV.encode()), "r.CSV.GZ")) == ROWS
    )
    for encoding in ("cp1252", "utf-16"):
        path = write_file(tmp_path, CLEAN_CSV.encode(encoding))
        assert "encoding=" in get_load_error(path)
        assert load_and_fetch(path, encoding=encoding) == ROWS


def test_other_shapes_of_json(tmp_path):
    assert load_and_fetch(write_file(tmp_path, json.dumps({"data": RECORDS}), "a.json")) == ROWS
    assert load_and_fetch(write_file(tmp_path, json.dumps(RECORDS[0]), "a.jsonl")) == ROWS[:1]
    assert load_and_fetch(write_file(tmp_path, '{"a": {"7": 2}}', "a.json")) == [("a", "7", 2)]
    late_rating_jsonl = (
        '{"user": 1, "item": 9007199254740993}\n' * 300 + '{"user": 2, "item": 1, "rating": 4}'
    )
    assert load_and_fetch(write_file(tmp_path, late_rating_jsonl, "a.jsonl")) == [(2, 1, 4)]


def test_parquet_keeps_its_types(tmp_path):
    path = tmp_path / "r.parquet"
    query = "SELECT '7' customer_id, 2.0::DOUBLE sku, 4.5 stars, DATE '2024-01-02' \"date\""
    duckdb.connect().sql(query).write_parquet(str(path))
    assert load_and_fetch(path, include_time=True) == [("7", 2, 4.5, "2024-01-02 00:00:00")]


def test_workbook(tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["About this export"])
    sheet, path = workbook.create_sheet("May"), tmp_path / "r.xlsx"
    for row in (["Ratings"], [], ["user", "item", "rating", "date"]):
        sheet.append(row)
    sheet.append([7, "007", 3.5, datetime(2024, 1, 2, 3, 4)])
    workbook.save(path)
    assert load_and_fetch(path, include_time=True) == [(7, "007", 3.5, "2024-01-02 03:04:00")]
    sheet.append([8, "x", "good"])
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    assert "sheet='May'" in get_load_error(path)
    assert "line 5, column 'rating': 'good'" in get_load_error(path, sheet="May")


def test_several_files_are_loaded_in_order(tmp_path):
    first = write_file(tmp_path, f"{HEADER}1,1,1\n1,2,2\n", "parts/a.csv")
    second = write_file(tmp_path, "item;user;rating\n1;1;5\nx;1;3\n", "parts/b.csv")
    merged = [(1, "1", 5), (1, "2", 2), (1, "x", 3)]
    assert (
        load_and_fetch(tmp_path / "parts" / "*.csv") == load_and_fetch(tmp_path / "parts") == merged
    )
    assert load_and_fetch([second, first])[0] == (1, "1", 1)
    assert "Only one of" in get_load_error([first, write_file(tmp_path, "user,item\n1,1\n")])
    assert (
        load_and_fetch(io.StringIO(CLEAN_CSV))
        == load_and_fetch(io.BytesIO(CLEAN_CSV.encode()))
        == ROWS
    )


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1706702400", {}),
        ("1706702400000", {}),
        ("2024-01-31 12:00", {}),
        ("2024-01-31T14:00:00+02:00", {}),
        ("31/01/2024 12:00", {}),
        ("1/31/24 12:00 PM", {}),
        ("31 January 2024 12:00", {}),
        ("12h 31 01 2024", {"time_format": "%Hh %d %m %Y"}),
    ],
)
def test_times(tmp_path, text, options):
    path = write_file(tmp_path, f"user,item,rating,time\n1,1,1,{text}\n1,2,1,\n")
    rows = load_and_fetch(path, include_time=True, **options)
    assert [row[3] for row in rows] == ["2024-01-31 12:00:00", None]


def test_a_late_date_determines_the_order_of_day_and_month(tmp_path):
    rows = "".join(f"1,{item},1,01/02/2024\n" for item in range(500))
    text = f"user,item,rating,date\n{rows}"
    assert "time_format=" in get_load_error(write_file(tmp_path, text))
    stored_rows = load_and_fetch(write_file(tmp_path, f"{text}2,1,1,13/02/2024"), include_time=True)
    assert stored_rows[0][3] == "2024-02-01 00:00:00"


def test_an_ambiguous_thousands_separator_is_rejected(tmp_path):
    path = write_file(tmp_path, "user;item;rating\n1;1;1.234\n")
    assert "line 2, column 'rating': '1.234' could have decimals or thousands" in get_load_error(
        path
    )
    assert load_and_fetch(path, decimal=",") == [(1, 1, 1234)]
    assert load_and_fetch(path, decimal=".") == [(1, 1, 1.234)]
    assert "decimal=" in get_load_error(write_file(tmp_path, f'{HEADER}1,1,"1,234"\n'))
    path = write_file(tmp_path, "user;item;rating\n1;1;1,234\n1;2;0,5\n1;3;1 234,5\n")
    assert [row[2] for row in load_and_fetch(path)] == [1.234, 0.5, 1234.5]


def test_blank_ratings_are_counted(tmp_path):
    path = write_file(
        tmp_path, f"{HEADER}1,1,4\n1,2,\n1,3,N/A\n,,\n1,4,99.0\n1,5,?\nx,1,NaN\n1,1,5\n"
    )
    with sqlsim.connect() as db:
        report = db.load(path, missing=[99, "?"])
        assert fetch_stored_ratings(db) == [(1, 1, 5)]
    assert str(report).splitlines() == [
        "Loaded 1 rating of 1 item by 1 user.",
        "Columns: user = 'user' (1), item = 'item' (1), rating = 'rating' (4).",
        "Skipped 5 blank ratings.",
        "Merged 1 repeat (last).",
    ]


MESSAGE_BY_INVALID_FILE = {
    f'Title\n{HEADER}"a\nb",1,1\n\na,2,good\n': "ratings.csv, line 6, column 'rating': 'good'",
    f"{HEADER}a,1,inf\n": "line 2, column 'rating': 'inf'",
    f"{HEADER}a,1,1e151\n": "'1e151' is not a rating",
    f"{HEADER}a,1,4_5\n": "'4_5' is not a rating",
    f"{HEADER} ,1,1\n": "has both a user and an item",
    f"{HEADER}#REF!,1,1\n": "line 2, column 'user': '#REF!'",
    f"{CLEAN_CSV}Total,3,1.5\n": "line 5, column 'user': 'Total' holds totals",
    f"{HEADER}a,1,1\na,2,3,5\n": "line 3: this line has more cells",
    f'{HEADER}a,1,1\na,"2,3\nb,1,1\n': "line 3: a quote is left open",
    f'{HEADER}5" disk,1,1\na,2,"3\nb,1,1\n': "line 3: a quote is left",
    f'{HEADER}a,1,"1\na,2,"3\nb,1,1\n': "line 2: a quote is left open",
    f"{HEADER}{'x' * 1001},1,1\n": "limit of 1,000 characters",
    "user,item,rating,date\na,1,1,soon\n": "line 2, column 'date': 'soon' is not a time",
    "user,item,rating,date\na,1,1,45000\n": "day number",
    '{"user": 1, "item": 1, "rating": 1}\n\n{"user": 1, "item": 2, "rating": "x"}': "line 3",
    "user,item,grade\na,1,4\n": "Is 'grade' the rating",
    "user,item,liked\na,1,false\n": "Is 'liked' the rating",
    "user_id,customer_id,item\n1,2,3\n": "'user_id' or 'customer_id'. Choose with user_column",
    "who,what,mark\na,b,1\n": "Its columns are: 'who', 'what', 'mark'. Name it with user_column",
    "1,2,1700000000\n": "ratings or times",
    "user,Up,Jaws\nAnn,1,2\n": "layout='wide'",
    "src,dst\n1,2\n": "Its columns are: 'src', 'dst'",
    "1.5,2,3\n": "If it is a matrix",
    "1,2,3,4,5\n": "layout='wide'",
    "milk,eggs,tea\nmilk\ntea,eggs,jam\n": "layout='baskets'",
    "1 2\n3 4 5\n2 6 7 8\n": "layout='baskets'",
    HEADER: "Found no ratings",
    "": "is empty",
}


@pytest.mark.parametrize("text", MESSAGE_BY_INVALID_FILE, ids=MESSAGE_BY_INVALID_FILE.values())
def test_bad_files_name_the_cause(tmp_path, text):
    assert MESSAGE_BY_INVALID_FILE[text] in get_load_error(write_file(tmp_path, text))


@pytest.mark.parametrize("name", ["r.parquet", "r.xlsx", "r.csv.gz", "r.json", "r.jsonl"])
def test_corrupt_files_are_named_in_the_error(tmp_path, name):
    assert name in get_load_error(write_file(tmp_path, '{"user": 1}\n{"user": ', name))


def test_line_length_and_column_count_limits(tmp_path):
    assert "2,000,000 bytes" in get_load_error(write_file(tmp_path, CLEAN_CSV + "x" * 4_000_000))
    wide = write_file(tmp_path, "a" + ",b" * 10_000 + "\nx" + ",1" * 10_000)
    assert "limit is 10,000" in get_load_error(wide, layout="wide")


def test_named_and_numbered_columns(tmp_path):
    path = write_file(tmp_path, "who,what,mark\na,b,4\n")
    names = {"user_column": "WHO", "item_column": "what"}
    assert load_and_fetch(path, **names, rating_column="mark") == [("a", "b", 4)]
    assert load_and_fetch(path, **names, rating_column=None) == [("a", "b", 1)]
    assert load_and_fetch(write_file(tmp_path, "b,a,4\n"), user_column=2) == [("a", "b", 4)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layuot": "wide"}, "Did you mean 'layout'"),
        ({"layout": "tall"}, "Unknown layout"),
        ({"duplicates": "first"}, "Unknown duplicates policy"),
        ({"encoding": "rot13"}, "Unknown encoding"),
        ({"replace": "no"}, "True or False"),
        ({"rows": "items"}, "layout='wide'"),
        ({"user_column": "usr"}, "Did you mean 'user'"),
    ],
)
def test_bad_options(tmp_path, options, message):
    assert message in get_load_error(write_file(tmp_path, CLEAN_CSV), **options)


def test_a_missing_file_suggests_another(tmp_path):
    write_file(tmp_path, CLEAN_CSV)
    assert "Did you mean 'ratings.csv'" in get_load_error(tmp_path / "rating.csv")


ids = st.text("ab7 ,;\"'|é\n-", min_size=1, max_size=5).map(str.strip).filter(bool)
ratings = st.floats(-1e9, 1e9).map(lambda value: round(value, 2))


@settings(max_examples=25)
@given(st.dictionaries(st.tuples(ids, ids), ratings, min_size=1), st.sampled_from(",;\t|"))
def test_csv_round_trip(pairs, separator):
    rows, text = [(*pair, rating) for pair, rating in pairs.items()], io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("user", "item", "rating"), *rows])
    text.seek(0)
    assert sorted(
        (str(user), str(item), rating) for user, item, rating in load_and_fetch(text)
    ) == sorted(rows)


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("critics.csv", {}, (35, 7, 6)),
        ("movielens-small/ratings.csv", {}, (100_004, 671, 9_066)),
        ("movietweetings/ratings.dat", {}, (100_000, 16_554, 10_506)),
        ("jester/ratings.parquet", {}, (1_810_455, 24_983, 100)),
        ("jester/wide.csv.gz", {"layout": "wide", "missing": 99}, (1_810_455, 24_983, 100)),
        ("groceries/groceries.csv", {"layout": "baskets"}, (43_367, 9_835, 169)),
    ],
)
def test_public_datasets(shared_data, name, options, counts):
    with sqlsim.connect() as db:
        db.load(shared_data / name, **options)
        info = db.info()
        assert info[:3] == counts
        if "jester" in name:
            assert info.constant_users == 4
        if "movietweetings" in name:
            db.load_labels(shared_data / "movietweetings/movies.dat")
            assert db.items.find("A Few Good Men (1992)") == "0104257"


def test_years_are_not_seconds(path, db):
    path.with_name("a.csv").write_text("user,item,rating,date\na,x,1,2019\nb,x,2,2020\n")
    db.load(path.with_name("a.csv"))
    assert db.items.similarity("x", "x", "dot", since="2020-01-01") == 4
