"""Validation of the arguments of the `Database` methods that predict and recommend."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sqlsim.api.declarations import get_option_names, split_options
from sqlsim.api.materialized import MaterializedTable
from sqlsim.api.options import FilterOptions
from sqlsim.errors import validate_boolean, validate_integer
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import ITEMS
from sqlsim.query.trend import TREND_OPTIONS
from sqlsim.query.types import ColumnType
from sqlsim.recommender.aggregation import DOT_PRODUCT_METRIC
from sqlsim.recommender.model import (
    PREDICT_DEFAULTS,
    RECOMMEND_DEFAULTS,
    ModelDefaults,
    RecommenderConfig,
)
from sqlsim.recommender.request import RecommendationRequest
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.filter_queries import resolve_filter_queries
from sqlsim.tables.access import AccessScope, build_access_error
from sqlsim.tables.definition import (
    TEXT_ID_TYPE,
    TableDefinition,
    serialize_ranking,
    serialize_source,
)
from sqlsim.tables.reader import TableReader


class RecommenderRequestParser(NamedTuple):
    """Builds requests on `dataset`. `get_materialized_table` resolves the names in `using`."""

    dataset: Dataset
    get_materialized_table: Callable[[str], MaterializedTable]

    def parse_predict_request(
        self, by: object, metric: object, options: Mapping[str, Any]
    ) -> tuple[RecommendationRequest, bool]:
        """Validate the options of `predict`. Return the request and the value of `clip`."""
        model_options = {"by": by, "metric": metric, **options}
        clip = validate_boolean("clip", model_options.pop("clip", True))
        model = self._parse_model(model_options, PREDICT_DEFAULTS)
        return RecommendationRequest(model.get_validated_source(self.dataset), model), clip

    def parse_recommend_request(
        self,
        k: object,
        by: object,
        metric: object,
        options: Mapping[str, Any],
        id_type: ColumnType | None = None,
    ) -> tuple[RecommendationRequest, bool]:
        """Validate the options of `recommend`. Return the request and the value of `fill`.

        The ids in the filters are parsed as `id_type`, by default the type of the source's items.
        """
        filters, model_options = split_options(
            {"by": by, "metric": metric, **options}, *get_option_names(FilterOptions)
        )
        fill = validate_boolean("fill", model_options.pop("fill", True))
        model = self._parse_model(model_options, RECOMMEND_DEFAULTS)
        source = model.get_validated_source(self.dataset)
        ranking = RankingConfig.parse(
            DOT_PRODUCT_METRIC,
            id_type or source.get_id_type(ITEMS),
            k,
            **resolve_filter_queries(self.dataset.backend, filters, source.item),
        )
        return RecommendationRequest(source, model, ranking), fill

    def parse_table_definition(
        self, k: object, by: object, metric: object, options: Mapping[str, Any]
    ) -> TableDefinition:
        """Validate the options of `materialize_recommendations` into a definition to store."""
        request, fill = self.parse_recommend_request(
            validate_integer("k", k), by, metric, options, TEXT_ID_TYPE
        )
        model_options = request.model.to_options()
        if not options.get("half_life"):
            # A half-life inherited from the `using` table is not stored, so it follows that table.
            model_options = model_options | {"half_life": None}
        if request.model.table is not None:  # the same holds for an inherited trend
            for name in TREND_OPTIONS:
                if options.get(name) is None:
                    model_options.pop(name, None)
        stored_options = {
            "of": "users",
            "fill": fill,
            "recipe": model_options,
            **serialize_ranking(self.dataset.backend, request.ranking),
        }
        return TableDefinition(
            "recommendations",
            stored_options,
            serialize_source(self.dataset),
            using=model_options.get("using"),
        )

    def _parse_model(
        self, options: Mapping[str, Any], defaults: ModelDefaults
    ) -> RecommenderConfig:
        self.dataset.backend.require_feature("filtering")
        return RecommenderConfig.parse(options, defaults, self._get_using_table)

    def _get_using_table(self, name: str) -> TableReader:
        """Return the reader of the materialized table `name`, if this handle may use it."""
        table = self.get_materialized_table(name)._reader.get()
        # A handle without `table` reads every table, but combines only its own with its ratings.
        reads_all_tables = self.dataset.options.table is None
        if reads_all_tables and not AccessScope(self.dataset.backend).can_combine(table.definition):
            raise build_access_error(name, "use")
        return table
