"""Datasets: what live requests read. `Dataset` is the ratings, and records have their own."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from io import IOBase
from itertools import compress
from typing import Any, cast

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.statements import QueryRunner
from sqlsim.errors import LockedError, SqlsimError, user_suggestions_enabled
from sqlsim.functions import Expression
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.source import USERS, Axis, RatingSource
from sqlsim.query.types import ColumnType
from sqlsim.results.columns import IdLabels
from sqlsim.sources import lookups, validation
from sqlsim.sources.duplicates import DuplicateCache
from sqlsim.sources.ids import IdLookup
from sqlsim.sources.inspection import SourceInfo, SourceOptions, inspect_source
from sqlsim.sources.labels import LabelRow, LabelStore, find_labelled_ids, format_label_hint
from sqlsim.sources.versions import VersionedValue


class VectorDataset(IdLookup):
    """Entities with vectors and labels, in one database."""

    @abstractmethod
    def get_source_for(self, scoring: SimilarityConfig) -> RatingSource:
        """Return the pipeline's input, after validating that `scoring` applies to it."""

    @abstractmethod
    def fetch_labels(self, axis: Axis, ids: Iterable[object]) -> IdLabels:
        """Fetch the labels of those `ids` that have one."""

    def fetch_feature_names(self, features: Iterable[Any]) -> dict[Any, Any]:
        """Fetch display names for those `features` whose ids are internal numbers."""
        return {}

    @property
    def source_info(self) -> object:
        """The metadata that statements are built from, if it can become stale."""
        return None

    def reinspect_source(self) -> object:
        """Read `source_info` again, and return it."""
        return None

    def get_runner(self, *, aggregates_entities: bool = False) -> QueryRunner:
        fetch_rows = partial(self.fetch_rows, aggregates_entities=aggregates_entities)
        return QueryRunner(fetch_rows, self.backend.statements)

    def execute_live[Result](
        self, source: RatingSource, run: Callable[[RatingSource], Result]
    ) -> Result:
        """Return `run(source)`, computed from an equivalent faster source if one is known."""
        return run(source)


class Dataset(VectorDataset):
    """The ratings that `options` locate in the database of `backend`."""

    def __init__(self, backend: Backend, options: SourceOptions) -> None:
        super().__init__(backend)
        self.options = options
        self._source_info = VersionedValue(self._inspect_source, expires=True)
        self._unique_key_check = VersionedValue(
            self.reinspect_source, lambda: self.source_info.relation.fetch_version()
        )
        self._source_error = VersionedValue(
            self._find_source_error, lambda: self.source_info, expires=True
        )
        self._labels = LabelStore(backend)
        self._duplicate_cache: DuplicateCache | None = None
        self.cached_fits: dict[object, VersionedValue[Any]] = {}  # see recommender/fit_cache.py

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.backend, self.options)

    @property
    def source_info(self) -> SourceInfo:
        return self._source_info.get()

    @property
    def source(self) -> RatingSource:
        return self.source_info.source

    def reinspect_source(self) -> SourceInfo:
        return self._source_info.reload()

    def _inspect_source(self) -> SourceInfo:
        with self.backend.read() as connection:
            return inspect_source(self.backend, connection, self.options)

    def _find_source_error(self) -> str | None:
        return validation.find_source_error(self.fetch_rows, self.source_info, self.options)

    def require_loaded_source(self, verb: str) -> None:
        """Raise if the ratings are in the user's own table. `verb` names the refused write."""
        if self.options.table is not None:
            raise SqlsimError(
                f"This handle reads your own table, which sqlsim never writes to. To {verb} "
                "ratings, use your own SQL, or connect without table=."
            )

    def get_validated_source(self) -> RatingSource:
        """Return the source, or raise if its rows would give an empty or wrong result."""
        if self.options.table is None:
            return self.source
        if self.source.duplicates == "none" != self.options.duplicates:
            self._unique_key_check.get()  # without its key, duplicates would be counted twice
        if self._source_error.get() and (message := self._source_error.reload()):
            raise SqlsimError(message)
        return self.source

    def get_source_for(self, scoring: SimilarityConfig) -> RatingSource:
        source = self.get_validated_source()
        validation.validate_source_for_scoring(self.fetch_rows, self.source_info, scoring)
        return source

    def execute_live[Result](
        self, source: RatingSource, run: Callable[[RatingSource], Result]
    ) -> Result:
        if not self.backend.has_fast_hashing or source.duplicates in ("none", "error"):
            return run(source)
        cache = self._duplicate_cache
        if cache is None or cache.source is not source:
            cache = self._duplicate_cache = DuplicateCache(source, self.fetch_rows)
        return cache.execute_request(run)

    def get_id_column(self, axis: Axis) -> Expression:
        return self.backend.statements.get_statement(_build_usable_rows, self.source).c[axis.entity]

    def build_id_hint(self, axis: Axis, id: object) -> str:
        source = self.get_validated_source()
        if not self.fetch_rows(lookups.select_any_row(source.select_rows().subquery())):
            hint = ", or name your own table with table=" if self.options.table is None else ""
            return f" There are no ratings yet: load some{hint}."
        if not isinstance(id, int) and self.find_ids(axis.opposite, [id]) != [None]:
            return f" That is the id of one of the {axis.opposite.name}."
        if _is_private(axis):
            stored_ids = self.find_ids(axis, self.find_ids_by_label(axis, id))
            is_label = any(stored_id is not None for stored_id in stored_ids)
            return " That is a label. Pass the id that find() gives." if is_label else ""
        labels = [] if str(id).isdigit() else self._fetch_similar_labels(axis, str(id))
        return format_label_hint(labels, str(id)) or super().build_id_hint(axis, id)

    def fetch_labels(self, axis: Axis, ids: Iterable[object]) -> IdLabels:
        source_info = self.source_info
        id_type = source_info.source.get_id_type(axis)
        return self.read_labels(axis, ids, id_type) if source_info.has_labels else IdLabels(id_type)

    def read_labels(self, axis: Axis, ids: Iterable[object], id_type: ColumnType) -> IdLabels:
        """Fetch labels without inspecting the source. The table of labels must exist."""
        return self._labels.fetch_labels(axis, ids, id_type)

    def find_ids_by_label(self, axis: Axis, name: object) -> list[str]:
        """Return the ids, as text, whose label is `name` in any letter case."""
        return find_labelled_ids(self._fetch_similar_labels(axis, str(name)), str(name))

    def find_id_by_label(self, axis: Axis, name: object) -> str | None:
        ids = self.find_ids_by_label(axis, name)
        if len(ids) > 1:
            listing = f"{len(ids)} users" if _is_private(axis) else ", ".join(ids)
            raise SqlsimError(f"{name!r} is the label of {listing}. Pass one of those ids.")
        return ids[0] if ids else None

    def _fetch_similar_labels(self, axis: Axis, text: str) -> list[LabelRow]:
        labels = self._labels.fetch_similar_labels(axis, text)
        if self.options.table is None or not labels:
            return labels
        # All sources share one table of labels, and must not see each other's.
        stored_ids = self.find_ids(axis, [id for id, _ in labels])
        return list(compress(labels, (id is not None for id in stored_ids)))


def _build_usable_rows(source: RatingSource) -> sa.Subquery:
    return source.select_rows().subquery()


def _is_private(axis: Axis) -> bool:
    """Whether an error message must not reveal other ids on `axis`."""
    return axis is USERS and not user_suggestions_enabled.get()


def retrying[Method: Callable[..., Any]](method: Method) -> Method:
    """Run `method` on current data, and again if it fails because the source's types changed."""

    @wraps(method)
    def call_with_retry(self: Any, *arguments: Any, **options: Any) -> Any:
        dataset: VectorDataset = self._synchronize_dataset()
        initial_source_info = dataset.source_info
        arguments = tuple(map(_buffer_iterator, arguments))
        options = {name: _buffer_iterator(value) for name, value in options.items()}
        try:
            return method(self, *arguments, **options)
        except SqlsimError as error:
            if isinstance(error, LockedError) or dataset.reinspect_source() == initial_source_info:
                raise
        return method(self, *arguments, **options)

    return cast(Method, call_with_retry)


def _buffer_iterator(value: object) -> object:
    """Convert an iterator to a list, so that a second attempt can read it too."""
    return list(value) if isinstance(value, Iterator) and not isinstance(value, IOBase) else value
