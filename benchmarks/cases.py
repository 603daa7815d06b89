"""The benchmark cases: each workload, its peers and its target."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sqlsim.metrics import list_metrics


class Step(NamedTuple):
    """A benchmark function in this package, named as `module.function`, and its keywords."""

    function: str
    options: dict[str, Any]


def create_step(function: str, **options: Any) -> Step:
    return Step(function, options)


@dataclass(frozen=True)
class Case:
    """One row of the report, which compares `sqlsim_step` with the fastest of `peers`.

    `speedup` and `memory` are targets for the peer's measurement divided by sqlsim's.
    """

    group: str
    workload: str
    data: str
    sqlsim_step: Step
    peers: dict[str, Step]
    speedup: float | None = None
    memory: float | None = None
    allowed_overhead_seconds: float = 0  # an absolute slowdown that also meets the target
    engine: str = "duckdb"
    setup: list[Step] = field(default_factory=list)  # untimed steps that prepare the database
    peer_data: str | None = None  # for a peer that is sqlsim itself on other data
    tolerance: float | None = 1e-4  # None if the results are not comparable

    @property
    def data_label(self) -> str:
        return self.data + (", SQLite" if self.engine == "sqlite" else "")

    @property
    def title(self) -> str:
        return f"{self.group}: {self.workload} | {self.data_label}"

    @property
    def is_one_shot(self) -> bool:
        """Whether a run times one call. Other runs report the median of many calls."""
        return self.group != "Single questions" and not self.workload.startswith("live")


ENGINES = ("duckdb", "sqlite")
NATIVE_LIBRARIES = {
    "similaripy": create_step("libraries.measure_similaripy"),
    "implicit": create_step("peers.timed.measure_implicit"),
    "sparse_dot_topn": create_step("libraries.measure_sparse_dot_topn"),
}
COSINE_BUILD = create_step("ours.measure_build", metric="cosine", side="items")
LARGE_DATASET = "large-20m"


def _create_plain_sql_case(data: str, metric: str, side: str = "items", **fields: Any) -> Case:
    sqlsim_step, peer_step = (
        create_step(f"{module}.measure_build", metric=metric, side=side)
        for module in ("ours", "by_hand")
    )
    return Case(
        "Builds beside plain SQL",
        f"{metric}, {side}",
        data,
        sqlsim_step,
        {"plain SQL": peer_step},
        **fields,
    )


def iter_build_cases() -> Iterator[Case]:
    for metric in ("cosine", "jaccard", "pearson"):
        for data in ("movielens-small", "dense-1m"):
            yield _create_plain_sql_case(data, metric, speedup=7, memory=4)
        for data, side in (("sparse-3m", "items"), ("jester", "items"), ("dense-1m", "users")):
            yield _create_plain_sql_case(data, metric, side, speedup=3)
    yield _create_plain_sql_case("dense-1m", "cosine", speedup=25, engine="sqlite")
    for engine in ENGINES:
        for data in ("dense-1m x0.0001", "dense-1m x0.001", "sparse-3m x0.003", "dense-1m x0.01"):
            yield _create_plain_sql_case(
                data, "cosine", speedup=1, allowed_overhead_seconds=0.05, engine=engine
            )

    group = "Builds beside libraries"
    for metric in ("pearson", "msd"):
        for data in ("movielens-small", "movietweetings", "jester", "dense-1m"):
            sqlsim_step, peer_step = (
                create_step("ours.measure_build", metric=metric),
                create_step("peers.timed.measure_surprise", metric=metric),
            )
            yield Case(group, metric, data, sqlsim_step, {"Surprise": peer_step}, 5, 2)
    for data in ("jester", "dense-1m", LARGE_DATASET):
        yield Case(group, "cosine", data, COSINE_BUILD, NATIVE_LIBRARIES, 1 / 4, 1)


def iter_refresh_cases() -> Iterator[Case]:
    group, refresh = "Refreshes", create_step("ours.measure_refresh")
    change_setup = [COSINE_BUILD, create_step("ours.change_ratings", count=100)]
    yield Case(
        group,
        "100 changed ratings",
        LARGE_DATASET,
        refresh,
        NATIVE_LIBRARIES,
        4,
        setup=change_setup,
    )
    yield Case(
        group, "nothing changed", LARGE_DATASET, refresh, NATIVE_LIBRARIES, 20, setup=[COSINE_BUILD]
    )


def iter_request_cases() -> Iterator[Case]:
    group, data = "Single questions", "dense-1m"
    for engine, calls in (("duckdb", 60), ("sqlite", 9)):
        for metric in ("cosine", "tanimoto", "jaccard", "euclidean", "pearson"):
            sqlsim_step, peer_step = (
                create_step(f"{module}.measure_live_neighbors", metric=metric, calls=calls)
                for module in ("ours", "by_hand")
            )
            yield Case(
                group,
                f"live {metric}",
                data,
                sqlsim_step,
                {"by hand": peer_step},
                1 / 1.5,
                engine=engine,
            )
        options = {"metric": "cosine", "calls": calls // 3, "table": "reviews"}
        sqlsim_step, peer_step = (
            create_step("ours.measure_live_neighbors", **options),
            create_step("by_hand.measure_live_neighbors", **options),
        )
        setup = [create_step("by_hand.copy_without_key")]
        yield Case(
            group,
            "live cosine, no key",
            data,
            sqlsim_step,
            {"by hand": peer_step},
            1 / 1.5,
            engine=engine,
            setup=setup,
        )
        for workload, function, target, overhead_seconds in (
            ("stored neighbours", "measure_lookup", 1 / 2, 50e-6),
            ("recommend from a table", "measure_recommend", 1 / 1.5, 0),
        ):
            sqlsim_step, peers = (
                create_step(f"ours.{function}"),
                {"by hand": create_step(f"by_hand.{function}")},
            )
            yield Case(
                group,
                workload,
                data,
                sqlsim_step,
                peers,
                target,
                None,
                overhead_seconds,
                engine,
                [COSINE_BUILD],
            )
    for data in ("dense-1m", LARGE_DATASET):
        for metric in ("cosine", "pearson"):
            sqlsim_step, peer_step = (
                create_step(function, metric=metric, calls=20)
                for function in ("ours.measure_sql_file", "ours.measure_live_neighbors")
            )
            yield Case(
                group, f"SQL file, {metric}", data, sqlsim_step, {"Python call": peer_step}, 1 / 1.5
            )
    for engine in ENGINES:
        sqlsim_step = create_step("ours.measure_recommend", calls=7, using=None)
        peers = {"from a table": create_step("ours.measure_recommend", calls=7)}
        yield Case(
            group,
            "live recommend",
            "movielens-small",
            sqlsim_step,
            peers,
            engine=engine,
            setup=[COSINE_BUILD],
            tolerance=None,
        )
    yield Case(
        group,
        "from a new process",
        LARGE_DATASET,
        create_step("cold.measure_command"),
        {"SciPy": create_step("cold.measure_scipy")},
        5,
    )
    sqlsim_step, peers = (
        create_step("cold.measure_lookup"),
        {"by hand": create_step("cold.measure_lookup_by_hand")},
    )
    yield Case(
        group, "stored, from a new process", "dense-1m", sqlsim_step, peers, setup=[COSINE_BUILD]
    )


def iter_load_and_predict_cases() -> Iterator[Case]:
    group = "Loads and predictions"
    for data, engine in (("dense-1m", "duckdb"), (LARGE_DATASET, "duckdb"), ("dense-1m", "sqlite")):
        peers = {"bare driver": create_step("by_hand.measure_load")}
        sqlsim_step = create_step("ours.measure_load")
        yield Case(
            group, "load a CSV", data, sqlsim_step, peers, 1 / 1.5, engine=engine, tolerance=1e-12
        )
    for data in ("movielens-small", "dense-1m"):
        peers, setup = (
            {"Surprise": create_step("peers.timed.measure_surprise_predict")},
            [create_step("ours.split_test_ratings")],
        )
        yield Case(
            group,
            "fit, predict a fifth",
            data,
            create_step("ours.measure_predict"),
            peers,
            3,
            2,
            setup=setup,
            tolerance=2e-3,
        )


def iter_scale_cases() -> Iterator[Case]:
    """Compare sqlsim with itself on other id types, sizes, skews and memory limits."""
    group = "Scale and shape"
    for variation in ("text", "uuid", "skewed", "x3", "x10"):
        peers = {"dense-1m": COSINE_BUILD}
        yield Case(
            group,
            "cosine",
            f"dense-1m {variation}",
            COSINE_BUILD,
            peers,
            peer_data="dense-1m",
            tolerance=None,
        )
    capped = create_step("ours.measure_build", metric="cosine", memory_limit="200MB")
    peers = {"a tenth of it": capped}
    yield Case(
        group,
        "cosine under 200MB",
        "dense-1m x10",
        capped,
        peers,
        peer_data="dense-1m",
        tolerance=None,
    )
    for limit in ("200MB", "1GB"):
        capped = create_step("ours.measure_build", metric="cosine", memory_limit=limit)
        yield Case(
            group, f"cosine under {limit}", LARGE_DATASET, capped, {"no limit": COSINE_BUILD}
        )


def iter_metric_cases() -> Iterator[Case]:
    """Compare the live request and the build of every metric with those of pearson."""
    metrics_without_target = ("spearman", "pearson_baseline", "minkowski_distance")
    for data in ("movietweetings", "dense-1m x0.3"):
        for mode, function, options in (
            ("live", "ours.measure_live_neighbors", {"calls": 15}),
            ("build", "ours.measure_build", {}),
        ):
            pearson = {"pearson": create_step(function, metric="pearson", **options)}
            for metric in list_metrics():
                sqlsim_step = create_step(function, metric=metric, **options)
                target = None if metric in metrics_without_target else 1 / 2
                yield Case(
                    "Every metric",
                    f"{mode} {metric}",
                    data,
                    sqlsim_step,
                    pearson,
                    target,
                    tolerance=None,
                )


def iter_record_cases() -> Iterator[Case]:
    """Yield the record cases. Peers tokenize differently, so most results are not compared."""
    group, data, groups_step = "Records", "walmart-amazon", create_step("records.measure_groups")
    for name in (data, "titles 60,000"):
        peers = {"sparse_dot_topn": create_step("records.measure_groups_by_topn")}
        yield Case(group, "groups at 0.8", name, groups_step, peers, 2, tolerance=None)
    for name in ("firms 20,000", "firms 40,000"):
        peers = {"firms 10,000": groups_step}
        yield Case(
            group,
            "groups at 0.8",
            name,
            groups_step,
            peers,
            peer_data="firms 10,000",
            tolerance=None,
        )
    for name, function, target in (
        ("sparse_dot_topn", "topn", 0.4),
        ("NearestNeighbors", "nearest", 2),
        ("RapidFuzz", "rapidfuzz", 2),
    ):
        peers = {name: create_step(f"records.measure_match_by_{function}")}
        yield Case(
            group,
            "best matches",
            data,
            create_step("records.measure_match"),
            peers,
            target,
            tolerance=None,
        )
    sqlsim_step, peers = (
        create_step("records.measure_text_search"),
        {"scikit-learn": create_step("records.measure_text_search_by_sklearn")},
    )
    yield Case(group, "live text", data, sqlsim_step, peers, tolerance=None)
    sqlsim_step, peers = (
        create_step("records.measure_vector_search"),
        {"by hand": create_step("records.measure_vector_search_by_hand")},
    )
    yield Case(group, "live vector of 384", "vectors 100,000", sqlsim_step, peers, 0.8)
    for name in ("jester", "normal 2,000"):
        yield Case(
            group,
            "cosine build",
            name,
            COSINE_BUILD,
            {"plain SQL": create_step("by_hand.measure_build", metric="cosine", side="items")},
            4,
        )


def iter_macro_cases() -> Iterator[Case]:
    group, data = "Macros", "dense-1m"
    for metric in ("cosine", "pearson"):
        peers = {"Python call": create_step("ours.measure_live_neighbors", metric=metric, calls=20)}
        for duplicates in ("none", "error"):
            sqlsim_step = create_step(
                "macros.measure_neighbors", metric=metric, duplicates=duplicates
            )
            yield Case(
                group, f"live {metric}, duplicates '{duplicates}'", data, sqlsim_step, peers, 0.8
            )
        peers = {"plain SQL": create_step("by_hand.measure_build", metric=metric, side="items")}
        yield Case(
            group,
            f"every item, {metric}",
            data,
            create_step("macros.measure_all_neighbors", metric=metric),
            peers,
            1,
        )
    for metric in ("cosine", "pearson", "euclidean"):
        sqlsim_step, peer_step = (
            create_step("macros.measure_aggregate", metric=metric, is_inline=is_inline)
            for is_inline in (False, True)
        )
        yield Case(
            group, f"live aggregate, {metric}", data, sqlsim_step, {"by hand": peer_step}, 1 / 1.5
        )


def iter_serving_cases() -> Iterator[Case]:
    """Yield the serving cases. Peers have other defaults, so results are not compared."""
    create_case, movielens = partial(Case, "Serving", tolerance=None), "movielens-small"
    products_setup = [COSINE_BUILD, create_step("serving.add_products")]
    for engine in ENGINES:
        sqlsim_step, peers = (
            create_step("serving.measure_recommend", rules=True),
            {"no rules": create_step("serving.measure_recommend")},
        )
        yield create_case(
            "live, every rule",
            "dense-1m",
            sqlsim_step,
            peers,
            1 / 2,
            engine=engine,
            setup=products_setup,
        )
        sqlsim_step, unfilled = (
            create_step("serving.measure_basket", fill=fill) for fill in (True, False)
        )
        yield create_case(
            "live, filled",
            "dense-1m",
            sqlsim_step,
            {"left short": unfilled},
            1 / 2,
            engine=engine,
            setup=products_setup,
        )
    sqlsim_step, fitted = (
        create_step("serving.measure_predict", using=using, calls=calls)
        for using, calls in (("result", 30), (None, 1))
    )
    yield create_case(
        "live predict",
        "dense-1m",
        sqlsim_step,
        {"no table": fitted},
        engine="sqlite",
        setup=products_setup,
    )
    peers = {"similaripy": create_step("serving.measure_all_users_by_similaripy")}
    yield create_case(
        "everybody's recommendations",
        movielens,
        create_step("serving.measure_all_users"),
        peers,
        1 / 2,
    )
    peers, split_setup = (
        {"Surprise": create_step("peers.timed.measure_surprise_predict")},
        [create_step("ours.split_test_ratings")],
    )
    for workload, only in (("evaluate", None), ("evaluate predictions", "predict")):
        yield create_case(
            workload,
            movielens,
            create_step("serving.measure_evaluate_on_test", only=only),
            peers,
            setup=split_setup,
        )
    sqlsim_step = create_step("ours.measure_recommend", calls=9, using=None)
    yield create_case(
        "live recommend",
        "dense-1m skewed",
        sqlsim_step,
        {"dense-1m": sqlsim_step},
        peer_data="dense-1m",
    )
    peers = {"one evaluation": create_step("serving.measure_evaluate", only="recommend")}
    yield create_case(
        "tune, default search", movielens, create_step("serving.measure_tune"), peers, 1 / 4
    )
    peers = {"scikit-learn": create_step("serving.measure_matrix_by_sklearn")}
    yield create_case(
        "matrix of 2,000", movielens, create_step("serving.measure_matrix"), peers, 0.05
    )


def iter_fit_cases() -> Iterator[Case]:
    """Yield the fitted builds. The peers compute other weights, so results are not compared."""
    create_case = partial(Case, "Fitted builds", tolerance=None)
    fitted, plain = (create_step("fitting.measure_build", fit=fit) for fit in ("ridge", None))
    for data in ("movielens-small", "dense-1m", LARGE_DATASET):
        yield create_case("ridge beside the plain build", data, fitted, {"plain": plain}, 1 / 4)
    peers = {"EASE": create_step("fitting.measure_ease")}
    yield create_case("ridge beside EASE", LARGE_DATASET, fitted, peers, 2, 5)


def list_cases() -> list[Case]:
    return [
        *iter_build_cases(),
        *iter_fit_cases(),
        *iter_refresh_cases(),
        *iter_request_cases(),
        *iter_load_and_predict_cases(),
        *iter_scale_cases(),
        *iter_metric_cases(),
        *iter_record_cases(),
        *iter_macro_cases(),
        *iter_serving_cases(),
    ]
