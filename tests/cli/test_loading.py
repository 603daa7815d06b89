"""The commands that load data and labels, and the escaping of user text in the output."""

import csv
import io
import json
import re

import pytest
from click.testing import CliRunner

import sqlsim
from sqlsim.cli import main
from tests.conftest import CRITICS
from tests.loading.support import write_file

pytestmark = pytest.mark.slow

RATINGS = "user,movieId,rating\na,1,4\na,2,4\nb,1,2\nb,3,2\n"
MOVIES = 'movieId,title,genres\n1,"Up, Again",Kids|Fun\n2,Amélie,Fun\n3,Jaws,Sea\n'


def test_load_label_remove_and_info(cli, path, tmp_path):
    result = cli("load", path, write_file(tmp_path, RATINGS), "-", input="c\t1\t5\n")
    assert (result.stdout, result.stderr.split(".")[0]) == (
        "",
        "Loaded 5 ratings of 3 items by 3 users",
    )
    assert (
        "3 labels of items"
        in cli("labels", path, write_file(tmp_path, MOVIES, "movies.csv")).stderr
    )
    rows = json.loads(cli("neighbors", path, "--item", "AME\u0301LIE", "--format", "json").stdout)
    assert [(row["id"], row["label"]) for row in rows] == [(1, "Up, Again")]
    assert "1 rating and 1 label" in cli("remove", path, "--item", "jaws").stderr
    (summary,) = json.loads(cli("info", path, "--format", "json").stdout)
    assert summary["heaviest_items"][0] == {"id": 1, "label": "Up, Again", "ratings": 3}
    assert "Up, Again (3), Amélie (1)" in cli("info", path).stdout
    assert "Up, Again (3), Amélie (1)" in cli("info", path, "--format", "csv").stdout


def test_a_source_takes_the_file_options(cli, tmp_path):
    wide = write_file(tmp_path, "x;1;2\né;1;99\n".encode("cp1252"))
    second_path = write_file(tmp_path, "x;1;2\nb;1;1\n", "more.csv")
    movies = write_file(tmp_path, MOVIES.encode("cp1252"), "movies.csv")
    options = ["--layout", "wide", "--encoding", "cp1252", "--missing", 99, "--header"]
    options += ["--also", second_path, "--labels", movies, "--metric", "jaccard", "--format", "csv"]
    result = cli("neighbors", wide, "--item", "Amélie", *options)
    assert result.stdout == 'id,label,score,overlap\n1,"Up, Again",0.5,1\n'


def test_errors_name_flags(cli, path, tmp_path):
    assert "--layout 'wide'" in cli("info", write_file(tmp_path, "1,2,3,4,5\n"), status=1).stderr
    ambiguous_path = write_file(tmp_path, "user,item,grade\na,b,1\n")
    assert "--rating-column none" in cli("load", path, ambiguous_path, status=1).stderr
    assert "no file" in cli("load", path, CRITICS, "--labels", "absent.csv", status=1).stderr
    assert "comes first" in cli("load", tmp_path / "a.csv", CRITICS, status=2).stderr
    assert "is a database" in cli("info", path, "--layout", "wide", status=2).stderr
    assert not path.exists()


def test_labels(db, tmp_path):
    db.load(write_file(tmp_path, RATINGS))
    assert db.load_labels(write_file(tmp_path, "Name;User-ID\nAnn;a\n;b\n")).of == "users"
    db.load_labels(write_file(tmp_path, "1::Twin::x\n2::Twin::y\n3::Jaws::z\n"))
    assert (db.users.find("ann"), db.items.find("JAWS")) == ("a", 3)
    with pytest.raises(sqlsim.SqlsimError, match="label of"):
        db.items.find("Twin")
    with pytest.raises(sqlsim.SqlsimError, match="two labels"):
        db.load_labels([(1, "One"), (1, "Uno")])
    with pytest.raises(sqlsim.SqlsimError, match="label_column"):
        db.load_labels(write_file(tmp_path, "sku,colour,size\n1,red,S\n"))
    assert "None of them" in str(db.load_labels({9: "Nine"}, replace=True))
    assert db.items.labels([1, 9]) == {9: "Nine"}


def test_user_text_is_escaped_in_every_format(cli, tmp_path):
    names = ["\x1b[31mred", "[bold]b[/bold]", "<img src=x>", "=1+1", "@cmd", "-2+3"]
    path = tmp_path / "text.duckdb"
    with sqlsim.connect(path) as db:
        db.load([(name, "x", 1) for name in ("me", *names)])
        for result in (db.users.neighbors("me"), db.info()):
            assert "\x1b" not in str(result) + result._repr_html_()
        assert "&lt;img src=x&gt;" in db.users.neighbors("me")._repr_html_()

    def run_neighbors(output_format):
        return cli("neighbors", path, "--user", "me", "--format", output_format, color=True).stdout

    assert "\x1b" not in run_neighbors("table")
    assert "[bold]b[/bold]" in run_neighbors("table")
    assert {"'=1+1", "'@cmd", "'-2+3"} < {
        row[0] for row in csv.reader(io.StringIO(run_neighbors("csv")))
    }
    assert {row["id"] for row in json.loads(run_neighbors("json"))} == set(names)
    escape_sequence_path = write_file(tmp_path, "\x1b[2J\nuser,item,rating,\x1b[2J\na,b,1,c\n")
    assert "\x1b" not in cli("info", escape_sequence_path, color=True).output


def test_every_flag_that_a_message_names_is_on_its_command(cli, path, tmp_path):
    ambiguous_contents = [
        "sku,colour,size\n1,red,S\n",
        "1,2,3,4,5\n",
        "user,item,grade\na,b,1\n",
        b"\xe9,1\n",
    ]
    flag_count = 0
    for index, content in enumerate(ambiguous_contents):
        file = write_file(tmp_path, content, f"{index}.csv")
        for command in (
            ["info", file],
            ["info", CRITICS, "--labels", file],
            ["load", path, file],
            ["labels", path, file],
        ):
            message = CliRunner().invoke(main, [*map(str, command)]).stderr
            flags = re.findall(r"(?<!\S)--[a-z-]+", message)
            assert {*flags} <= {*cli(command[0], "--help").stdout.split()}
            assert not re.search(r"\w=", message)  # a Python keyword that has no flag here
            flag_count += len(flags)
    assert flag_count > 10
