"""Random faults and corrupted input give a result or a clear error, and leave no files behind."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sqlsim
from sqlsim.metrics import SimilarityConfig
from tests import soak
from tests.conftest import CRITICS

pytestmark = pytest.mark.slow


def test_readers_writers_and_a_scheduler_under_random_kills(path):
    counts = soak.run_soak_test(path, seconds=6)
    for counter in ("writer kills", "watcher kills", "reads", "tables seen", "loads"):
        assert counts.get(counter, 0) > 0, counts


def test_a_read_only_directory_serves_reads_and_refuses_writes(engine):
    # Permissions do not apply to root, so the commands run as nobody after all imports.
    script = """if True:
        import os, sys, sqlsim.cli
        from filelock import Timeout  # a lazy import that only a failed lock would resolve
        def run(*arguments):
            try: sqlsim.cli.main(list(arguments))
            except SystemExit as exit: print("exit", exit.code)
        commands = lambda db: [
            ("neighbors", db, "--user", "Toby"), ("status", db), ("info", db),
            ("load", db, sys.argv[3]), ("refresh", db), ("materialize", db, "new", "--of", "users"),
        ]
        for command in commands(sys.argv[1]): run(*command)
        if os.getuid() == 0: os.setuid(65534)
        print("from here", flush=True); print("from here", file=sys.stderr)
        for command in commands(sys.argv[2]): run(*command)
    """
    with tempfile.TemporaryDirectory() as name:
        directory, path = Path(name) / "fixed", Path(name) / f"warm.{engine}"
        with sqlsim.connect(path) as db:
            db.load(CRITICS)
            db.items.materialize("alike")
        directory.mkdir()
        read_only_path, ratings = (Path(shutil.copy(file, directory)) for file in (path, CRITICS))
        before = read_only_path.read_bytes()
        for file, mode in {
            read_only_path: 0o444,
            ratings: 0o444,
            directory: 0o555,
            directory.parent: 0o755,
        }.items():
            file.chmod(mode)
        command = [sys.executable, "-c", script, path, read_only_path, ratings]
        process = subprocess.run(command, capture_output=True, text=True, check=True, cwd=directory)
        output, errors = (
            text.partition("from here")[2] for text in (process.stdout, process.stderr)
        )
        assert [line[-1] for line in output.splitlines() if line.startswith("exit")] == [*"000111"]
        assert errors.lower().count("permission") >= 3, errors
        assert (read_only_path.read_bytes(), set(directory.iterdir())) == (
            before,
            {ratings, read_only_path},
        )
        directory.chmod(0o755)


def test_a_build_respects_a_small_memory_limit_or_raises(tmp_path):
    path = tmp_path / "a.duckdb"
    with sqlsim.connect(path) as db:
        db.load(
            [
                (user, (user * 7 + step**2) % 900, 1 + step % 5)
                for user in range(3000)
                for step in range(30)
            ]
        )
        db.items.materialize("free", "pearson")
    with sqlsim.connect(path, memory_limit="100MB", threads=2) as db:
        db.items.materialize("capped", "pearson")
        assert db.materialized("capped").neighbors(5) == db.materialized("free").neighbors(5)
    with (
        sqlsim.connect(path, memory_limit="2MB") as db,
        pytest.raises(sqlsim.DatabaseError, match="Raise memory_limit"),
    ):
        db.items.materialize("starved", "pearson")
    assert list(tmp_path.iterdir()) == [path]


SAMPLES = {
    ("a.csv", "long"): b'user,item,rating,time\na,"x, y",4.5,2024-01-31\nb,z,3,2024-02-01 10:00\n',
    ("a.dat", "long"): b"1::007::7::1365029107\n2::007::8::1366576639\n",
    (
        "a.json",
        "long",
    ): b'[{"user": 1, "item": "x", "rating": 4}, {"user": 2, "item": "x", "rating": 3}]',
    ("a.txt", "wide"): b"name;Up;Jaws\nAnn;4,5;0\nBob;2;\n",
    ("a.txt", "baskets"): b'milk,tea\n"jam, red"\ntea,jam,milk\n',
}
REPLACEMENTS = [
    b"",
    b'"',
    b",",
    b";",
    b"\t",
    b"::",
    b"\n",
    b"\r",
    b" ",
    b"\x00",
    b"\xff",
    b"\xef\xbb\xbf",
    b"{",
    b"]",
    b"-",
    b"1e999",
    b"sep=",
    b"\\",
]


@settings(max_examples=150)
@given(
    st.sampled_from(sorted(SAMPLES)),
    st.lists(
        st.tuples(st.integers(0, 90), st.integers(0, 9), st.sampled_from(REPLACEMENTS)),
        min_size=1,
        max_size=4,
    ),
)
def test_a_corrupted_file_loads_as_reported_or_stores_nothing(sample, edits):
    (name, layout), data = sample, SAMPLES[sample]
    for offset, length, replacement in edits:
        offset %= len(data) + 1
        data = data[:offset] + replacement + data[offset + length :]
    with (
        tempfile.TemporaryDirectory() as directory,
        sqlsim.connect(Path(directory, "db.sqlite")) as db,
    ):
        Path(directory, name).write_bytes(data)
        try:
            report = db.load(Path(directory, name), layout=layout)
        except sqlsim.SqlsimError:
            assert [file.name for file in Path(directory).iterdir()] == [name]
        else:
            assert db.info().ratings == report.ratings


@given(
    st.sampled_from(["half_life", "since", "until"]), st.text("0123456789.-:+ TZdhw٣", max_size=22)
)
def test_any_text_is_a_time_or_a_clear_error(option, text):
    try:
        scoring = SimilarityConfig.parse({option: text})
    except sqlsim.SqlsimError as error:
        message = str(error)
    else:
        message = option
        assert SimilarityConfig.parse(scoring.to_options()) == scoring
    assert option in message
