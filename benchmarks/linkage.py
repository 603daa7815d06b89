"""The quality of record linkage with default options: `python -m benchmarks.linkage [NAME ...]`.

Each set is measured whole, and thinned until 5%, 1% and none of its rows have a duplicate. The
calibration columns give the share of true pairs among those scored near 0.5, 0.9 and 0.99.
"""

import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import duckdb
import pyarrow as pa

import sqlsim
from benchmarks import people
from benchmarks.datasets import SHARED

DATA_DIRECTORY = SHARED / "data"
DUPLICATE_SHARES = (0.05, 0.01, 0.0)
CALIBRATION_RANGES = {"0.5": (0.35, 0.65), "0.9": (0.8, 0.97), "0.99": (0.97, 0.999)}
FEBRL_FIELDS = ("given_name", "surname", "date_of_birth", "address_1", "postcode")
ALL_FEBRL_FIELDS = (*FEBRL_FIELDS, "street_number", "address_2", "suburb", "state", "soc_sec_id")

type Row = tuple[object, Sequence[str | None]]  # the true entity, and the fields' values


@dataclass(frozen=True)
class Dataset:
    """A row's id is its index. Without `right`, `left` is to be deduplicated."""

    field_names: Sequence[str]
    left: Sequence[Row]
    right: Sequence[Row] | None = None


def read_csv(path: str, **options) -> list[dict[str, str | None]]:
    relation = duckdb.read_csv(str(DATA_DIRECTORY / path), all_varchar=True, **options)
    names = [name.strip() for name in relation.columns]
    return [dict(zip(names, row, strict=True)) for row in relation.fetchall()]


def to_rows(records, field_names: Sequence[str], get_entity: Callable) -> list[Row]:
    return [(get_entity(record), [record[name] for name in field_names]) for record in records]


def load_fake_1000() -> Dataset:
    names = ("first_name", "surname", "dob", "city", "email")
    return Dataset(
        names, to_rows(read_csv("people/fake_1000.csv"), names, lambda row: row["cluster"])
    )


def load_febrl(field_names: Sequence[str], *suffixes: str) -> Dataset:
    tables = (read_csv(f"people/febrl_dataset{suffix}.csv") for suffix in suffixes)
    rows = (
        to_rows(table, field_names, lambda row: row["rec_id"].split("-")[1]) for table in tables
    )
    return Dataset(field_names, *rows)


def load_cora() -> Dataset:
    entities = {}
    for pair in read_csv("records/cora/matches.csv", sep="|", header=False):
        low, high = sorted(map(int, pair.values()))  # the pairs are transitively closed
        entities[high] = min(low, entities.get(high, low))
    names = ("author", "title", "venue", "year")
    records = read_csv("records/cora/cora.csv", sep="|", quotechar="", null_padding=True)
    return Dataset(
        names,
        to_rows(records, names, lambda row: entities.get(index := int(row["Entity Id"]), index)),
    )


def load_products(directory: str, field_names: Sequence[str]) -> Dataset:
    left, right, matches = (
        read_csv(f"records/{directory}/{name}.csv", sep="|", quotechar="")
        for name in (*directory.split("-"), "matches")
    )
    left_ids = {match["D2"]: match["D1"] for match in matches}
    return Dataset(
        field_names,
        to_rows(left, field_names, lambda row: row["id"]),
        to_rows(right, field_names, lambda row: left_ids.get(row["id"], f"right {row['id']}")),
    )


def load_people(row_count: int, field_names: Sequence[str] = people.FIELDS, **options) -> Dataset:
    records = people.generate_people(row_count, **options).to_pylist()
    return Dataset(field_names, to_rows(records, field_names, lambda row: row["person"]))


def merge_fields(load: Callable[[], Dataset], **sources: Sequence[str]) -> Dataset:
    """Return the data set with each new field as the concatenation of its `sources`."""
    dataset = load()

    def merge_rows(rows: Sequence[Row]) -> list[Row]:
        records = (
            (entity, dict(zip(dataset.field_names, values, strict=True))) for entity, values in rows
        )
        return [
            (
                entity,
                [
                    " ".join((record[name] or "").strip() for name in names)
                    for names in sources.values()
                ],
            )
            for entity, record in records
        ]

    return Dataset(
        [*sources], merge_rows(dataset.left), dataset.right and merge_rows(dataset.right)
    )


def stack_tables(load: Callable[[], Dataset]) -> Dataset:
    """Return both tables of a link as one table to deduplicate."""
    dataset = load()
    return Dataset(dataset.field_names, [*dataset.left, *dataset.right])


LOADERS: dict[str, Callable[[], Dataset]] = {
    "fake_1000": load_fake_1000,
    "febrl3": partial(load_febrl, FEBRL_FIELDS, "3"),
    "febrl3-all": partial(load_febrl, ALL_FEBRL_FIELDS, "3"),
    "febrl4": partial(load_febrl, FEBRL_FIELDS, "4a", "4b"),
    "febrl4-all": partial(load_febrl, ALL_FEBRL_FIELDS, "4a", "4b"),
    "cora": load_cora,
    "abt-buy": partial(load_products, "abt-buy", ("name", "price")),
    "walmart-amazon": partial(
        load_products, "walmart-amazon", ("title", "modelno", "brand", "price")
    ),
    "people-7000": partial(load_people, 7000),
    "people-7000-no-email": partial(load_people, 7000, people.FIELDS[:-1]),
    "people-50000": partial(load_people, 50_000),
}
FEBRL_LINES = {
    "name": ("given_name", "surname"),
    "address": ("street_number", "address_1", "address_2", "suburb", "postcode"),
}
PEOPLE_LINES = {"name": ("first_name", "surname"), "address": ("address", "town", "postcode")}
LOADERS |= {
    "febrl3-lines": partial(merge_fields, LOADERS["febrl3-all"], **FEBRL_LINES),
    "febrl4-lines": partial(merge_fields, LOADERS["febrl4-all"], **FEBRL_LINES),
    "febrl3-address": partial(merge_fields, LOADERS["febrl3-all"], address=FEBRL_LINES["address"]),
    "people-7000-lines": partial(
        merge_fields, LOADERS["people-7000"], **PEOPLE_LINES, born=["born"]
    ),
    "abt-buy-stacked": partial(stack_tables, LOADERS["abt-buy"]),
    "walmart-amazon-title": partial(load_products, "walmart-amazon", ("title",)),
}


def thin_dataset(dataset: Dataset, duplicate_share: float) -> Dataset:
    """Remove rows until about `duplicate_share` of the left rows have a duplicate or a match."""
    generator = random.Random(0)
    if dataset.right is not None:
        matched = sorted(
            {entity for entity, _ in dataset.left} & {entity for entity, _ in dataset.right}
        )
        generator.shuffle(matched)
        # Each other entity stays in only one table, so that neither table becomes empty.
        kept_count = round(duplicate_share * (len(dataset.left) - len(matched) / 2))
        left_only, right_only = set(matched[kept_count::2]), set(matched[kept_count + 1 :: 2])
        left = [row for row in dataset.left if row[0] not in right_only]
        return replace(
            dataset, left=left, right=[row for row in dataset.right if row[0] not in left_only]
        )
    groups = defaultdict(list)
    for row in dataset.left:
        groups[row[0]].append(row)
    shuffled = generator.sample([*groups.values()], len(groups))
    pair_count = round(duplicate_share * len(groups) / (2 - duplicate_share))
    rows = []
    for group in shuffled:
        keeps_pair = len(group) > 1 and pair_count > 0
        rows += generator.sample(group, 1 + keeps_pair)
        pair_count -= keeps_pair
    return replace(dataset, left=rows)


def run_linkage(db: sqlsim.Database, dataset: Dataset) -> sqlsim.Linkage:
    """Call `deduplicate` or `link` with default options."""

    def open_records(rows: Sequence[Row]) -> sqlsim.Records:
        columns = {
            name: pa.array([values[index] for _, values in rows], pa.string())
            for index, name in enumerate(dataset.field_names)
        }
        return db.records(pa.table({"id": range(len(rows)), **columns}), fields=list(columns))

    if dataset.right is None:
        return open_records(dataset.left).deduplicate()
    return open_records(dataset.left).link(open_records(dataset.right))


def count_pairs(keys) -> int:
    return sum(count * (count - 1) // 2 for count in Counter(keys).values())


def measure_quality(dataset: Dataset, rows: Sequence[Sequence]) -> tuple[float, float, float]:
    """Return the pairwise precision, recall and F1 of a result's `rows`."""
    entities = [entity for entity, _ in dataset.left]
    if dataset.right is None:
        true_count, found_count = count_pairs(entities), count_pairs(row[1] for row in rows)
        correct_count = count_pairs((row[1], entities[row[0]]) for row in rows)
    else:
        left_entities = set(entities)
        true_count, found_count = sum(row[0] in left_entities for row in dataset.right), len(rows)
        correct_count = sum(entities[row[0]] == dataset.right[row[1]][0] for row in rows)
    f1 = 2 * correct_count / max(true_count + found_count, 1)
    return correct_count / max(found_count, 1), correct_count / max(true_count, 1), f1


def measure_calibration(dataset: Dataset, result: sqlsim.Linkage) -> list[str]:
    with result._run.workspace.open() as workspace:  # the rejected pairs are not public
        pairs = workspace.fetch_rows(result._run.result.select_scored_pairs())
    right = dataset.left if dataset.right is None else dataset.right
    cells = []
    for low, high in CALIBRATION_RANGES.values():
        outcomes = [
            dataset.left[left_id][0] == right[right_id][0]
            for left_id, right_id, probability in pairs
            if low <= probability < high
        ]
        cells.append(f"{sum(outcomes) / len(outcomes):.2f} of {len(outcomes)}" if outcomes else "")
    return cells


def measure_dataset(db: sqlsim.Database, dataset: Dataset) -> list[str]:
    result = run_linkage(db, dataset)
    quality = measure_quality(dataset, result)
    cells = [f"{result.compared_pair_count:,}", *(f"{value:.3f}" for value in quality)]
    cells += measure_calibration(dataset, result)
    for share in DUPLICATE_SHARES:
        thinned = thin_dataset(dataset, share)
        rows = run_linkage(db, thinned)
        linked_share = len(rows) / len(thinned.left)
        cells.append(f"{measure_quality(thinned, rows)[2]:.3f}" if share else f"{linked_share:.2%}")
    return cells


def main(names: Sequence[str]) -> None:
    header = ["data", "pairs compared", "precision", "recall", "F1"]
    header += [f"true near {name}" for name in CALIBRATION_RANGES]
    header += ["F1 at 5%", "F1 at 1%", "rows linked at 0%"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    with sqlsim.connect(threads=1) as db:
        for name in names or LOADERS:
            print("|", " | ".join([name, *measure_dataset(db, LOADERS[name]())]), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
