"""The -v and -vv flags."""

import click
import pytest
from click.testing import CliRunner

from sqlsim.cli import main
from sqlsim.cli.verbosity import verbose_option
from sqlsim.execution.stages import log_stage, logger

pytestmark = pytest.mark.slow

# Every id and text contains "secret", and every rating contains "7319".
RATINGS = "user,item,rating\n" + "".join(
    f"secret_user{user},secret_item{item},{user + item}.7319\n"
    for user in range(4)
    for item in range(4)
    if user != item
)


@pytest.fixture
def ratings_path(tmp_path):
    path = tmp_path / "ratings.csv"
    path.write_text(RATINGS)
    return path


def test_every_command_has_the_flag(cli):
    for name in main.commands:
        assert "-v, --verbose" in cli(name, "--help").stdout


@click.command()
@verbose_option
def example_command():
    with log_stage("Example stage"):
        logger.debug("Example plan")


@pytest.mark.parametrize(
    ("flags", "expected"), [("", set()), ("-v", {"INFO"}), ("-vv", {"INFO", "DEBUG"})]
)
def test_each_level_adds_records_on_standard_error(flags, expected):
    result = CliRunner().invoke(example_command, flags, catch_exceptions=False)
    assert {"INFO", "DEBUG"} & set(result.stderr.split()) == expected
    assert result.stdout == ""


def test_the_logger_is_restored_after_a_usage_error(cli):
    expected = (logger.level, list(logger.handlers))
    cli("metrics", "-vv", "--format", "unknown", status=2)
    assert (logger.level, logger.handlers) == expected


def test_the_log_has_no_ids_or_values(cli, ratings_path, path, tmp_path):
    names_path = tmp_path / "names.csv"
    names_path.write_text("id,name\nsecret_a,secret tea\nsecret_b,secret teas\n")
    commands = [
        ["load", path, ratings_path],
        ["labels", path, names_path, "--of", "items"],
        ["similarity", path, "--users", "secret_user0", "secret_user1"],
        ["neighbors", path, "--user", "secret_user0", "--exclude", "secret_user1"],
        ["neighbors", path, "--rated", "secret_item0=2.7319"],
        ["materialize", path, "similar", "--of", "items", "--exclude", "secret_item1"],
        ["recommend", path, "--user", "secret_user0", "--using", "similar"],
        ["remove", path, "--user", "secret_user3"],
        ["refresh", path],
        ["match", names_path, names_path, "--text-column", "name"],
    ]
    for command in commands:
        log = cli(*command, "-vv").stderr
        if command[0] == "load":  # its report, which is not a log record, has the rating range
            log = log.partition("Loaded ")[0]
        assert "secret" not in log, command
        assert ".7319" not in log, command
        if command[0] in ("similarity", "neighbors"):
            assert " DEBUG " in log, command
        if command[0] in ("materialize", "match"):
            assert " INFO " in log, command
