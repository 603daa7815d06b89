"""Resolution of command-line arguments, which may be ids or labels, to stored ids."""

import re
from collections.abc import Callable

import click

from sqlsim.cli.flags import Keywords
from sqlsim.cli.output import print_message
from sqlsim.errors import UnknownIdError
lazy from sqlsim.api.materialized import MaterializedTable
lazy from sqlsim.api.side import Side

_SQL_QUERY_PATTERN = re.compile(r"(?is)[\s(]*(select\s|with\s.*\bselect\s)")


def resolve_label(find_id: Callable[[str], object], name: str) -> object:
    """Return the id for `name`, or `name` itself if it is unknown, for the API to handle."""
    try:
        return find_id(name)
    except UnknownIdError:
        return name


def resolve_filter_ids(side: Side | MaterializedTable, options: Keywords) -> Keywords:
    """Return `options` with the labels in --among and --exclude replaced by ids."""
    resolved_options = dict(options)
    for keyword in ("among", "exclude"):
        if isinstance(options.get(keyword), tuple):  # otherwise it is unset, or a query
            resolved_options[keyword] = [
                _resolve_filter_id(side, keyword, name) for name in options[keyword]
            ]
    return resolved_options


def _resolve_filter_id(side: Side | MaterializedTable, keyword: str, name: str) -> object:
    """Return the id for one value of the filter `keyword`. Print a warning if it is unknown."""
    try:
        return side.find(name)
    except UnknownIdError:
        if _SQL_QUERY_PATTERN.match(name):
            raise click.UsageError(
                f"--{keyword} takes an id, not a query. Pass the query to --{keyword}-sql."
            ) from None
    print_message(f"--{keyword} {name!r} matches no id that has ratings.")
    return name  # not an error: a valid item may have no ratings yet


def parse_profile_options(
    items: Side, rated: tuple[str, ...], basket: tuple[str, ...]
) -> list[object] | dict[object, float]:
    """Convert --rated ID=RATING to `{id: rating}`, or --basket ID to a list of ids."""
    if not rated:
        return [resolve_label(items.find, name) for name in basket]
    if basket:
        raise click.UsageError("Pass --rated or --basket, not both.")
    profile = {}
    for argument in rated:
        name, _, rating_text = argument.rpartition("=")
        try:
            rating = float(rating_text)
        except ValueError:
            raise click.UsageError(f"Write --rated as ID=RATING, not {argument!r}.") from None
        profile[resolve_label(items.find, name)] = rating
    return profile
