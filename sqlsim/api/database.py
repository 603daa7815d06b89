"""`connect`, and the `Database` that it returns."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, Self, Unpack, overload

import sqlalchemy as sa

from sqlsim.api.declarations import (
    get_option_names,
    should_skip_unknown,
    split_options,
    validate_option_names,
)
from sqlsim.api.materialized import MaterializedTable
from sqlsim.api.options import (
    ConnectOptions,
    EvaluateOptions,
    LabelOptions,
    LoadOptions,
    MaterializeRecommendationsOptions,
    PredictOptions,
    RecommendOptions,
    RecordOptions,
    RefreshOptions,
    RemoveOptions,
)
from sqlsim.api.rating_vectors import RatingVectors
from sqlsim.api.side import Side
from sqlsim.choices import SideName, Unknown
from sqlsim.engines import Settings, open_backend
from sqlsim.errors import RefreshError, SqlsimError, UnknownColumnError, validate_boolean
from sqlsim.metrics import list_metrics
from sqlsim.query.cte import Query
from sqlsim.query.source import ITEMS, USERS
from sqlsim.results.evaluation import Evaluation, Tuning
from sqlsim.results.recommendations import Recommendations
from sqlsim.results.reports import Info, LabelReport, LoadReport, RemovalReport
from sqlsim.results.result import Result
from sqlsim.results.rows import ExplainedRecommendation, Prediction, Recommendation, Run, Status
from sqlsim.sources.dataset import Dataset, retrying
from sqlsim.sources.inspection import SourceOptions
from sqlsim.storage import migrate
from sqlsim.tables import catalog
lazy from sqlsim.api.field_records import create_records
lazy from sqlsim.api.jobs import JOB_FACTORIES
lazy from sqlsim.api.recommender_requests import RecommenderRequestParser
lazy from sqlsim.api.records import Records
lazy from sqlsim.evaluation import experiment, tuning
lazy from sqlsim.loading import labels, ratings, removal
lazy from sqlsim.macros import library
lazy from sqlsim.recommender import predict, recommend
lazy from sqlsim.sources import summary
lazy from sqlsim.tables import lifecycle, scheduler, status

type ModelEntry = str | Mapping[str, object] | tuple[str, Mapping[str, object]] | None


def connect(target: object = None, **options: Unpack[ConnectOptions]) -> Database:
    """Open a database. Nothing is created or changed until the first write.

    `target` is None for an in-memory DuckDB database, a path, a SQLAlchemy URL or Engine, an open
    `duckdb` or `sqlite3` connection, or a SparkSession. The engine of an existing file is detected
    from its content. A new file is SQLite if its name ends in .sqlite, .sqlite3 or .db, and DuckDB
    otherwise.
    """
    connect_options = validate_option_names("connect", options, ConnectOptions)
    settings, source_options = split_options(connect_options, *Settings.__match_args__)
    source = SourceOptions.parse(source_options)
    backend = open_backend(target, Settings(**settings, source_table=source.table))
    db = Database(Dataset(backend, source))
    with ExitStack() as on_error:
        on_error.enter_context(db)
        if source.table is not None:
            db._dataset.reinspect_source()
        on_error.pop_all()
    return db


@contextmanager
def _open_evaluation_inputs(
    options: Mapping[str, Any], training: Dataset
) -> Iterator[tuple[Dataset | None, dict[str, Any]]]:
    """Yield the dataset of `test`, and the other `options` with a dataset for each of `lists`.

    Test data other than a Database is loaded with the `duplicates` policy of `training`.
    """
    options = dict(options)
    test, lists = options.pop("test", None), options.pop("lists", None)
    if not isinstance(lists, Mapping | None):
        raise SqlsimError("lists must map names to rows, as in lists={'als': rows}.")
    with ExitStack() as stack:
        if not isinstance(test, Database | None):
            test_db = stack.enter_context(connect())
            test_db.load(test, duplicates=training.options.duplicates)
            test = test_db
        list_datasets = {
            str(name): _load_ranks(stack.enter_context(connect()), str(name), rows)
            for name, rows in (lists or {}).items()
        }
        yield None if test is None else test._dataset, options | {"lists": list_datasets}


def _load_ranks(db: Database, name: str, rows: object) -> Dataset:
    """Load `rows` with the column `rank`, or else the third column, as the rating."""
    rows = list(rows) if isinstance(rows, Iterator) and not hasattr(rows, "read") else rows
    try:
        try:
            db.load(rows, rating_column="rank", time_column=None, duplicates="error")
        except UnknownColumnError as error:
            if len(error.column_names) < 3:
                raise
            db.load(rows, rating_column=error.column_names[2], time_column=None, duplicates="error")
    except SqlsimError as error:
        raise SqlsimError(
            f"lists[{name!r}] needs one (user, item, rank) row for each pair. {error}"
        ) from error
    return db._dataset


class Database:
    """A handle on the ratings in a database. Its `users` and `items` are each a `Side`."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._backend = dataset, dataset.backend
        self._materialized: dict[str, MaterializedTable] = {}
        self.users = Side(RatingVectors(dataset, USERS))
        self.items = Side(RatingVectors(dataset, ITEMS))

    # Loading

    def load(self, data: object, **options: Unpack[LoadOptions]) -> LoadReport:
        """Add ratings to the stored ones in one transaction: after an error, none is added.

        `data` is a path, glob pattern or directory, a list of those, "-" for standard input, an
        open file, a data frame, a matrix, `{user: {item: rating}}`, or tuples of (user, item,
        rating, time), of which the last two are optional.
        """
        return ratings.load_ratings(
            self._dataset, data, validate_option_names("load", options, LoadOptions)
        )

    def load_labels(
        self, data: object, of: SideName | None = None, **options: Unpack[LabelOptions]
    ) -> LabelReport:
        """Store labels to display beside ids, from a file such as movies.csv, a frame or a dict.

        `of` defaults to "items", or to "users" if the name of the id column denotes users.
        """
        return labels.load_labels(
            self._dataset, data, of, validate_option_names("load_labels", options, LabelOptions)
        )

    def remove(
        self,
        ratings: Iterable[tuple[Any, ...]] | None = None,
        **options: Unpack[RemoveOptions],
    ) -> RemovalReport:
        """Delete the (user, item) pairs in `ratings`, or all ratings by `user` or of `item`.

        The label of each id passed is deleted too if the id has no ratings left, even if you
        deleted them with your own SQL. Materialized tables reflect the deletion after their next
        refresh.
        """
        return removal.remove_ratings(
            self._dataset, ratings, **validate_option_names("remove", options, RemoveOptions)
        )

    @retrying
    def info(self) -> Info:
        """Summarize the ratings.

        The summary has the counts, density, rating range, duplicates, the ids with the most
        ratings, and the estimated cost of a full build.
        """
        return summary.compute_info(self._dataset)

    def records(self, source: object, **options: Unpack[RecordOptions]) -> Records:
        """Open the rows of a table, view, select(), file or frame for comparison by column.

        >>> phones = [{"name": "iPhone 7"}, {"name": "iPhone 8"}, {"name": "Pixel 8"}]
        >>> db.records(phones, text="name").neighbors(text="iphone 7", k=1)[0].id
        1
        """
        return create_records(self._backend, source, options)

    # Predicting and recommending

    def predict(
        self,
        user: object,
        item: object,
        *,
        by: SideName | None = None,
        metric: str | None = None,
        **options: Unpack[PredictOptions],
    ) -> float | None:
        """Predict the rating of `item` by `user`, a stored id or a profile `{item: rating}`.

        With `by="items"`, the default, the neighbours are the items that the user rated. With
        `by="users"`, they are the users who rated the item. The default metric is
        "pearson_baseline". If no neighbour contributes, the result depends on `method`: the
        entity's own mean for "centered", the bias estimate for "baseline", and None for "average".

        >>> db.predict("Toby", "Just My Luck", by="users", metric="pearson", method="average")
        2.530980...
        """
        return self.prediction(user, item, by=by, metric=metric, **options).score

    @retrying
    def prediction(
        self,
        user: object,
        item: object,
        *,
        by: SideName | None = None,
        metric: str | None = None,
        **options: Unpack[PredictOptions],
    ) -> Prediction:
        """Return the result of `predict` as (user_id, item_id, score, support).

        `support` is the number of neighbours that contributed.
        """
        request, clip = self._create_request_parser().parse_predict_request(by, metric, options)
        return predict.predict_rating(self._dataset, request, user, item, clip=clip)

    @retrying
    def predict_query(
        self,
        user: object,
        item: object,
        *,
        by: SideName | None = None,
        metric: str | None = None,
        **options: Unpack[PredictOptions],
    ) -> Query:
        """Build the SQLAlchemy Select of (score, support) for `predict`, without running it."""
        request, clip = self._create_request_parser().parse_predict_request(by, metric, options)
        return predict.build_predict_query(self._dataset, request, user, item, clip=clip)

    @retrying
    def predict_many(
        self,
        pairs: object,
        *,
        by: SideName | None = None,
        metric: str | None = None,
        **options: Unpack[PredictOptions],
    ) -> Result[Prediction]:
        """Predict the rating of each (user, item) in `pairs`, which may be a two-column frame.

        The rows are (user_id, item_id, score, support), in the order of `pairs`. An unknown id is
        not an error: its bias is 0 with `method="baseline"`, and its score is None otherwise.

        >>> [row.support for row in db.predict_many([("Toby", "Lady in the Water"), ("Ann", "Up")])]
        [2, 0]
        """
        request, clip = self._create_request_parser().parse_predict_request(by, metric, options)
        return predict.predict_ratings(self._dataset, request, pairs, clip=clip)

    @overload
    def recommend(
        self,
        user: object,
        k: int | None = 10,
        *,
        by: SideName | None = None,
        metric: str | None = None,
        explain: Literal[False] = False,
        unknown: Unknown = "error",
        **options: Unpack[RecommendOptions],
    ) -> Recommendations[Recommendation]: ...
    @overload
    def recommend(
        self,
        user: object,
        k: int | None = 10,
        *,
        by: SideName | None = None,
        metric: str | None = None,
        explain: Literal[True],
        unknown: Unknown = "error",
        **options: Unpack[RecommendOptions],
    ) -> Recommendations[ExplainedRecommendation]: ...
    @overload
    def recommend(
        self,
        user: object,
        k: int | None = 10,
        *,
        by: SideName | None = None,
        metric: str | None = None,
        explain: bool,
        unknown: Unknown = "error",
        **options: Unpack[RecommendOptions],
    ) -> Recommendations[Any]: ...
    @retrying
    def recommend(
        self,
        user: object,
        k: int | None = 10,
        *,
        by: SideName | None = None,
        metric: str | None = None,
        explain: bool = False,
        unknown: Unknown = "error",
        **options: Unpack[RecommendOptions],
    ) -> Recommendations[Any]:
        """Return the `k` best items that `user` has not rated, as rows of (id, score, support).

        `user` is a stored id, a profile `{item: rating}` or a basket `[item, ...]`. `k=None`
        returns every item to which a neighbour contributes. `explain` adds the column `because`,
        which lists the contributions to each item as (id, similarity, rating, share). With
        `unknown="skip"`, unknown items are ignored, and an unknown user is treated as an empty
        basket.

        The defaults are `by="items"`, `metric="rp3beta"`, `method="sum"` and all neighbours. If
        neither `metric` nor `method` is set, `weighting` is "binary" and `shrinkage` is 5.

        >>> db.recommend("Toby", k=1, by="users", metric="pearson", method="average")[0]
        Recommendation(id='The Night Listener', score=3.347789..., support=5)
        """
        validate_boolean("explain", explain)
        request, fill = self._create_request_parser().parse_recommend_request(
            k, by, metric, options
        )
        return recommend.recommend_items(
            self._dataset,
            request,
            user,
            fill=fill,
            explain=explain,
            skip_unknown=should_skip_unknown(unknown),
        )

    @retrying
    def recommend_query(
        self,
        user: object,
        k: int | None = 10,
        *,
        by: SideName | None = None,
        metric: str | None = None,
        unknown: Unknown = "error",
        **options: Unpack[RecommendOptions],
    ) -> Query:
        """Build the SQLAlchemy Select for `recommend`. `fill=False` gives a simpler query."""
        request, fill = self._create_request_parser().parse_recommend_request(
            k, by, metric, options
        )
        return recommend.build_recommend_query(
            self._dataset, request, user, fill=fill, skip_unknown=should_skip_unknown(unknown)
        )

    @retrying
    def evaluate(
        self,
        metrics: ModelEntry | Iterable[ModelEntry] = None,
        k: int = 10,
        **options: Unpack[EvaluateOptions],
    ) -> Evaluation:
        """Measure `predict` and `recommend` on ratings that are held out of a copy of the data.

        Each entry of `metrics` is a metric name, a (name, options) pair or a dict of options. None
        evaluates the defaults. `k` is the length of the recommendation lists. The result has a row
        of (name, rmse, mae, unanswered, precision, recall, ndcg, coverage) for each entry, for each
        of `lists`, and then for the baselines: popularity, recent popularity (if the ratings have
        times) and the mean.

        >>> [row.name for row in db.evaluate(["cosine", ("pearson", {"shrinkage": 25})])]
        ['cosine', 'pearson shrinkage=25', 'popularity', 'mean']
        """
        with _open_evaluation_inputs(options, self._dataset) as (test, other_options):
            return experiment.evaluate_models(self._dataset, metrics, k, test, other_options)

    @retrying
    def tune(
        self,
        grid: ModelEntry | Iterable[ModelEntry] = None,
        k: int = 10,
        **options: Unpack[EvaluateOptions],
    ) -> Tuning:
        """Search for the best options of `recommend`, or of `predict` with `only="predict"`.

        `grid` has entries as in `evaluate`, in which a list of values expands to one candidate for
        each value. The default search covers similarities, `fit`, `trend` and `half_life`. The
        candidates are ranked on a validation split, and the best three are reported on a separate
        test split.

        >>> result = db.tune({"metric": ["cosine", "jaccard"], "neighbors": [2, 4]}, k=2)
        >>> len(db.recommend("Toby", k=2, **result.best))
        2
        """
        with _open_evaluation_inputs(options, self._dataset) as (test, other_options):
            return tuning.tune_models(self._dataset, grid, k, test, other_options)

    # Materialized tables

    def materialize_recommendations(
        self,
        name: str,
        k: int = 10,
        *,
        by: SideName | None = None,
        metric: str | None = None,
        **options: Unpack[MaterializeRecommendationsOptions],
    ) -> Run:
        """Store every user's `k` recommendations in the table `name`.

        Its columns are (user_id, item_id, rank, score, support), and it is refreshed like a table
        from `Side.materialize`. With `using`, each refresh of that table also refreshes this one.

        >>> db.materialize_recommendations("picks", k=3, schedule="@daily").entities
        7
        >>> len(db.materialized("picks").recommend("Toby"))
        3
        """
        refresh_options, table_options = split_options(options, *get_option_names(RefreshOptions))
        definition = self._create_request_parser().parse_table_definition(
            k, by, metric, table_options
        )
        return lifecycle.create_materialized_table(
            JOB_FACTORIES, self._backend, name, definition, refresh_options
        )

    def materialized(self, name: str) -> MaterializedTable:
        """Return the materialized table `name`, for lookups.

        >>> _ = db.items.materialize("similar_films", metric="pearson", k=3)
        >>> db.materialized("similar_films").neighbors("Superman Returns")[0].id
        'You, Me and Dupree'
        """
        table = self._materialized.get(str(name)) or MaterializedTable(self._dataset, name)
        table._reader.get()  # an unknown name is an error here, not at the first lookup
        return self._materialized.setdefault(str(name), table)

    def refresh(
        self, name: str | None = None, *, full: bool = False, due: bool = False
    ) -> Result[Run]:
        """Refresh the table `name`, or all of this handle's tables, and then their dependents.

        `full` rebuilds a table instead of recomputing only what changed. It is required to empty a
        table whose source is empty. `due` skips tables whose next scheduled run is in the future.
        Failures are raised as one `RefreshError` after the other tables are refreshed.
        """
        runs = Result(
            Run, scheduler.refresh_tables(JOB_FACTORIES, self._backend, name, full=full, due=due)
        )
        failures = [f"Refreshing {run.name!r} failed: {run.error}" for run in runs if run.error]
        if failures:
            raise RefreshError(" ".join(failures), runs)
        return runs

    def watch(
        self, name: str | None = None, *, stop: threading.Event | None = None
    ) -> Iterator[Run]:
        """Refresh tables on schedule until `stop` is set. Yield each run, including failed ones."""
        return scheduler.watch_tables(JOB_FACTORIES, self._backend, name, stop or threading.Event())

    def status(self, name: str | None = None, *, quick: bool = False) -> Result[Status]:
        """Return each materialized table's age, staleness, next run and last error.

        Computing the staleness scans the ratings. `quick` skips it.
        """
        entries = catalog.fetch_matching_entries(self._backend, name)
        statuses = status.list_statuses(JOB_FACTORIES, self._backend, entries, quick=quick)
        return Result(Status, statuses)

    def drop(self, name: str) -> None:
        """Drop the materialized table `name`, with its schedule and run history."""
        lifecycle.drop_materialized_table(self._backend, name)

    # The database itself

    def to_sql(self, query: sa.ClauseElement) -> str:
        """Compile `query` to standalone SQL for this database's engine."""
        return self._backend.to_sql(query)

    def store_macros(self) -> None:
        """Store the macros of `sqlsim.macros_sql` in a DuckDB database, for any client to use."""
        self._backend.require_feature("macros")
        statements = library.build_create_statements(list_metrics().values())
        with self._backend.write() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)

    def upgrade(self) -> tuple[str | None, str]:
        """Migrate sqlsim's tables, as the first write would. Return the (old, new) revisions."""
        with self._backend.write() as connection:
            return migrate.upgrade_schema(self._backend, connection), migrate.list_revisions()[-1]

    def close(self) -> None:
        """Close the handle. A connection or Engine that the caller supplied stays open."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<sqlsim.Database on {self._backend.label}>"

    def _synchronize_dataset(self) -> Dataset:
        """Return the dataset for `retrying`. Ratings are read in place, so it is current."""
        return self._dataset

    def _create_request_parser(self) -> RecommenderRequestParser:
        return RecommenderRequestParser(self._dataset, self.materialized)
