"""The errors that sqlsim raises, and the argument validators that raise them."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from contextvars import ContextVar
from decimal import Decimal
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral, Real
from typing import Any, get_args

MAX_COUNT = 2**31 - 1  # exceeds any real count, and every engine can bind it

# A password or token in a URL, even a malformed one, or in the key=value form.
_PASSWORD = re.compile(r"(\w:/+[^\s:/@]*:)\S+(?=@)|((?:\bpassword|token) ?= ?)[^\s&]+")

# Applications log errors and show them, so an error names other users only on the command line.
user_suggestions_enabled: ContextVar[bool] = ContextVar("user_suggestions_enabled", default=False)


def redact_passwords(text: str) -> str:
    """Mask the passwords in `text`. An error may quote a connection string given as a path."""
    return _PASSWORD.sub(lambda match: f"{match[1] or match[2]}***", text)


class SqlsimError(Exception):
    """The base of every error. Its message names the bad value and the next step."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_passwords(message))


class UnknownIdError(SqlsimError, LookupError):
    """No user, item or record has the requested id."""


class UnknownColumnError(SqlsimError):
    """An option names a column that is not among the source's `column_names`."""

    def __init__(self, message: str, column_names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.column_names = column_names


class DatabaseError(SqlsimError):
    """The database is missing or damaged, or it rejected a statement."""


class LockedError(DatabaseError):
    """Another connection held the database for longer than `lock_timeout`."""


class TooComplexError(DatabaseError):
    """A statement has more nested CTEs than SQLite allows."""


class RefreshError(SqlsimError):
    """Some tables failed to refresh. The others were refreshed, and `runs` lists all."""

    def __init__(self, message: str, runs: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.runs = runs


def format_suggestion(value: object, choices: Iterable[object]) -> str:
    """Return " Did you mean …?" with the `choices` closest to `value`, or "" if none is close."""
    by_text = {str(choice).casefold(): choice for choice in choices}
    close_matches = get_close_matches(str(value).casefold(), by_text, n=3)
    if not close_matches:
        return ""
    return f" Did you mean {' or '.join(repr(by_text[choice]) for choice in close_matches)}?"


def validate_choice(description: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    hint = f" Choose from: {', '.join(choices)}." if choices else " There is none."
    raise SqlsimError(f"Unknown {description} {value!r}.{format_suggestion(value, choices)}{hint}")


def get_literal_values(literal: Any) -> tuple[str, ...]:
    """Return the values of a `type` alias of a Literal."""
    return get_args(literal.__value__)


def validate_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`, capped at `MAX_COUNT`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise SqlsimError(f"{name} must be a whole number, {minimum} or more, not {value!r}.")
    return min(int(value), MAX_COUNT)


def validate_number(
    name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    if isinstance(value, Decimal) and value.is_finite():  # which is not a Real
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not -1e308 < float(value) < 1e308:
        raise SqlsimError(f"{name} must be a finite number, not {value!r}.")
    if not minimum <= float(value) <= maximum:
        bounds = (
            f"{minimum:g} or more" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        )
        raise SqlsimError(f"{name} must be {bounds}, not {value!r}.")
    return float(value)


def validate_boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SqlsimError(f"{name} must be True or False, not {value!r}.")
    return value


def import_optional(module: str, purpose: str, extra: str | None = None) -> Any:
    """Import a module that is no required dependency. `extra` is the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        hint = f"install sqlsim's {extra} extra." if extra else f"pip install {package}"
        raise SqlsimError(f"{purpose} needs {package}: {hint}") from error
