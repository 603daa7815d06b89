"""Unicode normalization rules that are shared by records and documents."""

import unicodedata
from functools import cache

MAX_MAPPED_CODE_POINT = 0x1FFFF  # higher planes have no compatibility characters or digits

# The body of a regex character class, valid in Python and RE2: the soft hyphen, zero-width and
# directional controls, fillers, variation selectors and the Arabic tatweel.
IGNORABLE_CHARACTERS = (
    "\u00ad\u034f\u061c\u0640\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e"
    "\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0100-\U000e01ef"
)

# Variants that NFKC leaves distinct. NFKC would turn U+00B4 into a space and a combining accent.
PUNCTUATION_VARIANTS = frozendict(
    dict.fromkeys("`\u00b4\u02b9\u02bb\u02bc\u02bd\u2018\u2019\u201a\u201b\u2032\u2035", "'")
    | dict.fromkeys("\u02ba\u201c\u201d\u201e\u201f", '"')
    | dict.fromkeys("\u2043\u2212", "-")
    | dict.fromkeys("\u2044\u2215", "/")
    | {"\u00d7": "x", "\u066b": ".", "\u301c": "~"}
)

# Letters that neither `lower` nor `strip_accents` reduces to a base letter.
_LETTER_VARIANTS = frozendict(
    dict(zip("łøđðıħς", "loddihσ", strict=True)) | {"ß": "ss", "æ": "ae", "œ": "oe", "þ": "th"}
)


@cache
def get_character_mapping() -> frozendict[str, str]:
    """Map each character that has a plainer equivalent to it, in lower case.

    Applying the mapping and then NFC gives NFKC, with one form of each dash, quote and digit.

    >>> [get_character_mapping()[character] for character in "ﬃ²–ẞ"]
    ['ffi', '2', '-', 'ss']
    """
    variants = {**PUNCTUATION_VARIANTS, **_LETTER_VARIANTS, "\u0640": ""}  # NFKC can yield tatweel
    compatibility_characters = []
    for character in map(chr, range(0x80, MAX_MAPPED_CODE_POINT + 1)):
        category = unicodedata.category(character)
        if category == "Pd":
            variants.setdefault(character, "-")
        elif category == "Nd":
            variants[character] = str(unicodedata.decimal(character))
        elif category == "Lu" and character.lower() in _LETTER_VARIANTS:
            variants[character] = _LETTER_VARIANTS[character.lower()]
        if not unicodedata.is_normalized("NFKC", character):
            compatibility_characters.append(character)
    translation = str.maketrans(variants)
    mapping = {
        character: normalized.lower().translate(translation)
        for character in compatibility_characters
        if (normalized := unicodedata.normalize("NFKC", character))
        != unicodedata.normalize("NFC", character)
    }
    return frozendict(mapping | variants)
