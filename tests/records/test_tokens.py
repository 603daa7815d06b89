"""Which texts are equal after tokenization, and which are not."""

import unicodedata

import pytest

import sqlsim
from sqlsim.sources.characters import get_character_mapping
from sqlsim.sources.words import split_words

DIFFERENT = [
    ("Galaxy S21+", "Galaxy S21"),
    (".5 mg", "5 mg"),
    ("dose (.5mg)", "dose (5mg)"),
    ("-18 C", "18 C"),
    ("\u221218 °C", "18 °C"),
    ("温度-18", "温度18"),
    ("-.5", ".5"),
    ("-$40", "$40"),
    ("from -5 to 10", "from 5 to -10"),
    ("1e-5", "1e5"),
    ("1-2", "12"),
    ("1-2", "2-1"),
    ("10-20mg", "1020mg"),
    ("2024-01-02", "2024-02-01"),
    ("1:2", "1/2"),
    ("2.5", "5.2"),
    ("1,5 l", "5,1 l"),
    ("C++", "C#"),
    ("C++", "C+"),
    ("C#", "C"),
    ("type AB-", "type AB"),
    ("BBB- bond", "BBB bond"),
    ("A+ B-", "A- B+"),
    (",5 mg", "5 mg"),
    ("milk 2%", "milk 2"),
    ("R&D", "R D"),
    ("gift card $50", "gift card €50"),
    ("age <5", "age >5"),
    ("±5 V", "5 V"),
    ("cable 6'", 'cable 6"'),
    ("1½ cups", "11/2 cups"),
    ("½ cup", "¼ cup"),
    ("10²", "102"),
    ("★★★", "★★"),
    ("mug 🐱", "mug 🐶"),
]
EQUIVALENT_WORDS = [
    ("60 m²", "60 m2"),
    ("o\ufb03ce", "office"),
    ("ﾊﾟｿｺﾝ", "パソコン"),
    ("5 \u00b5g", "5 \u03bcg"),
    ("𝐁𝐨𝐥𝐝 Ⅷ ㎏", "bold viii kg"),
    ("Kaffee\u00admühle", "Kaffeemühle"),
    ("Tisch\u200bdecke", "Tischdecke"),
    ("\ufeffTee\u2060kanne\u200e", "Teekanne"),
    ("cafe\u200d\u0301", "café"),
    ("green\u00a0tea", "green tea"),
    *((f"QB{dash}77", "QB-77") for dash in "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d"),
    *((f"O{mark}Neil", "O'Neil") for mark in "`\u00b4\u02bb\u02bc\u2018\u2019\u2032\uff07"),
]
EQUIVALENT = [
    *EQUIVALENT_WORDS,
    ("020 7946 0958", "020-7946-0958"),
    ("(020) 7946\u00a00958", "０２０ ７９４６ ０９５８"),
    ("pages 10 \u2013 20", "pages 10-20"),
    ("Suite 5, 100 Main St.", "Suite 5 100 Main St"),
    (".5 mg", "0.5 mg"),
    ("\u221218 ℃", "-18 °C"),
    ("1½ cups", "1-1/2 cups"),
    ("10²", "10^2"),
    ("2 %", "2%"),
    ("Acme™", "Acme"),
    ("020.7946.0958", "020 7946 0958"),
    ("AT&T", "AT & T"),
    ("15\u2033 screen", "15\u201d screen"),
    ("٤٢", "42"),
    ("Acme® | Anvil - red!", "acme anvil red"),
    ("I \u2764\ufe0f tea", "I \u2764 tea"),
]


def score_pairs(pairs, tokens):
    """Return the score of each pair of texts, from one match within each pair."""
    db = sqlsim.connect()
    left, right = (
        db.records({"t": list(texts), "pair": list(range(len(pairs)))}, text="t", tokens=tokens)
        for texts in zip(*pairs, strict=True)
    )
    matches = left.match(right, within="pair", unmatched=True)
    return {pair: row.score or 0 for pair, row in zip(pairs, matches, strict=True)}


@pytest.mark.parametrize("tokens", ["trigrams", "words"])
def test_meaningful_symbols_lower_the_score(tokens):
    scores = score_pairs(DIFFERENT, tokens)
    assert {pair: score for pair, score in scores.items() if score > 0.99} == {}


@pytest.mark.parametrize("tokens", ["trigrams", "words"])
def test_equivalent_spellings_score_one(tokens):
    scores = score_pairs(EQUIVALENT, tokens)
    assert {pair: score for pair, score in scores.items() if score != pytest.approx(1)} == {}


def test_every_character_equals_its_nfkc_form():
    characters = [
        character
        for character in map(chr, range(0x110000))
        if not unicodedata.is_normalized("NFKC", character)
        and character not in "\u00b4\u1ffd"  # acute accents, which are typed as apostrophes
        and character not in "™℠"  # trademark signs, which are ignored
    ]
    pairs = [
        (f"q{character}q", unicodedata.normalize("NFKC", f"q{character}q"))
        for character in characters
    ]
    scores = score_pairs(pairs, "words")
    assert [pair for pair, score in scores.items() if score != pytest.approx(1)] == []
    assert not any("\t" in target for target in get_character_mapping().values())


def test_an_ascii_query_has_the_tokens_of_the_same_stored_text():
    texts = [text for text, _ in DIFFERENT if text.isascii()]
    texts.append("15'' or 6` O`Neil")
    records = sqlsim.connect().records({"t": texts}, text="t")
    scores = {text: records.neighbors(text=text, k=1)[0].score for text in texts}
    assert scores == pytest.approx(dict.fromkeys(texts, 1))


def test_groups_join_equivalent_spellings():
    names = ["Tee\u00adkanne", "Teekanne", "D\u00b4Arcy", "D'Arcy", "Note 9+", "Note 9"]
    records = sqlsim.connect().records({"name": names}, text="name")
    assert records.groups(min_score=0.99) == [(1, 1), (2, 1), (3, 3), (4, 3)]


@pytest.mark.parametrize(
    "text",
    [
        "".join(chr(0x4E00 + index * 7 % 9973) for index in range(30_000)),
        ",".join(f"w{index}" for index in range(6_000)),
        " ".join(map(str, range(6_000))),
        "acgt" * 8_000,
    ],
    ids=["chinese", "commas", "numbers", "one word"],
)
def test_a_long_piece_of_text_fits_in_little_memory(text):
    db = sqlsim.connect(memory_limit="100MB")
    records = db.records({"t": [text, text[:-50], "other"]}, text="t")
    assert [row.id for row in records.neighbors(1)] == [2]


@pytest.mark.parametrize(("variant", "plain"), EQUIVALENT_WORDS)
def test_documents_have_the_same_words_for_equivalent_spellings(variant, plain):
    assert split_words(variant) == split_words(plain)
