"""The arguments and options that several commands share."""

import click

from sqlsim.api.options import EvaluateOptions, RuleOptions, ScoringOptions
from sqlsim.choices import SideName, Unknown
from sqlsim.cli.flags import (
    PATH_TYPE,
    Decorator,
    build_flags,
    collect_options,
    combine_decorators,
    parse_count_or_all,
)
from sqlsim.errors import get_literal_values

SIDE_CHOICE = click.Choice(get_literal_values(SideName))

source_argument = click.argument("source", type=PATH_TYPE)
database_argument = click.argument("database", type=PATH_TYPE, metavar="DB")


def build_k_option(help_text: str) -> Decorator:
    """Build a -k option that takes a count or `all`."""
    return click.option("-k", "--k", type=parse_count_or_all, metavar="N|all", help=help_text)


scoring_options = collect_options(
    "scoring", *build_flags(EvaluateOptions, "metric"), *build_flags(ScoringOptions)
)
ranking_options = collect_options(
    "ranking",
    build_k_option("The number of neighbours of each entity. [default: 10]"),
    *build_flags(RuleOptions),
)
side_option = click.option(
    "--of", type=SIDE_CHOICE, help="The side of the ratings to compare. Omit it for records."
)
unknown_option = click.option(
    "--unknown",
    type=click.Choice(get_literal_values(Unknown)),
    default="error",
    help="Whether an unknown id is an error or is skipped. [default: error]",
)
rated_option = click.option(
    "--rated",
    multiple=True,
    metavar="ID=RATING",
    help="An item and its rating, in a profile that replaces a stored user. Repeatable.",
)
profile_options = combine_decorators(
    rated_option,
    click.option(
        "--basket",
        multiple=True,
        metavar="ID",
        help="An item in a basket, which is a profile without ratings. Repeatable.",
    ),
)
format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    help="The output format. [default: table]",
)
sql_option = click.option("--sql", is_flag=True, help="Print the query instead of running it.")
plot_option = click.option(
    "--plot", type=PATH_TYPE, metavar="FILE", help="Save a plot as a .png, .svg or .pdf file."
)


def require_one_option(**alternatives: object) -> str:
    """Return the name of the one option that is set, or raise if none or several are."""
    names = [name for name, value in alternatives.items() if value not in (None, (), False)]
    if len(names) != 1:
        raise click.UsageError(f"Pass one of {', '.join(f'--{name}' for name in alternatives)}.")
    return names[0]
