"""Precision and recall of the best matches at some thresholds, as a Markdown table."""

import duckdb

import sqlsim
from benchmarks.datasets import SHARED

THRESHOLDS = (0, 0.3, 0.5, 0.7, 0.9)
COMPARISONS = (
    ("abt-buy", ["name"]),
    ("walmart-amazon", ["title"]),
    ("walmart-amazon", ["title", "modelno", "brand"]),
)


def main() -> None:
    print("| data |", *(f"≥ {threshold} |" for threshold in THRESHOLDS))
    print("|---" * (1 + len(THRESHOLDS)) + "|")
    for name, columns in COMPARISONS:
        directory, db = SHARED / "data" / "records" / name, sqlsim.connect()
        true_pairs = {*duckdb.read_csv(str(directory / "matches.csv"), sep="|").fetchall()}
        left, right = (
            db.records(directory / f"{side}.csv", text=columns) for side in name.split("-")
        )
        for one_to_one in (False, True):
            matches, cells = left.match(right, one_to_one=one_to_one), []
            for threshold in THRESHOLDS:
                predicted_pairs = {row[:2] for row in matches if (row.score or 0) >= threshold}
                true_positive_count = len(predicted_pairs & true_pairs)
                precision = true_positive_count / len(predicted_pairs)
                recall = true_positive_count / len(true_pairs)
                cells.append(f"{precision:.2f} / {recall:.2f} |")
            label = f"{name.title()}: {', '.join(f'`{column}`' for column in columns)}"
            print(f"| {label}{'; one to one' * one_to_one} |", *cells)


if __name__ == "__main__":
    main()
