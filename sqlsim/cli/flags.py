"""Derivation of click options from the declarations in `api/options.py`."""

import re
from collections.abc import Callable, Collection
from functools import wraps
from types import NoneType
from typing import Any, get_args

import click
lazy from sqlalchemy import text

from sqlsim.api.declarations import Option, OptionsType, get_choices, get_declarations
lazy from sqlsim.metrics import list_metrics

type Callback = Callable[..., Any]
type Decorator = Callable[[Callback], Callback]
type Keywords = dict[str, Any]

ALL = "all"
PATH_TYPE = click.Path(readable=False)  # validates nothing, and enables file name completion


class KeywordOption(click.Option):
    """A click option that records the Python keyword to which its value is passed."""

    def __init__(self, *arguments: Any, keyword: str, **attributes: Any) -> None:
        super().__init__(*arguments, **attributes)
        self.keyword = keyword


def parse_count_or_all(argument: str) -> int | str:
    if argument != ALL and not argument.isdecimal():
        raise ValueError(f"write a whole number or {ALL}, not {argument!r}")
    return ALL if argument == ALL else int(argument)


def parse_named_number(argument: str) -> tuple[str, float | None]:
    """Parse NAME=NUMBER, or NAME=none for None."""
    name, _, number = argument.rpartition("=")
    if name and number.lower() == "none":
        return name, None
    try:
        return name, float(number if name else "")
    except ValueError:
        raise ValueError(f"write NAME=NUMBER, not {argument!r}") from None


def complete_metric(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    """Return the metric names that start with `prefix`, for shell completion."""
    return [name for name in list_metrics() if name.startswith(prefix)]


# The click attributes for values whose syntax does not follow from their Python type.
_ATTRIBUTES_BY_METAVAR: frozendict[str | None, Keywords] = frozendict(
    {
        "FILE": {"type": PATH_TYPE},
        "METRIC": {"shell_complete": complete_metric},
        "N|all": {"type": parse_count_or_all},
        "NAME=NUMBER": {"type": parse_named_number},
        "WORD=NUMBER": {"type": parse_named_number},
        "TABLE.COLUMN N": {"type": (str, int)},
        "[BOOL]": {"type": bool, "is_flag": False, "flag_value": True, "default": None},
    }
)


def build_flags(
    options_type: OptionsType, *names: str, exclude: Collection[str] = ()
) -> list[Decorator]:
    """Build the click options for the fields `names` of a TypedDict, or for all but `exclude`."""
    flags = []
    for keyword, (value_type, option) in get_declarations(options_type).items():
        if keyword in exclude or (names and keyword not in names):
            continue
        flags.append(_build_flag(keyword, value_type, option))
        if option.accepts_query:
            flag = format_flag(keyword)
            flags.append(
                click.option(
                    f"{flag}-sql",
                    metavar="QUERY",
                    help=f"Like {flag}, for the result of a SQL query.",
                )
            )
    return flags


def _build_flag(keyword: str, value_type: object, option: Option) -> Decorator:
    """Build the click option for one declared keyword."""
    flag = option.flag or format_flag(keyword)
    help_text = _format_help(option)
    member_types = set(get_args(value_type) or [value_type]) - {NoneType}
    choices = get_choices(value_type)
    attributes: Keywords = {}
    if option.metavar in _ATTRIBUTES_BY_METAVAR:
        attributes = _ATTRIBUTES_BY_METAVAR[option.metavar]
    elif member_types == {bool}:
        attributes = {"is_flag": True, "flag_value": not option.default, "default": None}
        if option.default:
            flag = format_flag(f"no_{keyword}")
            help_text = f"Do not {help_text[0].lower()}{help_text[1:]}"
    elif member_types in ({int}, {float}):
        attributes = {"type": member_types.pop()}
    elif choices and option.metavar is None:
        attributes = {"type": click.Choice(choices)}
    elif choices:  # validated by the API, whose error suggests the closest choice
        if option.none_word:
            choices.append(option.none_word)
        attributes = {"shell_complete": click.Choice(choices).shell_complete}
        help_text += f" Choices: {', '.join(map(repr, choices))}."
    if option.is_repeatable:
        help_text += " Repeatable."
    if option.default is not None and not isinstance(option.default, bool):
        help_text += f" [default: {option.default}]"
    return click.option(
        flag,
        cls=KeywordOption,
        keyword=keyword,
        metavar=option.metavar,
        multiple=option.is_repeatable,
        help=help_text,
        **attributes,
    )


def _format_help(option: Option) -> str:
    """Return `option.help` with None and the keywords in their command-line spelling."""
    help_text = re.sub(r"`([a-z_]+)`", lambda match: format_flag(match[1]), option.help)
    return help_text.replace("`None`", repr(option.none_word))


def format_flag(keyword: str) -> str:
    """Convert a keyword such as min_overlap to --min-overlap."""
    return f"--{keyword.replace('_', '-')}"


def get_flag(keyword: str) -> str:
    """Return the running command's flag for `keyword`, such as --value for values."""
    for parameter in click.get_current_context().command.params:
        if isinstance(parameter, KeywordOption) and parameter.keyword == keyword:
            return parameter.opts[0]
    return format_flag(keyword)


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `decorators` in this order."""

    def decorate(callback: Callback) -> Callback:
        for decorator in reversed(decorators):
            callback = decorator(callback)
        return callback

    return decorate


def collect_options(parameter_name: str, *flags: Decorator) -> Decorator:
    """Add `flags` to a command, which receives those that were set as one dict of keywords."""
    add_flags = combine_decorators(*flags)
    parameters = click.command()(add_flags(lambda: None)).params
    keywords = {
        parameter.name: getattr(parameter, "keyword", parameter.name) for parameter in parameters
    }

    def decorate(callback: Callback) -> Callback:
        @wraps(callback)
        def call_with_dict(**arguments: Any) -> Any:
            values = {str(keyword): arguments.pop(str(name)) for name, keyword in keywords.items()}
            return callback(**arguments, **{parameter_name: _normalize_values(values)})

        return add_flags(call_with_dict)

    return decorate


def _normalize_values(values: Keywords) -> Keywords:
    """Drop the unset flags, and convert --parameter, the -sql flags and `all` to keywords."""
    options = {keyword: value for keyword, value in values.items() if value not in (None, ())}
    options.update(options.pop("parameters", ()))
    for query_keyword in [keyword for keyword in options if keyword.endswith("_sql")]:
        keyword = query_keyword.removesuffix("_sql")
        if keyword in options:
            raise click.UsageError(f"Pass --{keyword} or --{keyword}-sql, not both.")
        # text() would treat a colon as the start of a bound parameter.
        options[keyword] = text(options.pop(query_keyword).replace(":", r"\:"))
    for keyword in ("k", "neighbors"):
        if options.get(keyword) == ALL:
            options[keyword] = None
    return options
