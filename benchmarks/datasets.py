"""The benchmark datasets, as databases that are created once and cached in benchmarks/data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pyarrow.parquet as pq

import sqlsim
from benchmarks import ROOT, synthetic

SHARED = ROOT.parent / "shared"
CACHE_DIRECTORY = ROOT / "benchmarks" / "data"

PUBLIC_RATING_PATHS = {
    "movielens-small": "movielens-small/ratings.csv",
    "movietweetings": "movietweetings/ratings.dat",
    "jester": "jester/ratings.parquet",
}

PRODUCTS_PATH = "records/walmart-amazon"
SOURCE_DESCRIPTIONS = {
    "movielens-small": "MovieLens latest-small, from GroupLens",
    "movietweetings": "the 100K snapshot of MovieTweetings, from Simon Dooms",
    "jester": "Jester set 1, from Ken Goldberg's Eigentaste project, as user, item and rating",
    "walmart-amazon": "Walmart–Amazon, as distributed with pyJedAI",
}

# Variations of a synthetic dataset, named like "dense-1m uuid". Each reads it as `base`.
VARIATIONS = {
    "text": "SELECT 'user-' || user_id AS user_id, 'item-' || item_id AS item_id, rating FROM base",
    "uuid": "SELECT md5(user_id::TEXT)::UUID::TEXT AS user_id, "
    "md5(item_id::TEXT)::UUID::TEXT AS item_id, rating FROM base",
    "skewed": "FROM base UNION ALL SELECT DISTINCT 0, item_id, 1 + item_id % 5 FROM base",
}

# Tables of records, named like "titles 60,000".
_ROWS = "FROM range(getvariable('size')) AS rows(id)"
_RANDOM_INTEGER = "hash(hash(rows.id, {}, getvariable('seed')))"
RECORD_QUERIES = {
    "walmart-amazon": "FROM amazon",
    # The start of one product's title and the end of another's.
    "titles": f"""SELECT rows.id, array_to_string(
            string_split(a.title, ' ')[:4] || string_split(b.title, ' ')[-5:], ' ') AS title
        {_ROWS} JOIN amazon a ON a.id = {_RANDOM_INTEGER.format(1)} % 22074
        JOIN amazon b ON b.id = {_RANDOM_INTEGER.format(2)} % 22074""",
    "firms": f"SELECT id, 'Firm' || id || ' Ltd' AS title {_ROWS}",
    "vectors": f"""SELECT id, [{_RANDOM_INTEGER.format("dimension")} % 2001 / 1000 - 1
        FOR dimension IN range(384)]::FLOAT[384] AS vector {_ROWS}""",
}


@contextmanager
def _write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
        yield Path(directory, path.name)
        Path(directory, path.name).rename(path)


def prepare_parquet(name: str, seed: int) -> Path:
    """Return the Parquet file of a synthetic dataset, generating it if needed.

    "dense-1m x0.1" has a tenth of the users and ratings of "dense-1m".
    """
    path = CACHE_DIRECTORY / f"{name}-{seed}.parquet"
    if path.exists():
        return path
    base_name, _, variation = name.partition(" ")
    if variation in VARIATIONS:
        with _write_atomically(path) as temporary_path, duckdb.connect() as connection:
            connection.read_parquet(str(prepare_parquet(base_name, seed))).create_view("base")
            connection.sql(VARIATIONS[variation]).write_parquet(str(temporary_path))
        return path
    shape = synthetic.SHAPES[base_name].scale_by(float(variation[1:] or 1))
    with _write_atomically(path) as temporary_path:
        pq.write_table(synthetic.generate_ratings(shape, seed), temporary_path)
    return path


def describe_missing_data(name: str) -> str | None:
    """Return download instructions if `name` needs absent public data, and otherwise None."""
    kind = "walmart-amazon" if name.startswith("titles") else name
    path = SHARED / "data" / PUBLIC_RATING_PATHS.get(kind, PRODUCTS_PATH)
    return (
        f"Save {SOURCE_DESCRIPTIONS[kind]}, at {path}."
        if kind in SOURCE_DESCRIPTIONS and not path.exists()
        else None
    )


def prepare_csv(name: str, seed: int) -> Path:
    path = CACHE_DIRECTORY / f"{name}-{seed}.csv"
    if not path.exists():
        with _write_atomically(path) as temporary_path:
            duckdb.read_parquet(str(prepare_parquet(name, seed))).write_csv(str(temporary_path))
    return path


def prepare_database(name: str, engine: str, seed: int) -> Path:
    """Return a cached database with the dataset `name` in sqlsim_ratings or `records`."""
    path = CACHE_DIRECTORY / f"{name}-{seed}.{engine}"
    kind, _, size = name.partition(" ")
    if not path.exists() and kind in RECORD_QUERIES:
        with (
            _write_atomically(path) as temporary_path,
            duckdb.connect(temporary_path) as connection,
        ):
            connection.execute("SET VARIABLE size = ?", [int(size.replace(",", "") or 0)])
            connection.execute("SET VARIABLE seed = ?", [seed])
            for shop in ("amazon", "walmart") if kind in ("titles", "walmart-amazon") else ():
                file = SHARED / "data" / PRODUCTS_PATH / f"{shop}.csv"
                connection.read_csv(str(file), sep="|").create_view(f"{shop}_file")
                connection.execute(f"CREATE TABLE {shop} AS SELECT id, title FROM {shop}_file")
            connection.execute(f"CREATE TABLE records AS {RECORD_QUERIES[kind]}")
    if not path.exists():
        with _write_atomically(path) as temporary_path, sqlsim.connect(temporary_path) as db:
            if kind == "normal":
                values = np.random.default_rng(seed).normal(size=(64, int(size.replace(",", ""))))
                db.load(values, layout="wide")
            else:
                db.load(
                    SHARED / "data" / PUBLIC_RATING_PATHS[name]
                    if name in PUBLIC_RATING_PATHS
                    else prepare_parquet(name, seed)
                )
    return path
