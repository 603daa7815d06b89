"""A seeded generator of people, with the features that make real tables hard to deduplicate.

Names follow a Zipf law, a postcode determines its town, and the members of a household share an
address and usually a surname. A duplicate has typos and gaps, and sometimes swapped names or a new
address. `person` is the ground truth.
"""

import random
from datetime import date, timedelta
from itertools import accumulate
from string import ascii_lowercase, digits

import pyarrow as pa

FIELDS = ("first_name", "surname", "born", "address", "town", "postcode", "email")
SYLLABLES = [
    onset + vowel + coda
    for onset in ("b", "ch", "d", "f", "g", "h", "j", "k", "l", "m", "n", "p", "r", "s", "t", "w")
    for vowel in "aeiou"
    for coda in ("", "", "n", "r", "l", "s")
]
STREET_SUFFIXES = ("Street", "Road", "Lane", "Avenue", "Close")
DOMAINS = ("example.com", "example.org", "mail.example", "post.example")
TYPO_RATE, GAP_RATE, SWAP_RATE, MOVE_RATE = 0.12, 0.05, 0.03, 0.05


class ZipfWords:
    """`word_count` invented words, drawn with probability proportional to 1 / (rank + 5)."""

    def __init__(self, generator: random.Random, word_count: int) -> None:
        self._generator = generator
        self._words = [
            "".join(generator.choices(SYLLABLES, k=generator.choice((2, 2, 3)))).title()
            for _ in range(word_count)
        ]
        self._cumulative_weights = [*accumulate(1 / (rank + 5) for rank in range(word_count))]

    def draw_word(self) -> str:
        return self._generator.choices(self._words, cum_weights=self._cumulative_weights)[0]


def generate_people(
    row_count: int, duplicate_share: float = 0.2, household_share: float = 0.3, seed: int = 0
) -> pa.Table:
    """Return `row_count` shuffled rows of (id, *FIELDS, person).

    `duplicate_share` of the people have more than one row, and `household_share` of them live
    with the previous person.
    """
    generator = random.Random(seed)
    first_names, surnames, streets, towns = (
        ZipfWords(generator, word_count) for word_count in (1000, 20_000, 5000, 300)
    )
    postcodes = [
        (towns.draw_word(), str(code))
        for code in generator.sample(range(10_000, 100_000), min(50_000, 20 + row_count // 25))
    ]

    def draw_home() -> tuple[str, str, str]:
        street = f"{streets.draw_word()} {generator.choice(STREET_SUFFIXES)}"
        return f"{generator.randint(1, 150)} {street}", *generator.choice(postcodes)

    rows = []
    surname, home = surnames.draw_word(), draw_home()
    for person in range(row_count):
        if generator.random() >= household_share:
            surname, home = surnames.draw_word(), draw_home()
        elif generator.random() < 0.2:
            surname = surnames.draw_word()
        first_name = first_names.draw_word()
        born = date(1935, 1, 1) + timedelta(days=generator.randrange(26_000))
        mailbox = f"{first_name[: generator.choice((1, 9))]}.{surname}{generator.randrange(100)}"
        email = f"{mailbox}@{generator.choice(DOMAINS)}".lower()
        original = [first_name, surname, born.isoformat(), *home, email]
        versions = [original]
        if generator.random() < duplicate_share:
            for _ in range(generator.choice((1, 1, 1, 2, 3))):
                version = original.copy()
                if generator.random() < MOVE_RATE:
                    version[3:6] = draw_home()
                if generator.random() < SWAP_RATE:
                    version[:2] = surname, first_name
                versions.append([_add_typo(generator, value) for value in version])
        for version in versions:
            cells = [None if generator.random() < GAP_RATE else value for value in version]
            if generator.random() < 0.3:
                cells[-1] = None
            rows.append((*cells, person))
        if len(rows) >= row_count:
            break
    del rows[row_count:]
    generator.shuffle(rows)
    columns = dict(zip((*FIELDS, "person"), zip(*rows, strict=True), strict=True))
    return pa.table({"id": range(row_count), **columns})


def _add_typo(generator: random.Random, value: str) -> str:
    """With probability `TYPO_RATE`, substitute, transpose, delete or insert one character."""
    if generator.random() >= TYPO_RATE:
        return value
    index = generator.choice([index for index, symbol in enumerate(value) if symbol.isalnum()])
    head, symbol, tail = value[:index], value[index], value[index + 1 :]
    if symbol.isdigit():
        return head + generator.choice(digits) + tail
    letter = generator.choice(ascii_lowercase)
    edits = (letter + tail, tail[:1] + symbol + tail[1:], tail, symbol + letter + tail)
    return head + generator.choice(edits)
