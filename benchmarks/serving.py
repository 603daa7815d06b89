"""The cases on recommending, evaluating and tuning, for sqlsim and its peers."""

from contextlib import closing
from typing import Any

import sqlalchemy as sa

import sqlsim
import sqlsim.api.jobs  # imported here so that the import is not timed
import sqlsim.evaluation.tuning
import sqlsim.execution.executor
from benchmarks.measuring import (
    THREADS,
    connect_driver,
    measure_time,
    measure_warm_calls,
    sample_ids,
)

MATRIX_SIZE = 2000


def _connect(path: str) -> sqlsim.Database:
    return sqlsim.connect(path, threads=THREADS)


def add_products(path: str) -> None:
    """Create a table `products` with a brand and a stock level for each item."""
    with closing(connect_driver(path)) as connection:
        connection.execute("CREATE TABLE products (id BIGINT PRIMARY KEY, brand TEXT, stock INT)")
        connection.execute("""INSERT INTO products
            SELECT DISTINCT item_id, 'b' || (item_id % 50), item_id % 10 FROM sqlsim_ratings""")


def measure_recommend(path: str, rules: bool = False) -> list[float]:
    """Time recommendations from `result`. With `rules`, apply every kind of filter."""
    options: dict[str, Any] = {"using": "result"}
    if rules:
        in_stock = sa.text("SELECT id FROM products WHERE stock > 0")
        options |= {"among": in_stock, "exclude": [1], "limit_per": ("products.brand", 2)}
        options |= {"unknown": "skip", "include_rated": True}
    with _connect(path) as db:

        def recommend_items(id: Any) -> list[Any]:
            return [row for row in db.recommend(id, **options) if row.support]

        return measure_warm_calls(recommend_items, sample_ids(path, "user_id", 60))


def measure_basket(path: str, fill: bool) -> list[float]:
    """Time lists of 30 for a basket of one item, which has only 20 stored neighbours."""
    with _connect(path) as db:

        def recommend_items(id: Any) -> list[Any]:
            return [row for row in db.recommend([id], 30, using="result", fill=fill) if row.support]

        return measure_warm_calls(recommend_items, sample_ids(path, "item_id", 60))


def measure_predict(path: str, using: str | None, calls: int) -> list[float]:
    with _connect(path) as db:
        ids = sample_ids(path, "user_id", calls)
        return measure_warm_calls(lambda id: [(id, db.predict(id, 1, using=using))], ids)


def measure_all_users(path: str) -> list[float]:
    """Time the materialization of every user's recommendations."""
    with measure_time(), _connect(path) as db:
        return [db.materialize_recommendations("picks").entities]


def _fetch_item_vectors(path: str) -> Any:
    import pandas as pd
    from scipy import sparse

    with closing(connect_driver(path, read_only=True)) as connection:
        columns = connection.execute("SELECT item_id, user_id, rating FROM sqlsim_ratings")
        items, users, ratings = columns.fetchnumpy().values()
    return sparse.csr_matrix((ratings, (pd.factorize(items, sort=True)[0], pd.factorize(users)[0])))


def measure_all_users_by_similaripy(path: str) -> list[float]:
    import pandas  # noqa: F401
    import similaripy

    options = {"verbose": False, "num_threads": THREADS}
    with measure_time():
        vectors = _fetch_item_vectors(path)
        model = similaripy.rp3beta(
            vectors.sign(), alpha=0.8, beta=0.5, k=vectors.shape[0], **options
        )
        rated = vectors.T.tocsr()
        return [similaripy.dot_product(rated, model, k=10, filter_cols=rated, **options).shape[0]]


def measure_evaluate(path: str, only: str | None = None) -> list[float]:
    with measure_time(), _connect(path) as db:
        return [db.evaluate(only=only)[0].ndcg]


def measure_evaluate_on_test(path: str, only: str | None) -> list[float]:
    with measure_time():
        with closing(connect_driver(path, read_only=True)) as connection:
            test = connection.execute("SELECT user_id, item_id, rating FROM test").fetchall()
        with _connect(path) as db:
            return [db.evaluate(test=test, only=only)[0].rmse]


def measure_tune(path: str) -> list[float]:
    with measure_time(), _connect(path) as db:
        return [db.tune()[0].ndcg]


def measure_matrix(path: str) -> list[float]:
    ids = sorted(set(sample_ids(path, "item_id", 10**6)))[:MATRIX_SIZE]
    with measure_time(), _connect(path) as db:
        return [len(db.items.matrix(ids, "cosine"))]


def measure_matrix_by_sklearn(path: str) -> list[float]:
    import pandas  # noqa: F401
    from sklearn.metrics.pairwise import cosine_similarity

    with measure_time():
        return [cosine_similarity(_fetch_item_vectors(path)[:MATRIX_SIZE]).size]
