"""Gower's similarity in plain Python, for values that are already in normal form."""

import math
from collections import Counter
from datetime import date


def compute_jaro_winkler(left, right):
    window = max(0, max(len(left), len(right)) // 2 - 1)
    left_matches, right_indexes = [], set()
    for index, letter in enumerate(left):
        for other in range(max(0, index - window), min(len(right), index + window + 1)):
            if other not in right_indexes and right[other] == letter:
                left_matches.append(letter)
                right_indexes.add(other)
                break
    if not (count := len(left_matches)):
        return 0
    right_matches = [right[index] for index in sorted(right_indexes)]
    transpositions = sum(a != b for a, b in zip(left_matches, right_matches, strict=True)) // 2
    jaro = (count / len(left) + count / len(right) + (count - transpositions) / count) / 3
    prefix_length = max(
        size for size in range(5) if left[:size] == right[:size] and size <= len(left)
    )
    return jaro + 0.1 * prefix_length * (1 - jaro) if jaro > 0.7 else jaro


def compute_edit_distance(left, right):
    previous = list(range(len(right) + 1))
    for index, letter in enumerate(left, 1):
        current = [index]
        for other, other_letter in enumerate(right):
            substitution = previous[other] + (letter != other_letter)
            current.append(min(substitution, previous[other + 1] + 1, current[-1] + 1))
        previous = current
    return previous[-1]


def extract_tokens(text):
    """Return the padded words of a text of lower-case letters, and their trigrams."""
    words = [f"_{word}_" for word in text.split()]
    return {*words, *(word[start : start + 3] for word in words for start in range(len(word) - 2))}


def build_comparator(field_type, column):
    """Return the similarity function of a field whose present values are `column`."""
    if field_type == "name":
        return compute_jaro_winkler
    if field_type == "code":
        return lambda a, b: 1 - compute_edit_distance(a, b) / max(len(a), len(b))
    if field_type == "category":

        def compute_jaccard(*values):
            left, right = ({*value.split("|")} for value in values)
            return len(left & right) / len(left | right)

        return compute_jaccard
    if field_type == "text":
        frequencies = Counter(token for text in column for token in extract_tokens(text))

        def compute_dot(left, right):
            tokens = extract_tokens(left) & extract_tokens(right)
            idfs = (math.log((1 + len(column)) / (1 + frequencies[token])) + 1 for token in tokens)
            return sum(idf**2 for idf in idfs)

        return lambda a, b: compute_dot(a, b) / math.sqrt(compute_dot(a, a) * compute_dot(b, b))
    convert = float if field_type == "number" else lambda text: date.fromisoformat(text).toordinal()
    value_range = max(map(convert, column)) - min(map(convert, column))
    return lambda a, b: max(0, 1 - abs(convert(a) - convert(b)) / value_range)


class GowerReference:
    def __init__(self, rows, types, weights):
        self.weights = {name: weights.get(name, 1) for name in types}
        self.comparators = {
            name: build_comparator(field_type, [row[name] for row in rows if row[name] is not None])
            for name, field_type in types.items()
        }

    def compare_fields(self, left, right):
        return {
            name: compare(left[name], right[name])
            for name, compare in self.comparators.items()
            if left.get(name) is not None and right.get(name) is not None
        }

    def score_pair(self, left, right, min_overlap=None):
        """Return (score or None, overlap)."""
        similarities = self.compare_fields(left, right)
        if len(similarities) < (min_overlap or len(self.weights) // 2 + 1):
            return None, len(similarities)
        total = sum(self.weights[name] * value for name, value in similarities.items())
        return total / sum(self.weights[name] for name in similarities), len(similarities)

    def rank_rows(self, left, candidates, min_overlap=None):
        """Return (id, score, overlap) for the `candidates` that have a score, best first."""
        scored = [(row["id"], *self.score_pair(left, row, min_overlap)) for row in candidates]
        defined = [row for row in scored if row[1] is not None]
        return sorted(defined, key=lambda row: (-round(row[1], 9), -row[2], row[0]))
