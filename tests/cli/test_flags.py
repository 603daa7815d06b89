"""The flags and the reference text that are derived from the option declarations."""

from typing import Annotated, Literal, TypedDict

import click
import pytest
from click.testing import CliRunner

from sqlsim.api import options
from sqlsim.api.declarations import Option, get_choices, get_declarations
from sqlsim.cli.flags import build_flags, collect_options
from tools import reference


class ExampleOptions(TypedDict, total=False):
    batch_size: Annotated[int | None, Option("Rows in each `mode` batch.", default=8)]
    mode: Annotated[Literal["fast", "exact"] | None, Option("The mode.", "NAME")]
    tags: Annotated[list[str], Option("A tag.", "TAG", flag="--tag", is_repeatable=True)]
    sort: Annotated[bool, Option("Sort the rows.", default=True)]
    strict: Annotated[bool, Option("Reject gaps.", default=False)]


@click.command()
@collect_options("keywords", *build_flags(ExampleOptions))
def example_command(keywords):
    click.echo(sorted(keywords.items()))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        ("--batch-size 0 --mode fast", {"batch_size": 0, "mode": "fast"}),
        ("--tag a --tag b", {"tags": ("a", "b")}),
        ("--no-sort --strict", {"sort": False, "strict": True}),
    ],
)
def test_a_declaration_becomes_a_typed_flag(arguments, expected):
    result = CliRunner().invoke(example_command, arguments)
    assert result.stdout.strip() == str(sorted(expected.items()))


def test_help_has_the_declared_text_default_and_choices():
    help_text = CliRunner().invoke(example_command, "--help").stdout
    assert "Rows in each --mode batch. [default: 8]" in help_text
    assert "Choices: 'fast', 'exact'." in help_text
    assert "Do not sort the rows." in help_text


def test_every_declared_weighting_and_method_is_accepted(shared_critics):
    declarations = get_declarations(options.PredictOptions)
    for keyword in ("weighting", "method"):
        choices = get_choices(declarations[keyword][0])
        assert len(choices) >= 4
        for choice in choices:
            assert shared_critics.recommend("Toby", metric="cosine", **{keyword: choice})


def test_the_configuration_classes_accept_every_declared_name(shared_critics):
    # rp3beta has `alpha` and `beta`. Only minkowski_distance has `p`.
    defaults = {
        keyword: option.default
        for keyword, (_, option) in get_declarations(options.RecommendOptions).items()
        if keyword != "p"
    }
    # `candidate_count` and `regularization` need `fit`, and `trend_power` needs `trend`.
    defaults |= {"fit": "ridge", "trend_power": None}
    expected = shared_critics.recommend("Toby", metric="rp3beta", fit="ridge")
    assert shared_critics.recommend("Toby", metric="rp3beta", **defaults) == expected


def test_the_command_reference_describes_a_shared_option_once():
    page = reference.generate_files()["docs/commands.md"]
    assert page.count("Ignore features that occur") == 1
    assert page.count("`--max-frequency`") > 5
