"""The cases on records, for sqlsim and its peers. Each starts from text in a table.

The peers bind lazily imported names before `measure_time`, so that imports are not timed.
"""

from contextlib import closing
from typing import Any

lazy import numpy as np
lazy from rapidfuzz import fuzz, process, utils
lazy from scipy.sparse.csgraph import connected_components
lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.neighbors import NearestNeighbors
lazy from sparse_dot_topn import sp_matmul_topn

import sqlsim
import sqlsim.api.jobs
import sqlsim.api.records  # imported here so that the import is not timed
import sqlsim.execution.connected_components
from benchmarks.measuring import THREADS, K, connect_driver, measure_time, measure_warm_calls

CALL_COUNT = 15


def _fetch_titles(path: str, table: str) -> list[str]:
    with closing(connect_driver(path, read_only=True)) as connection:
        return [title for (title,) in connection.table(table).select("title").fetchall()]


def _create_trigram_encoder() -> Any:
    return TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3))


def measure_groups(path: str, **connect_options: Any) -> list[float]:
    with measure_time(), sqlsim.connect(path, threads=THREADS, **connect_options) as db:
        return [len(db.records("records", text="title").groups(min_score=0.8))]


def measure_groups_by_topn(path: str) -> list[float]:
    encoder, multiply, find_components = (
        _create_trigram_encoder(),
        sp_matmul_topn,
        connected_components,
    )
    with measure_time():
        vectors = encoder.fit_transform(_fetch_titles(path, "records"))
        links = multiply(vectors, vectors.T, K, threshold=0.8, n_threads=THREADS)
        return [int(find_components(links, directed=False)[0])]


def measure_match(path: str) -> list[float]:
    with measure_time(), sqlsim.connect(path, threads=THREADS) as db:
        left, right = (db.records(shop, text="title") for shop in ("walmart", "amazon"))
        return [len(left.match(right))]


def _encode_both_tables(path: str, encoder: Any) -> tuple[Any, Any]:
    """Fit `encoder` to all titles, and return the (Walmart, Amazon) vectors."""
    left, right = _fetch_titles(path, "walmart"), _fetch_titles(path, "amazon")
    vectors = encoder.fit_transform(left + right)
    return vectors[: len(left)], vectors[len(left) :]


def measure_match_by_topn(path: str) -> list[float]:
    encoder, multiply = _create_trigram_encoder(), sp_matmul_topn
    with measure_time():
        left, right = _encode_both_tables(path, encoder)
        return [multiply(left, right.T, 1, n_threads=THREADS).nnz]


def measure_match_by_nearest(path: str) -> list[float]:
    encoder, index = (
        _create_trigram_encoder(),
        NearestNeighbors(n_neighbors=1, metric="cosine", n_jobs=THREADS),
    )
    with measure_time():
        left, right = _encode_both_tables(path, encoder)
        return [len(index.fit(right).kneighbors(left)[1])]


def measure_match_by_rapidfuzz(path: str) -> list[float]:
    """Time RapidFuzz with the scorer that, like trigrams, ignores word order."""
    options = {"scorer": fuzz.token_sort_ratio, "processor": utils.default_process}
    compare = process.cdist
    with measure_time():
        scores = compare(
            _fetch_titles(path, "walmart"),
            _fetch_titles(path, "amazon"),
            workers=THREADS,
            **options,
        )
        return [len(scores.argmax(axis=1))]


def measure_text_search(path: str) -> list[float]:
    query_texts = _fetch_titles(path, "walmart")[:CALL_COUNT]
    with sqlsim.connect(path, threads=THREADS) as db:
        products = db.records("amazon", text="title")
        return measure_warm_calls(lambda text: products.neighbors(text=text, k=K), query_texts)


def measure_text_search_by_sklearn(path: str) -> list[float]:
    """Time searches of an in-memory matrix, which does not follow changes to the table."""
    encoder = _create_trigram_encoder()
    vectors = encoder.fit_transform(_fetch_titles(path, "amazon"))

    def search_text(text: str) -> list[tuple[int, float]]:
        scores = (vectors @ encoder.transform([text]).T).toarray().ravel()
        return [(index, float(scores[index])) for index in np.argsort(-scores)[:K]]

    return measure_warm_calls(search_text, _fetch_titles(path, "walmart")[:CALL_COUNT])


def measure_vector_search(path: str) -> list[float]:
    with sqlsim.connect(path, threads=THREADS) as db:
        chunks = db.records("records", vector="vector")
        return measure_warm_calls(lambda id: chunks.neighbors(id, k=K), range(CALL_COUNT))


def measure_vector_search_by_hand(path: str) -> list[float]:
    query = """
        SELECT b.id, array_cosine_similarity(a.vector, b.vector) AS score FROM records b, records a
        WHERE a.id = $id AND b.id != $id ORDER BY score DESC LIMIT $k"""
    with closing(connect_driver(path, read_only=True)) as connection:
        return measure_warm_calls(
            lambda id: connection.execute(query, {"id": id, "k": K}).fetchall(), range(CALL_COUNT)
        )
