"""Finds the user, item, rating and time among the columns of a table or a file."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlsim.errors import SqlsimError, UnknownColumnError, format_suggestion

AUTO = sentinel("AUTO")  # the default of a `*_column` option: find the column by its usual names

MAX_LISTED_COLUMNS = 30
MAX_MATCHED_NAME_LENGTH = 100

type ColumnChoice = str | AUTO | None


def _build_name_groups(nouns: str) -> list[set[str]]:
    """Return the column names for `nouns` by preference: `userid`, then `user`, then `username`."""
    return [{noun + suffix for noun in nouns.split()} for suffix in ("id", "", "name")]


_USER_NOUNS = "user customer reviewer client member visitor critic rater account u"
_BASKET_NOUNS = "session basket order invoice transaction document doc"
_ITEM_NOUNS = "item movie film product artist book song track article joke business game i"
_ITEM_CODES = {"isbn", "asin", "sku", "stockcode"}
_AMBIGUOUS_ITEM_NAMES = {"word", "term", "title"}  # may also describe a review
_ITEM_IDS, *_ITEM_NAMES = _build_name_groups(_ITEM_NOUNS)
_COUNT_NAMES = {
    "count",
    "counts",
    "listens",
    "listencount",
    "quantity",
    "qty",
    "plays",
    "playcount",
    "clicks",
    "views",
    "frequency",
}

# For each role, groups of whole names in descending order of preference.
_EXACT_NAMES: dict[str, list[set[str]]] = {
    "user": [*_build_name_groups(_USER_NOUNS), *_build_name_groups(_BASKET_NOUNS)],
    "item": [_ITEM_IDS, _ITEM_CODES, *_ITEM_NAMES],
    "rating": [
        {"rating", "ratings", "stars", "starrating", "overall", "score", "bookrating"},
        {"weight", "value", *_COUNT_NAMES},
    ],
    "time": [
        {"timestamp", "ratedat", "unixreviewtime"},
        {"time", "date", "datetime", "ts", "createdat", "reviewdate", "orderdate", "invoicedate"},
    ],
}

LABEL_NAMES = ("label", "title", "name", "description")

# Other names rank after those, by their words. These patterns match the words joined by spaces.
_ID = "(?:unique )?(?:id|no|nr|num|number|code|key|uuid|guid|idx)"
_EVENT_WORDS = "review|rating|rated|event|purchased?|sale|created|unix"


def _join_choices(words: str | Collection[str]) -> str:
    """Return a regex that matches any of `words`."""
    return f"(?:{'|'.join(words.split() if isinstance(words, str) else words)})"


def _build_id_pattern(nouns: str) -> str:
    """Return a regex for the id column of any of `nouns`, such as `parent user no`."""
    return f"(?:.+ )?{_join_choices(nouns)} ?{_ID}|id {_join_choices(nouns)}"


_ANY_NOUN = _join_choices(
    f"{_USER_NOUNS} {_BASKET_NOUNS} {_ITEM_NOUNS} star overall my {_EVENT_WORDS}"
)
_ITEM_CODE = f"(?:.+ )?{_join_choices(_ITEM_CODES)}(?: {_ID}| 1[03])?"
_NAME_PATTERNS: dict[str, list[str]] = {
    "user": [
        _build_id_pattern(_USER_NOUNS),
        _build_id_pattern(_BASKET_NOUNS),
        f"{_join_choices(_USER_NOUNS)} (?:email|login)",
    ],
    "item": [
        f"{_build_id_pattern(_ITEM_NOUNS)}|{_ITEM_CODE}",
        _join_choices(_AMBIGUOUS_ITEM_NAMES),
        f"(?:line ?item|{_join_choices(_ITEM_NOUNS)}) ?{_join_choices(LABEL_NAMES)}",
    ],
    "rating": [
        f"{_ANY_NOUN} (?:rating|stars|score)",
        f"(?:line ?item|{_ANY_NOUN}) (?:quantity|qty)",
    ],
    "time": [f"(?:unix )?{_ANY_NOUN} (?:timestamp|date ?time|date|time|at|on)"],
}
# The id of a row is neither a user nor an item.
_ROW_ID = f"(?:(?:{_EVENT_WORDS}|row|record|line|log|entry|interaction) )?{_ID}"
_LINE_ID = f"(?:line|order|invoice) ?(?:item|line) {_ID}"
# These ids describe the context of a purchase. A fallback column makes them ambiguous.
_CONTEXT_NOUNS = "store shop branch seller vendor device location category payment"
_CONTEXT_ID = f"{_join_choices(_CONTEXT_NOUNS)} {_ID}"
_FALLBACK_NAMES = {"user": "email", "item": "description"}


class ColumnRoles(NamedTuple):
    user: str
    item: str
    rating: str | None
    time: str | None


def normalize_column_name(name: str) -> str:
    """Return one form for names such as `User-ID`, `userId`, `user_id` and `user_id:token`."""
    return _separate_words(name).replace(" ", "")


def _separate_words(name: str) -> str:
    """Return the lower-case words of `name` joined by spaces, without a type suffix."""
    name = re.sub(r":(token|float|int|str)\w*$", "", name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z]{2}|\d)", " ", name)
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def _rank_name(name: str, role: str) -> int | None:
    """Return the preference of column `name` for `role`, where 0 is best, or None if unsuited."""
    words = _separate_words(name[:MAX_MATCHED_NAME_LENGTH])
    if re.fullmatch(_LINE_ID, words):
        return None
    matches = [words.replace(" ", "") in group for group in _EXACT_NAMES[role]]
    matches += [bool(re.fullmatch(pattern, words)) for pattern in _NAME_PATTERNS[role]]
    return matches.index(True) if any(matches) else None


def infer_column_role(name: str) -> str | None:
    """Return "user", "item", "rating" or "time" if a column called `name` usually holds that."""
    return next((role for role in _EXACT_NAMES if _rank_name(name, role) is not None), None)


def is_count_name(name: str | None) -> bool:
    """Whether `name` suggests counts, whose duplicates may need summing: `qty`, `unitsSold`."""
    words = {normalize_column_name(name or ""), *_separate_words(name or "").split()}
    return not words.isdisjoint({*_COUNT_NAMES, "units", "amount"})


def may_be_count(columns: ColumnRoles) -> bool:
    """Whether the rating column may hold counts, so that duplicates need an explicit policy.

    Without times, duplicates would be averaged, which suits only a column named as a rating.
    """
    name = columns.rating
    is_rating = name is None or re.search("rating|stars|score|overall", normalize_column_name(name))
    return is_count_name(name) or not (is_rating or columns.time)


def find_columns(
    names: Sequence[str],
    choices: Mapping[str, ColumnChoice],
    numeric: Collection[str],
    source_name: str,
    sparse: Collection[str] = (),
) -> ColumnRoles:
    """Assign the roles to some of the columns `names`, or raise if that is ambiguous.

    `choices` maps a role to a name, AUTO or None. `numeric` are the columns that hold numbers.
    A `sparse` column, which is blank in half of the rows or more, ranks after a filled one.
    """
    roles: dict[str, str | None] = {
        role: None
        if choice is None
        else resolve_column_name(choice, names, f"{role}_column", source_name)
        for role, choice in choices.items()
        if choice is not AUTO
    }
    automatic_roles = [role for role in _EXACT_NAMES if role not in roles]
    for role in automatic_roles:
        unassigned = [name for name in names if name not in roles.values()]
        roles[role] = choose_column(role, _find_best_names(role, unassigned, sparse), source_name)

    spare_ids = [name for name in names if name not in roles.values() and _is_spare_id(name)]
    missing_roles = [
        role for role in ("user", "item") if role in automatic_roles and not roles[role]
    ]
    if len(missing_roles) == 1:
        (role,) = missing_roles
        if any(re.fullmatch(_CONTEXT_ID, _separate_words(name)) for name in spare_ids):
            fallback = _FALLBACK_NAMES[role]
            spare_ids += [name for name in names if normalize_column_name(name) == fallback]
        filled_ids = [name for name in spare_ids if name not in sparse]
        roles[role] = choose_column(role, filled_ids or spare_ids, source_name)
    elif "item" in automatic_roles:
        item_name = roles["item"] or ""
        if normalize_column_name(item_name) == "title":
            roles["item"] = choose_column("item", [*spare_ids, item_name], source_name)

    listing = _format_column_list(names)
    user, item, rating, time = (roles[role] for role in ColumnRoles._fields)
    if user is None or item is None:
        role = "user" if user is None else "item"
        raise SqlsimError(
            f"Found no {role} column in {source_name}. {listing} Name it with {role}_column."
        )
    assigned = [name for name in (user, item, rating, time) if name is not None]
    if len(set(assigned)) < len(assigned):
        raise SqlsimError(f"One column of {source_name} was named for two purposes. {listing}")
    possible_ratings = [
        name for name in names if name in numeric and name not in assigned and not is_id_name(name)
    ]
    if rating is None and "rating" in automatic_roles and possible_ratings:
        raise SqlsimError(
            f"Is {' or '.join(map(repr, possible_ratings))} the rating in {source_name}? {listing} "
            "Name the rating with rating_column, or pass rating_column=None to count every row "
            "as 1."
        )
    return ColumnRoles(user, item, rating, time)


def _find_best_names(role: str, names: Sequence[str], sparse: Collection[str]) -> list[str]:
    """Return those of `names` that tie for the best rank for `role`."""
    ranks = {name: rank for name in names if (rank := _rank_name(name, role)) is not None}
    # Only an item's columns are interchangeable: an order is no substitute for a customer.
    if role == "item" and any(name in sparse for name in ranks):
        filled_ranks = {
            name: rank
            for name, rank in ranks.items()
            if name not in sparse and normalize_column_name(name) not in _AMBIGUOUS_ITEM_NAMES
        }
        ranks = filled_ranks or ranks
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def choose_column(role: str, candidates: Sequence[str], source_name: str) -> str | None:
    """Return the only candidate, or None if there is none. Raise if there are several."""
    if len(candidates) > 1:
        listing = " or ".join(map(repr, candidates))
        raise SqlsimError(
            f"The {role} in {source_name} could be {listing}. Choose with {role}_column."
        )
    return candidates[0] if candidates else None


def _is_spare_id(name: str) -> bool:
    """Whether `name` is the id of a noun that has no role, such as `anime_id`."""
    return (
        is_id_name(name)
        and not infer_column_role(name)
        and not re.fullmatch(f"{_ROW_ID}|{_LINE_ID}", _separate_words(name))
    )


def is_id_name(name: str) -> bool:
    """Whether the last word of `name` is "id"."""
    return _separate_words(name).rpartition(" ")[2] == "id"


def find_id_columns(names: Sequence[str]) -> list[str]:
    """Return the columns that are likeliest to identify a table's rows, judging by `names`."""
    if plain_ids := [name for name in names if normalize_column_name(name) == "id"]:
        return plain_ids
    for pattern in (
        f"(?:{_join_choices('record entity row')} )?{_ID}",
        f"{_join_choices(_ITEM_CODES)}|{_build_id_pattern(_ITEM_NOUNS)}",
        _build_id_pattern(_USER_NOUNS),
    ):
        if matches := [name for name in names if re.fullmatch(pattern, _separate_words(name))]:
            return matches
    return [name for name in names[:1] if is_id_name(name)]


def _format_column_list(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_COLUMNS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    listing = ", ".join(repr(name[:60]) for name in names[:MAX_LISTED_COLUMNS])
    return f"Its columns are: {listing}{suffix}."


def resolve_column_name(choice: object, names: Sequence[str], option: str, source_name: str) -> str:
    """Return the one of `names` that equals `choice`, ignoring letter case and outer spaces.

    `option` is the parameter that gave `choice`, for the error message.
    """
    if choice in names:
        return str(choice)
    matches = [name for name in names if name.strip().casefold() == str(choice).strip().casefold()]
    if len(matches) != 1:
        hint, listing = format_suggestion(choice, names), _format_column_list(names)
        message = f"{option} {choice!r} is not in {source_name}.{hint} {listing}"
        raise UnknownColumnError(message, names)
    return matches[0]
