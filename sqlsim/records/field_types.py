"""The six field types: their inference from values, their normal forms and their similarities.

Every expression here is DuckDB SQL over a text column. A missing value is NULL, and so is any
similarity that involves one.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from sqlsim.choices import FieldType as FieldType
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, absolute, double, greatest, ratio
from sqlsim.loading import values
from sqlsim.query.types import MISSING_MARKERS, TEXT_ARRAY

SAMPLE_ROW_COUNT = 1000
MIN_TYPE_SHARE = 0.8  # of the sampled values that must have a type's form; the rest are typos
MAX_CATEGORY_COUNT = 12
SINGLE_BYTE_CHARACTERS = "".join(map(chr, range(32, 127)))
MIN_ROW_NUMBER_COUNT = 5  # fewer consecutive integers may be a coincidence
LIST_SEPARATOR = "\x1f"

# Code point ranges approximate the Unicode classes, which take milliseconds each to compile.
_ALPHANUMERIC = r"0-9A-Za-z\x{c0}-\x{1fff}\x{3040}-\x{fdff}\x{ff10}-\x{10ffff}"
_ACCENTED = r"\x{c0}-\x{52f}\x{1e00}-\x{1fff}"  # Latin, Greek and Cyrillic
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th)?"
_TIME = r"[t ,]+\d\d?:\d\d.*"
_NUMERIC_DATE = r"(\d\d?)[-/. ](\d\d?)[-/. ](\d\d|\d{4})"
_DATE = (
    rf"(\d{{4}}[-/. ]\d\d?[-/. ]\d\d?|(18|19|20)\d\d[01]\d[0-3]\d|{_NUMERIC_DATE}"
    rf"|{_DAY}[-/. ]*{_MONTH}[-/., ]*\d{{2,4}}|{_MONTH} {_DAY},? \d{{4}})({_TIME})?"
)
_NUMBER = r"[-+−]?(\d{1,3}(\pZ\d{3})+[.,]?\d*|\d+([.,]\d+)*|\.\d+)(e[-+]?\d+)?"
_QUANTITY_NAME = re.compile(
    r"(?i)(^|[\W_])(price|cost|amount|total|salary|income|revenue|balance|area|sqft|weight|"
    r"population|mileage|quantity|count)$"
)
_DECORATED_NUMBER = r"[($€£¥ ]*[-+−]?(\d+([.,]\d+)*|\.\d+)(e[-+]?\d+)?[)$€£¥%., ]*"


@dataclass(frozen=True)
class Field:
    """A column's type, and the conventions by which its table spells dates and numbers."""

    name: str
    type: FieldType
    is_day_first: bool = True
    decimal_mark: str = "."


def infer_fields(
    workspace: Workspace,
    columns: Mapping[str, Expression],
    declared_types: Mapping[str, FieldType | None] = frozendict(),
    default_fields: Mapping[str, Field] = frozendict(),
) -> list[Field]:
    """Return a field for each of the text `columns`, inferring any type that is not declared.

    The sample is chosen by a hash of the values, so it does not depend on the order of the rows.
    A column whose dates or numbers are all ambiguous takes the conventions of its default field.
    """
    sample_order = sa.func.hash(*columns.values())
    rows = workspace.fetch_rows(
        sa.select(*columns.values()).order_by(sample_order).limit(SAMPLE_ROW_COUNT)
    )
    fields = []
    for index, name in enumerate(columns):
        texts = ((row[index] or "").strip().lower() for row in rows)
        sample = [text for text in texts if text not in MISSING_MARKERS]
        field_type = declared_types.get(name) or infer_type(sample, name)
        default = default_fields.get(name, Field(name, field_type))
        is_day_first = _is_day_first(sample, default.is_day_first)
        decimal_mark = _infer_decimal_mark(sample, default.decimal_mark)
        fields.append(Field(name, field_type, is_day_first, decimal_mark))
    return fields


def find_useful_columns(workspace: Workspace, columns: Mapping[str, Expression]) -> list[str]:
    """Return the names of the text `columns` that are not empty, constant or row numbers."""
    names = []
    for name, column in columns.items():
        text = sa.case((_is_present(column), sa.func.trim(column)))
        integer = sa.try_cast(sa.func.regexp_extract(text, r"^\D*(\d+)$", 1), sa.BigInteger)
        row_count, is_varied, integer_count, span = workspace.fetch_first_row(
            sa.select(
                sa.func.count(),
                sa.func.min(text) != sa.func.max(text),
                sa.func.count(integer.distinct()),
                sa.func.max(integer) - sa.func.min(integer),
            )
        )
        # Deleted rows leave gaps in a sequence, so row numbers need only fill half of their span.
        is_row_number = MIN_ROW_NUMBER_COUNT <= integer_count == row_count > span / 2
        if is_varied and not is_row_number:
            names.append(name)
    return names


def infer_type(sample: Sequence[str], name: str = "") -> FieldType:
    """Return the type of the column `name` from a `sample` of its present, lower-case values."""

    def is_typical(predicate: Callable[[str], object]) -> bool:
        return sum(bool(predicate(text)) for text in sample) >= MIN_TYPE_SHARE * len(sample)

    if is_typical(re.compile(r"\[.*\]").fullmatch):
        return "category"
    if is_typical(re.compile(_DATE).fullmatch):
        return "date"
    if is_typical(re.compile(_DECORATED_NUMBER).fullmatch):
        # Postcodes and phone numbers have one width, or leading zeros. Years have one width too.
        width = sorted(map(len, sample))[len(sample) // 2]
        is_fixed_width = width >= 4 and is_typical(re.compile(rf"\+?\d{{{width}}}").fullmatch)
        is_year = is_typical(re.compile(r"(1[89]|20)\d\d").fullmatch)
        is_padded = not is_typical(lambda text: not re.match(r"0\d", text))
        # So may prices, which are round or are named as amounts.
        is_quantity = is_typical(lambda text: text.endswith("0")) or _QUANTITY_NAME.search(name)
        return (
            "code" if (is_fixed_width and not (is_year or is_quantity)) or is_padded else "number"
        )
    if len(set(sample)) <= min(MAX_CATEGORY_COUNT, len(sample) / 5):
        return "category"
    if sum(map(_is_code, sample)) >= len(sample) / 2:
        return "code"
    word_count = sum(len(text.split()) for text in sample) / len(sample)
    has_no_digits = is_typical(lambda text: not re.search(r"\d", text))
    is_short = word_count <= 2.5 and sum(map(len, sample)) <= 24 * len(sample)
    return "name" if is_short and has_no_digits else "text"


def _is_code(text: str) -> bool:
    """Whether `text` is an e-mail address, or has digits and is not made of words."""
    if " " not in text:
        return bool(re.search(r"[\d@]", text))
    return bool(re.search(r"\d", text)) and not re.search(r"[^\W\d]{3}", text)


def _is_day_first(sample: Sequence[str], default: bool) -> bool:
    dates = [match for text in sample if (match := re.match(_NUMERIC_DATE, text))]
    day_first_count, month_first_count = (
        sum(int(date[group]) > 12 for date in dates) for group in (1, 2)
    )
    return default if day_first_count == month_first_count else day_first_count > month_first_count


def _infer_decimal_mark(sample: Sequence[str], default: str) -> str:
    marks = [match[1] for text in sample if (match := re.search(r"([.,])\d\d?\D*$", text))]
    return default if marks.count(",") == marks.count(".") else max(".,", key=marks.count)


def build_normal_form(
    field: Field, column: Expression, *, keeps_markers: bool = False
) -> Expression:
    """Return the text `column` in a form in which two spellings of one value are equal.

    | type       | normal form                                                      |
    |------------|------------------------------------------------------------------|
    | text       | lower case; the tokeniser does the rest                          |
    | name       | lower-case words without accents or punctuation                  |
    | code       | the same without spaces                                          |
    | date       | YYYYMMDD; for an invalid date, such as a mistyped one, its digits |
    | number     | a DOUBLE                                                         |
    | category   | the sorted, distinct elements joined by `LIST_SEPARATOR`         |

    Markers such as "N/A" are missing. Pass `keeps_markers` if missing values are already NULL.
    """
    text = sa.func.trim(column, type_=sa.Text)
    match field.type:
        case "number":
            digits = sa.func.regexp_extract(sa.func.lower(text), _NUMBER, type_=sa.Text)
            number = sa.func.coalesce(
                values.parse_quantity(text, field.decimal_mark),
                values.parse_number(digits, field.decimal_mark),  # beside a unit: "12 kg"
                type_=sa.Double,
            )
            return sa.case((sa.func.isfinite(number), number))
        case "date":
            normal_form = _normalize_date(text, field.is_day_first)
        case "category":
            normal_form = _normalize_category(sa.func.lower(text))
        case "text":
            normal_form = sa.func.lower(text)
        case "name":
            words = _replace_all(_fold_accents(column), "['’]", "")
            words = sa.func.trim(_replace_all(words, f"[^{_ALPHANUMERIC}]+", " "))
            is_plain = values.match_pattern(column, "[A-Za-z]+")
            normal_form = sa.case(
                (is_plain, sa.func.lower(column)), else_=sa.func.nullif(words, "")
            )
        case "code":
            letters = _replace_all(_fold_accents(column), f"[^{_ALPHANUMERIC}]+", "")
            is_plain = values.match_pattern(column, "[A-Za-z0-9]+")
            normal_form = sa.case(
                (is_plain, sa.func.lower(column)),
                (sa.func.regexp_matches(column, f"[{_ALPHANUMERIC}]"), letters),
            )
    normal_form = sa.type_coerce(normal_form, sa.Text)
    return normal_form if keeps_markers else sa.case((_is_present(column), normal_form))


def _is_present(column: Expression) -> Expression:
    return sa.func.lower(sa.func.trim(column)).not_in(MISSING_MARKERS)


def _replace_all(text: Expression, pattern: str, replacement: str) -> Expression:
    return sa.func.regexp_replace(text, pattern, replacement, "g", type_=sa.Text)


def _fold_accents(text: Expression) -> Expression:
    """Lower the case and remove accents, but keep the vowel signs of scripts such as Devanagari."""
    folded = sa.func.translate(sa.func.lower(text), "łøđðıħς", "loddihσ")  # no combining form
    for ligature, letters in (("ß", "ss"), ("æ", "ae"), ("œ", "oe"), ("þ", "th")):
        folded = sa.func.replace(folded, ligature, letters)
    return sa.case(
        (sa.func.strlen(text) == sa.func.length(text), sa.func.lower(text)),
        (
            sa.func.regexp_matches(text, f"[{_ACCENTED}]"),
            sa.func.strip_accents(folded),
        ),
        else_=sa.func.nfc_normalize(text),
    )


def _normalize_date(text: Expression, is_day_first: bool) -> Expression:
    words = _replace_all(sa.func.lower(text), f"{_TIME}$", "")
    words = _replace_all(words, r"(\d)(?:st|nd|rd|th)\b", r"\1")
    words = _replace_all(words, _MONTH, r" \1 ")
    words = sa.func.trim(_replace_all(words, "[^a-z0-9]+", " "))
    orders = ["%d %m", "%m %d"] if is_day_first else ["%m %d", "%d %m"]
    # %Y accepts two digits, so the formats with %y precede it.
    formats = [f"{order} {year}" for year in ("%y", "%Y") for order in (*orders, "%d %b", "%b %d")]
    date = sa.func.try_strptime(words, sa.func.list_value(*formats, "%Y %m %d", "%Y %b %d"))
    return sa.case(
        (values.match_pattern(text, r"\d{4}-\d\d-\d\d|\d{8}"), sa.func.replace(text, "-", "")),
        else_=sa.func.coalesce(
            sa.func.strftime(date, "%Y%m%d"), sa.func.nullif(_replace_all(text, r"\D", ""), "")
        ),
    )


def _normalize_category(text: Expression) -> Expression:
    elements = sa.func.list_sort(sa.func.list_distinct(sa.try_cast(text, TEXT_ARRAY)))
    joined = sa.func.list_aggregate(elements, "string_agg", LIST_SEPARATOR)
    return sa.case((elements.is_(None), text), else_=joined)


def build_magnitude(field_type: FieldType, normal_form: Expression) -> Expression:
    """Return a number as itself, and a date as days since 1970, or NULL if it is invalid."""
    if field_type == "number":
        return normal_form
    return ratio(sa.func.epoch(sa.func.try_strptime(normal_form, "%Y%m%d")), 86400)


def compare_characters(
    function: Callable[..., Expression], left: Expression, right: Expression
) -> Expression:
    """Apply a DuckDB string distance to characters. The built-in functions compare UTF-8 bytes.

    Each distinct character of a pair that is not ASCII is first translated to one byte. Any after
    the first `len(SINGLE_BYTE_CHARACTERS)` are ignored.
    """
    both = sa.func.concat(left, right)
    characters = sa.func.list_sort(sa.func.list_distinct(sa.func.string_split(both, "")))
    alphabet = sa.func.array_to_string(characters, "")
    translated = [
        sa.func.translate(side, alphabet, SINGLE_BYTE_CHARACTERS) for side in (left, right)
    ]
    return sa.case(
        (sa.func.strlen(both) == sa.func.length(both), function(left, right, type_=sa.Double)),
        else_=function(*translated, type_=sa.Double),
    )


def build_similarity(
    field_type: FieldType, left: Expression, right: Expression, value_range: float = 0.0
) -> Expression:
    """Return the similarity of two normal forms, from 0 to 1.

    | type         | similarity                                                             |
    |--------------|------------------------------------------------------------------------|
    | name         | Jaro–Winkler                                                           |
    | code         | 1 − Levenshtein distance / the greater length                          |
    | date, number | 1 − difference / `value_range`, the range of `build_magnitude`; min. 0 |
    | category     | Jaccard index of the elements, which for single values is equality     |

    The similarity of `text` is a cosine of tf-idf vectors, which is not a function of two values
    alone; the caller computes it.
    """
    match field_type:
        case "name":
            return compare_characters(sa.func.jaro_winkler_similarity, left, right)
        case "code":
            length = greatest(sa.func.length(left), sa.func.length(right))
            edit_count = compare_characters(sa.func.levenshtein, left, right)
            return 1 - ratio(edit_count, length)
        case "date" | "number":
            gap = absolute(build_magnitude(field_type, left) - build_magnitude(field_type, right))
            return sa.case(
                (gap == 0, double(1)),
                (gap >= value_range, double(0)),
                else_=1 - ratio(gap, value_range),
            )
        case "category":
            lists = [sa.func.string_split(side, LIST_SEPARATOR) for side in (left, right)]
            shared_count = sa.func.len(sa.func.list_intersect(*lists), type_=sa.Integer)
            total_count = sa.func.len(lists[0], type_=sa.Integer) + sa.func.len(lists[1])
            has_list = sa.or_(*(sa.func.contains(side, LIST_SEPARATOR) for side in (left, right)))
            return sa.case(
                (has_list, ratio(shared_count, total_count - shared_count)),
                else_=double(sa.cast(left == right, sa.Integer)),  # many times faster
            )
        case "text":
            raise ValueError("field_type='text' has no pairwise expression; use tf-idf vectors.")
