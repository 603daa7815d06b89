"""The commands that compare, and the behaviour that all commands share."""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import CRITICS, execute_on_driver
from tests.helpers import to_approximate_rows

pytestmark = pytest.mark.slow


def test_help_imports_no_engine():
    script = (
        "import sys; from sqlsim.cli import main\n"
        "for name in ['', *main.commands]: main([*name.split(), '--help'], standalone_mode=False)\n"
        "print({'duckdb', 'sqlalchemy', 'sqlite3', 'alembic'} & set(sys.modules), file=sys.stderr)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert process.stderr == "set()\n"


def test_a_query_imports_no_optional_library_and_no_alembic(critics, path):
    critics.close()
    script = (
        "import sys, sqlsim; sqlsim.connect(sys.argv[1]).users.neighbors('Toby')\n"
        "print({'alembic', 'numpy', 'pandas', 'pyarrow', 'rich', 'psycopg'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "set()\n"


def test_output_is_utf8_in_any_locale(db, path):
    db.load([("Zoë", "tea", 1), ("Ann", "tea", 1)])
    db.close()
    command = [sys.executable, "-m", "sqlsim", "neighbors", path, "--user", "Ann"]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "Zoë".encode() in subprocess.check_output([*command, "--format", "csv"], env=env)


def test_output_formats(cli):
    arguments = ("similarity", CRITICS, "--users", "Toby", "Lisa Rose", "--metric", "jaccard")
    assert cli(*arguments).stdout.splitlines()[2].split() == ["Toby", "Lisa", "Rose", "0.5", "3"]
    assert (
        cli(*arguments, "--format", "csv").stdout
        == "id,other_id,score,overlap\nToby,Lisa Rose,0.5,3\n"
    )
    row = {"id": "Toby", "other_id": "Lisa Rose", "score": 0.5, "overlap": 3}
    assert json.loads(cli(*arguments, "--format", "json").stdout) == [row]


@pytest.mark.parametrize(
    "arguments",
    [
        [
            "similarity",
            "--items",
            "Just My Luck",
            "You, Me and Dupree",
            "--metric",
            "minkowski_distance",
            "--p",
            3,
        ],
        ["neighbors", "--user", "Toby", "--shrinkage", 2, "--exclude", "Jack Matthews", "-k", 2],
        [
            "neighbors",
            "--user",
            "Toby",
            "--user",
            "Lisa Rose",
            "--metric",
            "tversky",
            "--parameter",
            "alpha=2",
        ],
        [
            "neighbors",
            "--rated",
            "Just My Luck=3",
            "--rated",
            "Superman Returns=5",
            "--metric",
            "msd",
        ],
        ["neighbors", "--basket", "Just My Luck", "--among", "Toby", "--among", "Lisa Rose"],
    ],
)
def test_printed_sql_gives_the_printed_scores(critics, path, cli, arguments):
    command, *options = arguments
    rows = json.loads(cli(command, path, *options, "--format", "json").stdout)
    sql_rows = execute_on_driver(path, cli(command, path, *options, "--sql").stdout)
    assert rows
    assert [row[-2] for row in sql_rows] == pytest.approx([row["score"] for row in rows])


def test_an_existing_table_is_read_in_place(path, cli):
    execute_on_driver(
        path, "CREATE TABLE t (a INT, b INT, c INT)", "INSERT INTO t VALUES (1, 5, 3), (2, 5, 4)"
    )
    arguments = [
        "neighbors",
        path,
        "--user",
        1,
        "--metric",
        "dot",
        "--format",
        "csv",
        "--table",
        "t",
    ]
    assert "with --user-column" in cli(*arguments, status=1).stderr
    arguments += ["--user-column", "a", "--item-column", "b"]
    assert "--rating-column none" in cli(*arguments, status=1).stderr
    assert cli(*arguments, "--rating-column", "c").stdout.splitlines()[1] == "2,12.0,1"
    assert cli(*arguments, "--rating-column", "none").stdout.splitlines()[1] == "2,1.0,1"


def test_low_overlap_prints_a_warning(cli):
    arguments = ("neighbors", CRITICS, "--metric", "cosine")
    low_overlap_arguments = (*arguments, "--basket", "Just My Luck")
    assert "--shrinkage" in cli(*low_overlap_arguments).stderr
    assert "--shrinkage" not in cli(*low_overlap_arguments, "--shrinkage", 5).stderr
    assert "--shrinkage" not in cli(*arguments, "--user", "Lisa Rose").stderr


def test_metrics_lists_formulas(cli):
    metrics = {row["name"]: row for row in json.loads(cli("metrics", "--format", "json").stdout)}
    assert (metrics["dice"]["formula"], metrics["tversky"]["parameters"]) == (
        "2n / (a + b)",
        "alpha=1 beta=1",
    )


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--user", "min_overlap"], 1, "Unknown user 'min_overlap'"),
        (["--user", "Toby", "--metric", "person"], 1, "Did you mean 'pearson'"),
        (["--user", "Toby", "-k", "0"], 1, "k must be a whole number"),
        (["--user", "Toby", "--min-overlap", "-1"], 1, "--min-overlap must be"),
        (["--user", "Toby", "--table", "nope"], 1, "no table or view 'nope'"),
        (["--user", "Toby", "--shrink", "1"], 2, "No such option"),
        (["--user", "Toby", "--item", "x"], 2, "Pass one of"),
        (["--rated", "Just My Luck"], 2, "ID=RATING"),
    ],
)
def test_an_error_is_one_message_and_changes_nothing(critics, path, cli, options, status, message):
    critics.close()
    before = path.read_bytes()
    result = cli("neighbors", path, *options, status=status)
    assert (message in result.stderr, result.stdout) == (True, "")
    assert path.read_bytes() == before


def test_csv_quotes_line_ends_and_tabs(db, path, cli):
    db.load([("a", 1, 1), ("two\nlines\t", 1, 1)])
    output = cli("neighbors", path, "--user", "a", "--format", "csv").stdout
    assert output == 'id,score,overlap\n"two\nlines\t",1.0,1\n'


@pytest.mark.parametrize(
    "secret", ["postgresql:/me:s3cret@localhost/db", "host=localhost password=s3cret dbname=db"]
)
def test_a_misplaced_connection_string_is_redacted(cli, tmp_path, monkeypatch, secret):
    monkeypatch.chdir(tmp_path)
    output = [
        cli("load", secret, CRITICS, status=1).stderr,
        cli("load", "a.duckdb", secret.replace(":/", "://"), status=1).stderr,
        cli("metrics", secret, status=2).stderr,
    ]
    assert ("s3cret" in "".join(output), list(tmp_path.iterdir())) == (False, [])


def test_pairs_to_predict_accept_other_headers_separators_and_spaces(cli):
    def run_predict(text, status=0):
        return cli("predict", CRITICS, "--pairs", "-", input=text, status=status)

    expected = run_predict("user_id,item_id\nToby,Just My Luck\n").stdout
    assert run_predict("movieId; User\n\nJust My Luck ; Toby\n").stdout == expected
    assert "Line 2" in run_predict("user_id,item_id\nToby\n", 2).stderr
    assert "unknown" in run_predict("user_id,item_id\nToby,Jaws\n").stderr
    profile = ["--rated", "Superman Returns=4", "--item", "Just My Luck", "--metric", "cosine"]
    assert (
        json.loads(cli("predict", CRITICS, *profile, "--format", "json").stdout)[0]["support"] == 1
    )


def test_a_stored_list_and_all_neighbours(cli, path):
    cli("load", path, CRITICS)
    cli("materialize", path, "t", "--of", "users", "-k", "all")
    arguments = ("neighbors", path, "--user", "Toby", "--format", "csv")
    live_output = cli(*arguments, "-k", "all").stdout
    assert (len(live_output.splitlines()), cli(*arguments, "--using", "t").stdout) == (
        7,
        live_output,
    )
    assert "Pass --user" in cli("neighbors", path, "--item", "x", "--using", "t", status=2).stderr
    assert "is stored" in cli(*arguments, "--using", "t", "--metric", "dice", status=2).stderr


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("neighbors fi", "file,fi"),
        ("export x t fi", "file,fi"),
        ("load x --labels fi", "file,fi"),
        ("load x --layout doc", "plain,documents"),
        ("evaluate x --metric tv", "plain,tversky"),
    ],
)
def test_completion(cli, command_line, expected):
    completion_variables = {
        "COMP_WORDS": f"sqlsim {command_line}",
        "COMP_CWORD": str(len(command_line.split())),
    }
    env = {"_SQLSIM_COMPLETE": "bash_complete", **completion_variables}
    assert cli(env=env, prog_name="sqlsim").stdout.split() == [expected]


def test_a_filter_that_names_no_id_prints_a_warning(cli):
    arguments = ["neighbors", CRITICS, "--user", "Toby", "--exclude"]
    assert "not a query" in cli(*arguments, "select name from staff", status=2).stderr
    assert "--exclude 'With Honors' matches no id" in cli(*arguments, "With Honors").stderr


def test_every_list_as_rows_and_as_sql(cli, critics, path):
    expected = to_approximate_rows(critics.items.neighbors_many(None, k=2))
    critics.close()
    arguments = ["neighbors", path, "--all", "--of", "items", "-k", 2]
    output = json.loads(cli(*arguments, "--format", "json").stdout)
    assert len(expected) == 12
    assert [tuple(row.values()) for row in output] == expected
    assert execute_on_driver(path, cli(*arguments, "--sql").stdout) == expected
    assert "needs --of" in cli(*arguments[:3], status=2).stderr
