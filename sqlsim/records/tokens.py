"""Tokenizes text in DuckDB's SQL.

A text is only split at its spaces. Everything else is done once for each distinct piece.
"""

from collections.abc import Iterable

import sqlalchemy as sa

from sqlsim.functions import Expression
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.sources.characters import IGNORABLE_CHARACTERS, get_character_mapping

EDGE = "_"  # marks where a word starts and ends
CODE_WEIGHT = 2  # of a word with letters and digits, such as a model number
_ONE = sa.literal(1)

# The character mapping removes these from the input, so they can mark a meaningful - ' or ".
_MINUS, _FEET, _INCHES = "\u2212", "\u2032", "\u2033"

_ALPHABETS = r"\p{Latin}\p{Greek}\p{Cyrillic}"  # whose accents are removed
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_OTHER_LETTER = rf"[^\PL{_ALPHABETS}{_UNSPACED}]"
_NUMBER = "[0-9]+(?:[./][0-9]+)*"
_ASCII_SYMBOL = f"[#$%&*+<=>@^~{_MINUS}{_FEET}{_INCHES}]"
# Emoji and mathematical and currency signs count, but not ©, ®, | or the replacement character.
_SYMBOL = rf"{_ASCII_SYMBOL}|[‰‱§\x{{1f3fb}}-\x{{1f3ff}}]|[^\PS\p{{Sk}}©®|\x{{fffd}}]"
_ASCII_WORD = f"{_MINUS}?(?:{_NUMBER}|[a-z])+|{_ASCII_SYMBOL}+"
_WORD = (
    rf"{_MINUS}?(?:(?:{_NUMBER}|[{_ALPHABETS}\pN])\pM*)+"
    rf"|[{_UNSPACED}][{_UNSPACED}\pM]*"
    rf"|{_OTHER_LETTER}(?:{_OTHER_LETTER}|\pM)*"
    rf"|(?:{_SYMBOL})+"
)
# A compound is a sequence of numbers, or a code with a hyphen between digits. It has a token for
# each part, and one for their order, so that "1-2" differs from "2-1" and "1:2".
_SEPARATOR = r"[\s(),:-]"
_NUMBER_SEQUENCE = rf"\b{_NUMBER}(?:{_SEPARATOR}+{_NUMBER})+\b"
_HYPHENATED_CODE = (
    rf"(?:{_NUMBER}-)+[0-9./]*[a-z][a-z0-9./-]*|[0-9./]*[a-z][a-z0-9./]*-[a-z0-9./-]+"
)
_MIN_JOINED_LENGTH = 5  # from which a compound is also a word: "123-4567" is like "1234567"
_JOINED_PART_WEIGHT = 0.25  # low, because the trigrams of that word already cover each part

type Replacement = tuple[str, str]  # the pattern and replacement of regexp_replace

# Tabs replace the spaces after a number, so that a number sequence stays in one piece.
_SPACES_AFTER_NUMBER = r"(\pN[^0-9A-Za-z ]{0,3}) +(?:([^0-9A-Za-z ]) +)?", "\\1\t\\2\t"
_BEFORE_MAPPING: tuple[Replacement, ...] = (
    (f"[{IGNORABLE_CHARACTERS}™℠]", ""),  # NFKC would append "TM" to the word
    # NFKC alone would turn "1½" into "11/2", and "10²" into "102".
    (r"(\p{Nd})([¼-¾⅐-⅟])", r"\1 \2"),
    (r"(\p{Nd})([⁰¹²³⁴-⁹⁺⁻])", r"\1^\2"),
)
_ALPHANUMERIC = r"0-9a-z\x{c0}-\x{1fff}"  # approximate, because \pL is slow to compile
_GRADE = "(?:[a-z]{1,2}|aaa|bbb|ccc)"  # or a blood type, whose trailing minus counts: "AB-"
_MEANINGFUL_PUNCTUATION: tuple[Replacement, ...] = (
    (rf"(^|[^{_ALPHANUMERIC}.)])\.([0-9])", r"\10.\2"),  # ".5" is "0.5"
    (rf"""(^|[^{_ALPHANUMERIC}.)%°'"+-]|\b[0-9]+e)-([$€£¥]?)([0-9])""", rf"\1\2{_MINUS}\3"),
    (r"^,([0-9])", r"0,\1"),  # the same with a decimal comma
    (r"\b([0-9]{2,4})\.([0-9]{3,4})\.([0-9]{4})\b", r"\1-\2-\3"),  # a phone number
    (rf"((?:^|[\s(]){_GRADE})-($|[\s,)])", rf"\1{_MINUS}\2"),
    (r"""([0-9])(?:"|['`]{2})""", rf"\1{_INCHES}"),
    (r"([0-9])['`]([^a-z]|$)", rf"\1{_FEET}\2"),
)
# "KX-TG/9" and "KXTG9" are one code, but neither "2.5" nor "2-5" is "25".
_JOINERS: tuple[Replacement, ...] = (
    (r"([^0-9]|^)[-./'`]+", r"\1"),
    (r"[-./'`]+([^0-9]|$)", r"\1"),
)


def split_on_spaces(text: Expression) -> Expression:
    """Split `text` at its spaces into rows. No piece contains a space."""
    text = _apply_replacements(text, [_SPACES_AFTER_NUMBER])
    return sa.func.unnest(sa.func.string_split(text, " "), type_=sa.Text)


def build_tokens(
    ctes: CTEBuilder, pieces: sa.FromClause, kind: str, *, is_ascii: bool
) -> sa.FromClause:
    """Select (key, token, amount) for each token of each `piece` in `pieces`.

    The key is the first column of `pieces`. It is repeated for each token, so it must be short.
    `is_ascii` omits the character mapping and the Unicode patterns, which are slow to compile.
    """
    texts = _normalize_pieces(ctes, pieces, is_ascii=is_ascii)
    words, compounds = _extract_words(ctes, texts, kind, is_ascii=is_ascii)

    def select_tokens(rows: sa.FromClause, token: Expression, weight: Expression = _ONE) -> Query:
        key = rows.c.key.label(pieces.c[0].name)
        return sa.select(key, token.label("token"), weight.label("amount"))

    word: Expression = words.c.word
    is_spaced = ~words.c.is_unspaced
    part = _extract_matches(compounds.c.match, "[a-z0-9./]+")
    part_weight = sa.case((compounds.c.is_joined, _JOINED_PART_WEIGHT), else_=1.0)
    sequence = _apply_replacements(compounds.c.match, [(rf"{_SEPARATOR}{{2,}}|[\s()]", "-")])
    # A grade keeps its minus in one more token, so that "A+ B-" differs from "A- B+".
    negative_grade = _extract_matches(texts.c.text, f"^{_GRADE}-,?$")
    queries = [
        select_tokens(compounds, sequence),
        select_tokens(texts, sa.func.rtrim(negative_grade, ",")),
    ]
    if not is_ascii:
        # These scripts do not delimit words, so their tokens are unigrams and bigrams.
        unspaced = (select_tokens(words, _extract_ngrams(word, size)) for size in (1, 2))
        queries += [query.where(~is_spaced) for query in unspaced]
    if kind == "trigrams":
        weight = sa.case((_has_match(word, "[0-9][a-z]|[a-z][0-9]"), CODE_WEIGHT), else_=1)
        part, word = (sa.func.concat(EDGE, text, EDGE, type_=sa.Text) for text in (part, word))
        # In a CTE of its own, or the pattern would scan the word again for each trigram.
        query = sa.select(words.c.key, word.label("word"), weight.label("weight"))
        padded = ctes.add_cte(
            "padded_words", query.where(is_spaced, ~words.c.is_symbol), materialized=True
        )
        queries.append(select_tokens(padded, _extract_ngrams(padded.c.word, 3), padded.c.weight))
    queries.append(select_tokens(words, word).where(is_spaced))
    queries.append(select_tokens(compounds, part, part_weight))
    return ctes.add_cte("tokens", sa.union_all(*queries))


def _extract_words(
    ctes: CTEBuilder, texts: sa.FromClause, kind: str, *, is_ascii: bool
) -> tuple[sa.FromClause, sa.FromClause]:
    """Select words as (key, word, is_unspaced, is_symbol), compounds as (key, match, is_joined)."""
    text = _apply_replacements(texts.c.text, _MEANINGFUL_PUNCTUATION)
    pattern = f"{_NUMBER_SEQUENCE}|{_ASCII_WORD if is_ascii else _WORD}"
    if kind == "trigrams":
        text, pattern = _apply_replacements(text, _JOINERS), f"{_HYPHENATED_CODE}|{pattern}"
    match = _extract_matches(text, pattern).label("match")
    matches = ctes.add_cte("matches", sa.select(texts.c.key, match), materialized=True)

    is_compound = _has_match(matches.c.match, _SEPARATOR)
    word = _apply_replacements(matches.c.match, [(_SEPARATOR, "")])
    is_joined = sa.func.length(word) >= _MIN_JOINED_LENGTH if kind == "trigrams" else sa.false()
    compounds = sa.select(matches, is_joined.label("is_joined")).where(is_compound)
    query = sa.select(matches.c.key, word.label("word")).where(~is_compound | is_joined)
    words = ctes.add_cte("words", query)

    word = words.c.word
    is_unspaced = sa.false() if is_ascii else _has_match(word, f"^[{_UNSPACED}]")
    is_symbol = _has_match(word, f"^(?:{_ASCII_SYMBOL if is_ascii else _SYMBOL})+$")
    if not is_ascii:
        is_alphabetic = _has_match(word, f"^[{_ALPHABETS}0-9{_MINUS}]")
        word = sa.case((is_alphabetic, sa.func.strip_accents(word)), else_=word)
    flags = is_unspaced.label("is_unspaced"), is_symbol.label("is_symbol")
    flagged = sa.select(words.c.key, word.label("word"), *flags)
    unaccented_words = ctes.add_cte("unaccented_words", flagged, materialized=True)
    return unaccented_words, ctes.add_cte("compounds", compounds)


def _normalize_pieces(ctes: CTEBuilder, pieces: sa.FromClause, *, is_ascii: bool) -> sa.FromClause:
    """Select (key, text) in lower case and NFKC. DuckDB has only NFC, so this joins a mapping."""
    key, piece = pieces.c[0].label("key"), pieces.c.piece
    lower_case = sa.select(key, sa.func.lower(piece).label("text"))
    if is_ascii:
        return ctes.add_cte("normalized_pieces", lower_case)

    # One string keeps the statement short. Each entry is a character followed by its replacement.
    packed = "\t".join(source + target for source, target in get_character_mapping().items())
    entries = sa.select(sa.func.unnest(sa.func.string_split(packed, "\t")).label("entry"))
    entry = ctes.add_cte("mapping_entries", entries).c.entry
    source, target = sa.func.left(entry, 1), sa.func.substr(entry, 2)
    mapping = ctes.add_cte("mapping", sa.select(source.label("source"), target.label("target")))

    is_ascii_piece = sa.func.strlen(piece) == sa.func.length(piece)
    composed = sa.func.nfc_normalize(_apply_replacements(piece, _BEFORE_MAPPING))
    split = sa.select(key, sa.func.string_split(composed, "").label("characters"))
    lists = ctes.add_cte("character_lists", split.where(~is_ascii_piece)).c
    character = sa.func.unnest(lists.characters).label("character")
    index = sa.func.generate_subscripts(lists.characters, 1).label("index")
    characters = ctes.add_cte("characters", sa.select(lists.key, character, index))
    replacement = sa.func.coalesce(mapping.c.target, characters.c.character)
    text = sa.func.string_agg(replacement, "").aggregate_order_by(characters.c.index)
    mapped = (
        sa.select(characters.c.key, sa.func.lower(sa.func.nfc_normalize(text)))
        .outerjoin_from(characters, mapping, mapping.c.source == characters.c.character)
        .group_by(characters.c.key)
    )
    return ctes.add_cte("normalized_pieces", sa.union_all(lower_case.where(is_ascii_piece), mapped))


def _extract_ngrams(text: Expression, size: int) -> Expression:
    """Unnest each run of `size` characters. `substr` at each offset would take quadratic time."""
    characters = sa.func.string_split(text, "")
    slices = (sa.func.list_slice(characters, 1 + shift, shift - size) for shift in range(size))
    return sa.func.concat(*map(sa.func.unnest, slices), type_=sa.Text)


def _extract_matches(text: Expression, pattern: str) -> Expression:
    """Unnest each match of `pattern` in `text`."""
    return sa.func.unnest(sa.func.regexp_extract_all(text, pattern), type_=sa.Text)


def _has_match(text: Expression, pattern: str) -> sa.ColumnElement[bool]:
    return sa.func.regexp_matches(text, pattern, type_=sa.Boolean)


def _apply_replacements(text: Expression, replacements: Iterable[Replacement]) -> Expression:
    for pattern, replacement in replacements:
        text = sa.func.regexp_replace(text, pattern, replacement, "g", type_=sa.Text)
    return text
