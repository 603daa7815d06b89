"""Encodes records as vectors of (entity, feature, value), in DuckDB's SQL.

Every kind takes one path. Its columns become *amounts*, which say how much of each feature a row
has. The amounts give each feature a centre and a factor. A value is (amount − centre) × factor.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.functions import Expression, absolute, double, ln, ratio, sqrt
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.types import DOUBLE_ARRAY
from sqlsim.records import cells, tokens
from sqlsim.records.cells import Markers, parse_categories
from sqlsim.records.features import FeatureConfig

# A column whose range is below this fraction of its magnitude varies only by rounding error.
ROUNDING_ERROR = 1e-14


class RecordFields(NamedTuple):
    """The encoder's input: texts with their weights, category cells as text, or a list of numbers.

    `missing` and `list_separator` say how to parse the cells. `string_positions` are those,
    from 1, of the category columns that are typed as strings.
    """

    entity: Expression
    texts: Sequence[tuple[Expression, float]]
    categories: Sequence[Expression]
    vector: Expression | None
    is_ascii: bool = False
    missing: Markers = ()
    list_separator: str | None = None
    string_positions: frozenset[int] = frozenset()
    is_search: bool = False  # the one text is a search query, and not a cell to be parsed


class FeatureAmounts(NamedTuple):
    rows: sa.FromClause  # (entity, feature, amount)
    names: sa.FromClause  # (feature, name)


def get_value_column_name(scoring: SimilarityConfig) -> str:
    """Return the column of `build_vectors` to score. A weighting replaces the built-in tf-idf."""
    return "amount" if scoring.weighting else "value"


def encode_records(
    ctes: CTEBuilder, features: FeatureConfig, tables: Sequence[RecordFields]
) -> tuple[sa.FromClause, sa.FromClause]:
    """Add and return the vectors of all `tables`, and the feature statistics that scaled them."""
    amounts = build_amounts(ctes, features, tables)
    statistics = build_feature_statistics(ctes, features, amounts)
    return build_vectors(ctes, features, amounts.rows, statistics), statistics


def encode_query_record(
    ctes: CTEBuilder,
    features: FeatureConfig,
    record: RecordFields,
    statistics: sa.FromClause,
    row_count: Expression,
) -> sa.FromClause:
    """Add the vector of a `record` that is not among the `row_count` rows that gave `statistics`.

    A token that no row has matches nothing, and counts in the norm at the highest idf.
    """
    amounts = build_amounts(ctes, features, [record])
    if features.is_dense:
        return build_vectors(ctes, features, amounts.rows, statistics)
    names = amounts.names
    query = _select_labelled(
        feature=names.c.feature,
        stored_feature=sa.func.coalesce(statistics.c.feature, -names.c.feature),
        centre=double(0),
        factor=sa.func.coalesce(statistics.c.factor, ln(1 + row_count) + 1),
    ).outerjoin_from(names, statistics, statistics.c.name == names.c.name)
    query_statistics = ctes.add_cte("query_statistics", query, materialized=True)
    vector = build_vectors(ctes, features, amounts.rows, query_statistics)
    renumbered = select_with_columns(vector, feature=query_statistics.c.stored_feature)
    return ctes.add_cte(
        "query_vector", renumbered.where(query_statistics.c.feature == vector.c.feature)
    )


def build_amounts(
    ctes: CTEBuilder, features: FeatureConfig, tables: Sequence[RecordFields]
) -> FeatureAmounts:
    """Add the amount of each feature in each row. All `tables` share the features' numbers."""
    if not features.is_dense:
        return _build_token_amounts(ctes, features, tables)
    elements = _build_union([_select_elements(table) for table in tables])
    rows = ctes.add_cte("amounts", elements, materialized=False)
    position, name = _unnest_with_position(sa.func.list_value(*features.columns))
    names = ctes.add_cte("names", _select_labelled(feature=position, name=name))
    return FeatureAmounts(rows, names)


def _select_elements(table: RecordFields) -> Query:
    """Select (entity, feature, amount) for each number that is not NULL. Features count from 1."""
    position, amount = _unnest_with_position(table.vector)
    elements = _select_labelled(entity=table.entity, feature=position, amount=amount).subquery()
    return sa.select(elements).where(elements.c.amount.is_not(None))


def _build_token_amounts(
    ctes: CTEBuilder, features: FeatureConfig, tables: Sequence[RecordFields]
) -> FeatureAmounts:
    pieces = _build_pieces(ctes, features, tables)
    # Tokens refer to a piece by its id. A copy of the piece for each would take quadratic memory.
    numbered = _select_labelled(piece_id=sa.func.row_number().over(), piece=pieces.c.piece)
    distinct_pieces = ctes.add_cte(
        "distinct_pieces", numbered.group_by(pieces.c.piece), materialized=True
    )
    is_ascii = all(table.is_ascii for table in tables)
    vocabulary = _build_vocabulary(ctes, features, distinct_pieces, is_ascii=is_ascii)

    # Words are counted. A trigram or a category counts once in each column that has it.
    is_counted = bool(features.text) and features.tokens == "words"
    amount = (sa.func.sum if is_counted else sa.func.max)(vocabulary.c.amount * pieces.c.weight)
    keys = (pieces.c.entity, vocabulary.c.feature)
    query = sa.select(*keys, double(amount).label("amount")).where(
        pieces.c.piece == distinct_pieces.c.piece,
        distinct_pieces.c.piece_id == vocabulary.c.piece_id,
    )
    if is_counted or all(len(table.texts) < 2 for table in tables):
        query = query.group_by(*keys)
    else:
        column_amounts = ctes.add_cte("column_amounts", query.group_by(*keys, pieces.c.field))
        keys = (column_amounts.c.entity, column_amounts.c.feature)
        total = double(sa.func.sum(column_amounts.c.amount))
        query = sa.select(*keys, total.label("amount")).group_by(*keys)
    names = sa.select(vocabulary.c.feature, vocabulary.c.token.label("name")).distinct()
    return FeatureAmounts(
        ctes.add_cte("amounts", query, materialized=True), ctes.add_cte("names", names)
    )


def _build_pieces(
    ctes: CTEBuilder, features: FeatureConfig, tables: Sequence[RecordFields]
) -> sa.FromClause:
    """Add (entity, field, piece, weight) for each category and each space-delimited run of text."""
    queries: list[Query] = []
    string_positions = frozenset.intersection(*(table.string_positions for table in tables))
    for table in tables:
        if table.texts:
            queries.append(_select_text_pieces(ctes, table))
        if table.categories:
            queries.append(_select_category_pieces(ctes, features, table, string_positions))
    return ctes.add_cte("pieces", _build_union(queries), materialized=True)


def _select_text_pieces(ctes: CTEBuilder, table: RecordFields) -> Query:
    """Select (entity, field, piece, weight), in SQL that parses a cell once for all columns."""
    texts, weights = zip(*table.texts, strict=True)
    position, text = _unnest_with_position(sa.func.list_value(*texts))
    unnested = _select_labelled(entity=table.entity, position=position, text=text)
    text_cells = ctes.add_cte("text_cells", unnested, materialized=True)
    text = sa.type_coerce(text_cells.c.text, sa.Text)
    return _select_labelled(
        entity=text_cells.c.entity,
        field=text_cells.c.position - 1,
        piece=tokens.split_on_spaces(
            text if table.is_search else cells.parse_text(text, table.missing)
        ),
        weight=sa.func.list_extract(
            sa.func.list_value(*map(double, weights)), text_cells.c.position, type_=sa.Double
        ),
    )


def _build_vocabulary(
    ctes: CTEBuilder, features: FeatureConfig, distinct_pieces: sa.FromClause, *, is_ascii: bool
) -> sa.FromClause:
    """Add (piece_id, token, amount, feature), where `feature` numbers the distinct tokens."""
    piece_id, piece = distinct_pieces.c
    # A category is a piece that is its own token. It has a space, which no piece of text has.
    is_category = sa.func.contains(piece, " ", type_=sa.Boolean)
    categories = _select_labelled(piece_id=piece_id, token=piece, amount=sa.literal(1))
    queries = [categories.where(is_category)]
    if features.text:
        text_pieces = ctes.add_cte("text_pieces", sa.select(piece_id, piece).where(~is_category))
        text_tokens = tokens.build_tokens(ctes, text_pieces, features.tokens, is_ascii=is_ascii)
        queries.append(sa.select(text_tokens))
    piece_tokens = ctes.add_cte("piece_tokens", _build_union(queries))
    feature = sa.cast(sa.func.dense_rank().over(order_by=piece_tokens.c.token), sa.Integer)
    return ctes.add_cte(
        "vocabulary", select_with_columns(piece_tokens, feature=feature), materialized=True
    )


def _select_category_pieces(
    ctes: CTEBuilder,
    features: FeatureConfig,
    table: RecordFields,
    string_positions: frozenset[int],
) -> Query:
    """Select (entity, field, piece, weight). Each distinct cell of a column is parsed once."""
    position, text = _unnest_with_position(sa.func.list_value(*table.categories))
    cells = ctes.add_cte(
        "category_cells", _select_labelled(entity=table.entity, position=position, text=text)
    )
    distinct_cells = ctes.add_cte(
        "distinct_cells", sa.select(cells.c.position, cells.c.text).distinct(), materialized=True
    )
    is_string = distinct_cells.c.position.in_([*map(sa.literal, sorted({0, *string_positions}))])
    value = sa.func.unnest(
        parse_categories(distinct_cells.c.text, table.missing, table.list_separator, is_string)
    )
    values = ctes.add_cte(
        "category_values", sa.select(distinct_cells, value.label("value")), materialized=True
    )
    column_name = sa.func.list_extract(sa.func.list_value(*features.categories), cells.c.position)
    # Without text, the square root makes a category add its weight to an inner product.
    weights = [weight if features.text else math.sqrt(weight) for weight in features.column_weights]
    return _select_labelled(
        entity=cells.c.entity,
        field=-cells.c.position,
        piece=sa.func.concat(column_name, ": ", values.c.value, type_=sa.Text),
        weight=_build_weight_lookup(weights, cells.c.position),
    ).where(
        values.c.position == cells.c.position,
        values.c.text == cells.c.text,
        values.c.value.is_not(None),
    )


def build_feature_statistics(
    ctes: CTEBuilder, features: FeatureConfig, amounts: FeatureAmounts
) -> sa.FromClause:
    """Add (feature, centre, factor, name). For text, the factor is scikit-learn's smoothed idf."""
    rows, names = amounts
    amount = double(rows.c.amount)
    centre: Expression = double(0)
    factor: Expression = double(1)
    if features.text:
        row_count = sa.select(sa.func.count(rows.c.entity.distinct())).scalar_subquery()
        factor = ln(ratio(1 + row_count.correlate(None), 1 + sa.func.count())) + 1
    elif features.numbers and features.scale:
        minimum, maximum = sa.func.min(amount), sa.func.max(amount)
        centre, spread = minimum, maximum - minimum
        if features.scale == "standard":
            centre, spread = sa.func.avg(amount), sa.func.stddev_pop(amount)
        # A constant column becomes 0, and so affects no distance.
        is_varying = maximum - minimum > ROUNDING_ERROR * absolute(maximum)
        factor = sa.case((is_varying, ratio(1, spread)), else_=0.0)
    if features.numbers and features.weights:
        factor = factor * _build_weight_lookup(features.column_weights, rows.c.feature)
    query = _select_labelled(feature=rows.c.feature, centre=double(centre), factor=double(factor))
    scales = ctes.add_cte("feature_scales", query.group_by(rows.c.feature))
    named_scales = sa.select(scales, names.c.name).where(names.c.feature == scales.c.feature)
    return ctes.add_cte("statistics", named_scales, materialized=True)


def build_vectors(
    ctes: CTEBuilder, features: FeatureConfig, amounts: sa.FromClause, statistics: sa.FromClause
) -> sa.FromClause:
    """Add (entity, feature, amount, value). The values of a text have the norm 1."""
    amount = double(amounts.c.amount)
    if not (features.text or features.numbers):
        return ctes.add_cte(
            "encoded", select_with_columns(amounts, value=amount), materialized=False
        )
    query = select_with_columns(amounts, value=(amount - statistics.c.centre) * statistics.c.factor)
    scaled = ctes.add_cte(
        "scaled", query.where(statistics.c.feature == amounts.c.feature), materialized=False
    )
    if features.numbers:
        return scaled
    entity, value = scaled.c.entity, scaled.c.value
    norm = sqrt(sa.func.sum(value * value)).label("norm")
    norms = ctes.add_cte("norms", sa.select(entity, norm).group_by(entity))
    normalized = select_with_columns(scaled, value=ratio(value, norms.c.norm))
    return ctes.add_cte("encoded", normalized.where(norms.c.entity == entity), materialized=False)


def _build_weight_lookup(weights: Sequence[float], position: Expression) -> Expression:
    """Return the element of `weights` at `position`, which counts from 1."""
    return sa.func.list_extract(sa.cast(repr(weights), DOUBLE_ARRAY), position, type_=sa.Double)


def _unnest_with_position(values: Expression | None) -> tuple[Expression, Expression]:
    return sa.cast(sa.func.generate_subscripts(values, 1), sa.Integer), sa.func.unnest(values)


def _select_labelled(**columns: Expression) -> Query:
    """Select each of `columns` under its keyword."""
    return sa.select(*(column.label(name) for name, column in columns.items()))


def _build_union(queries: Sequence[Query]) -> Query | sa.CompoundSelect[Any]:
    return sa.union_all(*queries) if len(queries) > 1 else queries[0]
