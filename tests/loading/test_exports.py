"""Files as shops, research projects and data tools write them."""

import gzip
import zipfile
from compression import bz2, lzma, zstd
from math import nan

import duckdb
import numpy as np
import pandas as pd
import pytest

import sqlsim
from tests.loading.support import fetch_stored_ratings, get_load_error, load_and_fetch, write_file

pytestmark = pytest.mark.slow

ROWS = [(1, 10, 4), (1, 20, 2), (2, 10, 5)]
BODY = "1,10,4\n1,20,2\n2,10,5\n"
CLEAN_CSV = f"user,item,rating\n{BODY}"


@pytest.mark.parametrize(
    "header",
    [
        "user_id:token,item_id:token,rating:float",
        "Member_number,itemDescription,Stars",
        "user_id,anime_id,rating",
        "player_id,game-title,my_score",
        "Invoice No.,Product Code,Rating",
        "reviewerID,parent_asin,overall",
    ],
)
def test_columns_are_detected_from_words_in_their_names(tmp_path, header):
    assert load_and_fetch(write_file(tmp_path, f"{header}\n{BODY}")) == ROWS


def test_an_id_column_is_preferred_to_a_title():
    reviews = [
        {"rating": rating, "title": "Good", "parent_asin": item, "user_id": user}
        for user, item, rating in ROWS
    ]
    assert load_and_fetch(reviews) == ROWS


def test_an_existing_table_uses_the_same_column_detection():
    connection = duckdb.connect()
    connection.sql("CREATE TABLE seen AS FROM (VALUES (1, 9), (2, 9)) t(Member_number, anime_id)")
    assert sqlsim.connect(connection, table="seen").users.similarity(1, 2, metric="jaccard") == 1


def test_the_report_shows_a_value_of_each_role(tmp_path):
    report = sqlsim.connect().load(write_file(tmp_path, "Up,Ann,4\nJaws,Ann,2\n"))
    assert "user = '1' (Up), item = '2' (Ann)" in str(report)


@pytest.mark.parametrize("text", ["who,what,mark\na,x,1\na,y,2\nb,x,3\n", f"a,b,c\n{BODY}"])
def test_no_other_layout_is_suggested_for_a_long_table(tmp_path, text):
    assert "layout=" not in get_load_error(write_file(tmp_path, text))


@pytest.mark.parametrize("layout", ["wide", "baskets"])
def test_a_layout_that_the_rows_contradict_is_refused(tmp_path, layout):
    assert "layout='long'" in get_load_error(write_file(tmp_path, CLEAN_CSV), layout=layout)


def test_rows_without_ids_are_skipped_and_float_ids_become_integers(tmp_path):
    text = "CustomerID,StockCode,Quantity\n15001.0,A,2\n,A,1\n15001.0,A,4\n15002.0,A,1\nTotal,,8\n"
    with sqlsim.connect() as db:
        report = db.load(write_file(tmp_path, text), duplicates="sum")
        assert fetch_stored_ratings(db) == [(15001, "A", 6), (15002, "A", 1)]
        assert db.users.neighbors("15001.0")[0].id == db.users.neighbors(15001)[0].id == 15002
    assert "Skipped 2 rows without a user or an item." in str(report)


def test_a_zero_fraction_is_kept_where_it_distinguishes_ids(tmp_path):
    header = "user,item,rating\n"
    assert [
        row[0] for row in load_and_fetch(write_file(tmp_path, f"{header}1.0,a,1\n1.5,a,1\n"))
    ] == [
        "1.0",
        "1.5",
    ]
    with sqlsim.connect() as db:
        db.load([("1.0", "a", 1)])
        db.load(write_file(tmp_path, f"{header}1.0,b,2\n"))
        assert fetch_stored_ratings(db) == [("1.0", "a", 1), ("1.0", "b", 2)]


def test_a_no_break_space_is_a_space(tmp_path):
    path = write_file(tmp_path, "user,item,rating\nAnn Lee,Up,5\nAnn\N{NO-BREAK SPACE}Lee,Jaws,3\n")
    assert {row[0] for row in load_and_fetch(path)} == {"Ann Lee"}


def test_a_long_field(tmp_path):
    path = write_file(tmp_path, f'user,item,rating,text\n1,10,4,"{"x " * 100_000}"\n')
    assert load_and_fetch(path) == ROWS[:1]


BASKET_ROWS = [(1, "jam", 1), (1, "tea", 1), (2, "tea", 1)]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1,tea,jam\n2,tea\n", {}),
        (",0,1\n1,tea,jam\n2,tea,\n", {}),
        ("1 tea jam\n2 tea\n", {"user_column": 1, "separator": " "}),
        ("tea,jam,NaN\ntea,,\n", {}),
        ("V1,V2\ntea,jam\ntea,NA\n", {}),
        ("0,1\ntea,jam\ntea,\n", {}),
        ("TID,Items\n1,tea,jam\n2,tea\n", {}),
        ('order_id,products\n1,"tea, jam"\n2,tea\n', {}),
        ("id,tea,jam\n1,x,x\n2,x,\n", {}),
        ("tea,jam\nTrue,True\nTrue,False\n", {}),
        ("id,tea,jam\n1,1,1\n2,1,0\n", {}),
    ],
)
def test_baskets(tmp_path, text, options):
    assert load_and_fetch(write_file(tmp_path, text), layout="baskets", **options) == BASKET_ROWS


def test_baskets_whose_first_number_may_be_an_id(tmp_path):
    path = write_file(tmp_path, "".join(f"{100 + number} 7 {number}\n" for number in range(5)))
    assert "user_column=1" in get_load_error(path, layout="baskets")
    assert load_and_fetch(path, layout="baskets", user_column=1)[0] == (100, 0, 1)
    assert len(load_and_fetch(path, layout="baskets", user_column=None)) == 15


def test_baskets_from_python():
    padded = [["tea", "jam", nan], ["tea", nan, None]]
    one_hot = pd.DataFrame({"tea": [True, True], "jam": [True, False]})
    list_series = pd.Series([["tea", "jam"], ["tea"]])
    series_by_order = list_series.set_axis(pd.Index([1, 2], name="order_id")).rename("item")
    for data in (padded, pd.DataFrame(padded), one_hot, list_series, series_by_order):
        assert load_and_fetch(data, layout="baskets") == BASKET_ROWS
    assert load_and_fetch(one_hot, layout="wide") == BASKET_ROWS


def test_basket_sizes_and_zero_flags_are_not_items(tmp_path):
    path = write_file(tmp_path, "Item(s),Item 1,Item 2\n2,tea,jam\n1,tea,\n1,jam,\n")
    assert load_and_fetch(path, layout="baskets") == [*BASKET_ROWS, (3, "jam", 1)]
    assert load_and_fetch(np.array([[1, 0, 1], [0, 1, 0]]), layout="baskets") == [
        (1, 1, 1),
        (1, 3, 1),
        (2, 2, 1),
    ]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1005,milk,tea\n1002,milk\n1009,jam\n", {"layout": "baskets"}, "user_column=1"),
        ("who,sex,milk,tea\nAnn,F,1,0\nBob,M,1,1\n", {"layout": "baskets"}, "layout='wide'"),
        ("milk,jam,tea\n2,0,1\n0,1,0\n1,1,0\n", {"layout": "baskets"}, "ids or ratings"),
        ("1:\n9,4,2005-03-01\n", {"layout": "baskets"}, "layout='long'"),
        ("id,text\n1,a cat\n", {"layout": "documents"}, "is a table"),
        ("Email,seller_id,product_id,rating\na@b,1,2,3\n", {}, "'seller_id' or 'Email'"),
        ("u\tx\tabba\t21\nu\ty\tblur\t3\n", {"user_column": 1, "item_column": 2}, "rating_column"),
    ],
)
def test_ambiguous_input_raises_with_a_hint(tmp_path, text, options, message):
    assert message in get_load_error(write_file(tmp_path, text), **options)


def test_a_shop_export(tmp_path):
    text = "order_id,line_item_id,title,recommended,created_at\n"
    text += "1,901,Mug,False,2024-01-02 10:00:00 -0500\n"
    rows = load_and_fetch(
        write_file(tmp_path, text), rating_column="recommended", include_time=True
    )
    assert rows == [(1, "Mug", 0, "2024-01-02 15:00:00")]


def test_a_pivot_table(tmp_path):
    pivot = pd.DataFrame(ROWS, columns=["userId", "movieId", "rating"]).pivot(
        index="userId", columns="movieId"
    )
    path = write_file(tmp_path, "movieId,10,20\nuserId,,\n1,4,2\n2,5,\n")
    assert load_and_fetch(pivot, layout="wide") == load_and_fetch(path, layout="wide") == ROWS


def test_partitions_of_text_files(tmp_path):
    rows = duckdb.sql(f'FROM (VALUES {str(ROWS)[1:-1]}) t("user", item, rating)')
    rows.write_csv(str(tmp_path / "out"), partition_by=["rating"])
    assert load_and_fetch(tmp_path / "out") == ROWS


def test_an_array_needs_a_layout():
    array = np.array([[5, 3, 0], [4, 1, 1]])
    assert all(layout in get_load_error(array) for layout in ("'wide'", "'long'"))
    assert load_and_fetch(array, layout="long") == [(4, 1, 1), (5, 3, 0)]
    assert [row[2] for row in load_and_fetch(array, layout="wide")] == [5, 3, 0, 4, 1, 1]
    assert len(load_and_fetch(np.ma.masked_equal(array, 0), layout="wide")) == 5


def test_a_dict_of_vectors():
    rows = load_and_fetch({"a": [1, 2], "b": [2, 4]}, layout="wide")
    assert rows == [("a", 1, 1), ("a", 2, 2), ("b", 1, 2), ("b", 2, 4)]


def test_a_zero_filled_matrix_keeps_its_distances_and_explains_its_empty_list(tmp_path):
    path = write_file(tmp_path, "user,Up,Jaws,Big\nAnn,3,0,1\nBob,0,4,1\n")
    with sqlsim.connect() as db:
        assert "missing=0" in str(db.load(path, layout="wide"))
        assert db.users.similarity("Ann", "Bob", metric="euclidean_distance") == 5
        with pytest.raises(sqlsim.SqlsimError, match="missing=0"):
            db.recommend("Ann")


def test_matrix_market(tmp_path):
    header = "%%MatrixMarket matrix coordinate real general\n% a comment\n2 20 3\n"
    assert load_and_fetch(write_file(tmp_path, header + BODY.replace(",", " "), "r.mtx")) == ROWS
    assert "r.mtx" in get_load_error(write_file(tmp_path, header + "1 10 4\n", "r.mtx"))


def test_the_netflix_prize_layout(tmp_path):
    text = "10:\n1,4,2005-03-01\n2,5,2005-03-02\n20:\n1,2,2005-03-03\n"
    assert load_and_fetch(write_file(tmp_path, text, "all.txt")) == ROWS
    assert "line 5" in get_load_error(write_file(tmp_path, text.replace("1,2,", "1,x,"), "all.txt"))


@pytest.mark.parametrize("compression", {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}.items())
def test_compressed_files(tmp_path, compression):
    suffix, module = compression
    name, compressed = f"r.csv.{suffix}", module.compress(CLEAN_CSV.encode())
    assert load_and_fetch(write_file(tmp_path, compressed, name)) == ROWS
    assert name in get_load_error(write_file(tmp_path, compressed[:-9], name))


def test_archives(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        archive.writestr("ml/ratings.csv", CLEAN_CSV)
        archive.writestr("ml/README.txt", "Thank you for downloading.")
        archive.writestr("__MACOSX/ml/._ratings.csv", b"\0\5")
    assert load_and_fetch(path) == load_and_fetch(path / "ratings.csv") == ROWS
    assert "'ml/ratings.csv'" in get_load_error(path / "movies.csv")


def test_a_decompression_bomb_is_rejected(tmp_path):
    block = b"1,10,4\n" * 3_000_000
    compressed = zstd.compress(b"user,item,rating\n") + zstd.compress(block) * 1000
    assert "unpacks to more than the limit" in get_load_error(
        write_file(tmp_path, compressed, "r.csv.zst")
    )


def test_a_partitioned_spark_directory(tmp_path):
    directory = tmp_path / "user=9" / "out"
    directory.parent.mkdir()
    rows = duckdb.sql(f'FROM (VALUES {str(ROWS)[1:-1]}) t("user", item, rating)')
    rows.write_parquet(str(directory), partition_by=["rating"])
    for auxiliary_name in ("_SUCCESS", "_common_metadata", "_temporary/part.parquet"):
        write_file(directory, b"PAR1", auxiliary_name)
    assert load_and_fetch(directory) == ROWS
    assert load_and_fetch(directory / "rating=4") == [(1, 10, 1)]
    rows.write_parquet(str(directory / "rating=4" / "data_0.parquet"))
    assert load_and_fetch(directory / "rating=4" / ".." / "rating=4" / "*.parquet") == ROWS
