"""The metadata of an option, and the functions that read it from a TypedDict of `options.py`."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAliasType, get_args, get_origin

from sqlsim import choices
from sqlsim.errors import get_literal_values, validate_choice

type OptionsType = Any  # a TypedDict class, for which `typing` has no type


class Option(NamedTuple):
    """The `Annotated` metadata from which an option's flag, help and reference text are derived.

    Attributes:
        help: The description for both interfaces. A name in backticks is another option.
        metavar: The placeholder in `--help`. `cli/flags.py` maps some to a parser.
        default: The default to document. A boolean whose default is True gets a `--no-` flag.
        python_help: Sentences that apply only to the Python keyword.
        flag: The flag, if it is not the keyword with hyphens.
        is_repeatable: Whether the flag may be passed several times.
        accepts_query: Whether there is also a `-sql` flag, which takes the text of a query.
        none_word: The command-line spelling of None, where None is not the default.
    """

    help: str
    metavar: str | None = None
    default: object = None
    python_help: str = ""
    flag: str | None = None
    is_repeatable: bool = False
    accepts_query: bool = False
    none_word: str | None = None


def get_declarations(options_type: OptionsType) -> dict[str, tuple[object, Option]]:
    """Return the value type and the metadata of each field, inherited fields included."""
    return {name: get_args(field) for name, field in options_type.__annotations__.items()}


def get_choices(value_type: object) -> list[str]:
    """Return the values of the Literals in `value_type`."""
    # Evaluating any other alias would import SQLAlchemy.
    if isinstance(value_type, TypeAliasType) and value_type.__module__ == choices.__name__:
        value_type = value_type.__value__
    if get_origin(value_type) is Literal:
        return list(get_args(value_type))
    return [choice for member in get_args(value_type) for choice in get_choices(member)]


def get_option_names(options_type: OptionsType) -> list[str]:
    return sorted(options_type.__optional_keys__)


def validate_option_names(
    function_name: str, options: Mapping[str, Any], options_type: OptionsType
) -> dict[str, Any]:
    """Return a copy of `options`, or raise if `options_type` does not declare one of its keys."""
    for name in options:
        validate_choice(f"option of {function_name}():", name, get_option_names(options_type))
    return dict(options)


def split_options(options: Mapping[str, Any], *names: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Partition `options` into those whose key is in `names` and the remaining ones."""
    remaining_options = dict(options)
    selected_options = {name: remaining_options.pop(name) for name in names if name in options}
    return selected_options, remaining_options


def should_skip_unknown(unknown: object) -> bool:
    """Validate the `unknown` argument, and return whether it is "skip"."""
    policies = get_literal_values(choices.Unknown)
    return validate_choice("policy for unknown:", unknown, policies) == "skip"
