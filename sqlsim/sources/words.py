"""Splits a document into words."""

import re
import unicodedata

from sqlsim.sources.characters import IGNORABLE_CHARACTERS, PUNCTUATION_VARIANTS
from sqlsim.storage.schema import MAX_ID_LENGTH

_IGNORABLE = re.compile(f"[{IGNORABLE_CHARACTERS}]")
# Some apostrophes are letters in Unicode, and NFKC turns U+00B4 into a combining mark.
_APOSTROPHE = re.compile(
    f"[{''.join(variant for variant, base in PUNCTUATION_VARIANTS.items() if base == "'")}]"
)


def split_words(text: str) -> list[str]:
    """Return the runs of letters and digits with their combining marks, in lower case and NFKC.

    >>> split_words("A cat's Café")
    ['a', 'cat', 's', 'café']
    """
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _APOSTROPHE.sub("'", _IGNORABLE.sub("", text)))
    text = text.lower()
    # Python's \w leaves marks out, and its patterns have no class for them.
    marks = "".join(sorted(char for char in set(text) if unicodedata.category(char)[0] == "M"))
    words = re.findall(rf"\w[\w{marks}]*", text)
    return [word for word in words if len(word) <= MAX_ID_LENGTH]
