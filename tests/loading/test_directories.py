"""Which files of a directory or an archive are read."""

import gzip
import zipfile

import duckdb
import pytest

import sqlsim
from tests.loading.support import get_load_error, load_and_fetch, write_file

HEADER = "user,item,rating\n"


def write_archive(directory, *names):
    """The rating in each member is its position in `names`."""
    with zipfile.ZipFile(path := directory / "x.zip", "w") as archive:
        for position, name in enumerate(names):
            archive.writestr(name, f"{HEADER}1,1,{position}\n")
    return path


@pytest.mark.parametrize("prefix", ["", "export/"])
@pytest.mark.parametrize("pattern", ["ratings.csv", "*.csv"])
def test_a_path_in_an_archive_does_not_match_subdirectories(tmp_path, prefix, pattern):
    archive = write_archive(tmp_path, f"{prefix}ratings.csv", f"{prefix}saved/ratings.csv")
    assert load_and_fetch(archive / pattern) == [(1, 1, 0)]
    assert (
        load_and_fetch(archive / "saved") == load_and_fetch(archive / "**" / pattern) == [(1, 1, 1)]
    )


def test_an_ambiguous_path_in_an_archive_is_refused(tmp_path):
    archive = write_archive(tmp_path, "new/ratings.csv", "old/ratings.csv")
    assert "'new/ratings.csv' or 'old/ratings.csv'" in get_load_error(archive / "ratings.csv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.csv._COPYING_", f"{HEADER}1,1,9\n"),
        ("a.csv.bak", f"{HEADER}1,1,9\n"),
        ("_spark_metadata/0", "v1\n{}"),
        ("~$a.xlsx", b"\x05\0"),
        ("Thumbs.db", b"\0"),
        ("0.csv", ""),
        ("0.csv", HEADER),
        ("b.parquet", ""),
        ("b.json", "[]\n"),
        ("b.csv.gz", gzip.compress(b"", mtime=0)),
    ],
)
def test_files_without_data_are_skipped(tmp_path, name, content):
    write_file(tmp_path, f"{HEADER}1,1,4\n", "a.csv")
    write_file(tmp_path, content, name)
    assert load_and_fetch(tmp_path) == [(1, 1, 4)]


def test_parquet_needs_no_extension(tmp_path):
    duckdb.sql('SELECT 1 "user", 2 item, 3 rating').write_parquet(str(tmp_path / "000000_0"))
    assert load_and_fetch(tmp_path) == [(1, 2, 3)]


def test_a_pattern_below_a_directory_with_brackets(tmp_path):
    write_file(tmp_path, f"{HEADER}1,1,4\n", "data [1]/a.csv")
    assert load_and_fetch(tmp_path / "data [1]" / "*.csv") == [(1, 1, 4)]


def test_a_list_of_files_is_read_again_after_a_change(tmp_path):
    paths = [write_file(tmp_path, "name\ntea\n", name) for name in ("a.csv", "b.csv")]
    records = sqlsim.connect().records(paths, text="name")
    paths[1].write_text("name\ngreen tea\n")
    assert records.neighbors(text="green")[0].id == 2
