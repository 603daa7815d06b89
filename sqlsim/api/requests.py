"""Validation of the arguments of `Side` and `Records` methods into request objects."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import sqlalchemy as sa

from sqlsim.api.declarations import get_option_names, split_options
from sqlsim.api.options import LinkOptions, RuleOptions
from sqlsim.errors import MAX_COUNT, SqlsimError, validate_boolean
from sqlsim.execution.vector_source import VectorSource
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.types import ColumnType
from sqlsim.sources.filter_queries import fetch_filters, resolve_filter_queries
from sqlsim.sources.profiles import is_profile
from sqlsim.tables.definition import TEXT_ID_TYPE, TableDefinition, serialize_ranking
lazy from sqlsim.execution.neighbors import NeighborRequest
lazy from sqlsim.tables import result_table

RULE_OPTION_NAMES = get_option_names(RuleOptions)


class MatchRequest(NamedTuple):
    """The validated options of `groups` and `match`."""

    scoring: SimilarityConfig
    ranking: RankingConfig
    within: list[str]
    unmatched: bool
    into: sa.TableClause | None


def parse_pair_request(
    vectors: VectorSource,
    metric: str | None,
    options: Mapping[str, Any],
    *,
    standalone: bool = False,
) -> NeighborRequest:
    """Validate the scoring options into a request that has no ranking.

    With `standalone`, the request reads the caller's database, so the caller can run its statement.
    """
    scoring = vectors.parse_scoring(metric, options)
    if standalone:
        source = vectors.build_standalone_source(scoring)
    else:
        source = vectors.dataset.get_source_for(scoring)
    return NeighborRequest(source, vectors.axis, scoring)


def parse_neighbor_request(
    vectors: VectorSource,
    metric: str | None,
    k: object,
    options: Mapping[str, Any],
    *,
    standalone: bool = False,
) -> NeighborRequest:
    """Validate the scoring options, `k` and the filters. See `parse_pair_request`."""
    filters, scoring_options = split_options(options, *RULE_OPTION_NAMES)
    request = parse_pair_request(vectors, metric, scoring_options, standalone=standalone)
    ranking = parse_ranking(vectors, request.scoring, k, filters, standalone=standalone)
    return request._replace(ranking=ranking)


def parse_ranking(
    vectors: VectorSource,
    scoring: SimilarityConfig,
    k: object,
    filters: Mapping[str, Any],
    *,
    standalone: bool = False,
) -> RankingConfig:
    """Validate `k` and the `filters`. Their queries run now if the dataset is a private copy."""
    id_column = vectors.id_column
    filters = resolve_filter_queries(vectors.backend, filters, id_column)
    if not standalone and vectors.dataset.backend is not vectors.backend:
        filters = fetch_filters(vectors.backend, filters)
    return RankingConfig.parse(scoring.metric, cast(ColumnType, id_column.type), k, **filters)


def restrict_request_to_ids(
    vectors: VectorSource,
    request: NeighborRequest,
    ids: Iterable[object] | None,
    *,
    skip_unknown: bool = False,
) -> NeighborRequest:
    """Return `request` for the neighbours of only `ids`. None means all entities."""
    if ids is None:
        return request
    stored_ids = vectors.dataset.resolve_ids(
        vectors.axis, parse_id_list(ids), skip_unknown=skip_unknown
    )
    existing_ids = tuple(id for id in stored_ids if id is not None)
    return request._replace(ranking=replace(request.ranking, ids=existing_ids))


def parse_match_request(
    vectors: VectorSource, metric: str | None, k: object, options: Mapping[str, Any]
) -> MatchRequest:
    """Validate the options of `groups` or `match`."""
    link_options, scoring_options = split_options(options, *get_option_names(LinkOptions))
    scoring = vectors.parse_scoring(metric, scoring_options)
    min_score, max_distance = link_options.get("min_score"), link_options.get("max_distance")
    return MatchRequest(
        scoring,
        RankingConfig.parse_threshold(scoring.metric, k, min_score, max_distance),
        parse_column_names(link_options.get("within")),
        validate_boolean("unmatched", link_options.get("unmatched", False)),
        result_table.resolve_new_table(vectors.backend, link_options.get("into")),
    )


def parse_neighbors_definition(
    vectors: VectorSource, metric: str | None, k: object, options: Mapping[str, Any]
) -> TableDefinition:
    """Validate the options of `Side.materialize` into the definition that the catalog stores."""
    filters, scoring_options = split_options(options, *RULE_OPTION_NAMES, "ids")
    scoring = vectors.parse_scoring(metric, scoring_options)
    ranking = RankingConfig.parse(
        scoring.metric,
        TEXT_ID_TYPE,
        MAX_COUNT if k is None else k,
        **resolve_filter_queries(vectors.backend, filters, vectors.id_column),
    )
    stored_options = {
        "of": vectors.axis.name,
        **scoring.to_options(),
        **serialize_ranking(vectors.backend, ranking),
    }
    if scoring.metric.distance and ranking.min_score is not None:
        stored_options |= {"min_score": None, "max_distance": ranking.min_score}
    return TableDefinition("neighbors", stored_options, vectors.serialize_source(scoring))


def is_stored_id(id: object, text: str | None) -> bool:
    """Return whether the arguments name a stored entity, not a profile, a record or a text."""
    if (id is None) == (text is None):
        raise SqlsimError("Pass either an id or a profile, or text=.")
    return text is None and not is_profile(id)


def parse_column_names(names: str | Iterable[str] | None) -> list[str]:
    """Normalize None, one column name or several to a list."""
    if names is None:
        return []
    return list(names) if is_profile(names) else [str(names)]


def parse_id_list(ids: Iterable[object]) -> list[object]:
    """Return `ids` as a list, or raise if it is a single id."""
    if not is_profile(ids):
        raise SqlsimError(
            f"ids must be a list of ids, not {type(ids).__name__} {ids!r}: pass [{ids!r}]."
        )
    return list(ids)
