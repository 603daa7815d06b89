"""Generates queries/recommend: one user's list, with variables for its options."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import MAX_COUNT
from sqlsim.functions import Expression, double, epoch_seconds, to_number, to_seconds
from sqlsim.macros import checks, fragments
from sqlsim.macros.checks import ArgumentCheck, check_integer, check_range
from sqlsim.macros.formatter import format_comment
from sqlsim.macros.macro import build_table_reference
from sqlsim.macros.recommend import (
    ItemPredicate,
    convert_to_similarities,
    resolve_user,
    select_recommendations,
)
from sqlsim.metrics import SimilarityConfig, find_metric, list_metrics
from sqlsim.query.cte import CTEBuilder
from sqlsim.query.source import ITEMS, USERS
from sqlsim.query.trend import TrendConfig
from sqlsim.query.types import ColumnType
from sqlsim.recommender.aggregation import DOT_PRODUCT_METRIC, PAIR_COLUMNS
from sqlsim.recommender.model import METHOD_FORMULAS, RECOMMEND_DEFAULTS, RecommenderConfig
from sqlsim.sources import times
from sqlsim.sources.lookups import SAMPLE_ROWS
from sqlsim.storage import schema
from sqlsim.tables.catalog import RESULT_COLUMNS
from tools import sql_files
from tools.variables import ScriptVariables, format_header, format_script, get_variable

# Each method's file uses the side and the metric that are customary for that method.
METHOD_DEFAULTS = {
    "average": (USERS, "pearson"),
    "centered": (ITEMS, "centered_cosine"),
    "baseline": (ITEMS, "pearson_baseline"),
    "sum": (ITEMS, "cosine"),
}

NO_HALF_LIFE = 1e300  # days, so that nothing decays

RETURNS = (
    "Returns (user_id, item_id, rank, score, support) for items that the user has not rated. "
    "A short list is made up with the most rated items, which have no score and support 0."
)
VARIABLES = {
    "id": "the user",
    **{name: sql_files.VARIABLES[name] for name in ("source", "k", "duplicates")},
}


def _define_variables(**defaults: Any) -> ScriptVariables:
    arguments = ScriptVariables(source=sql_files.RATINGS_TABLE, k=10, **defaults)
    arguments.update(id=get_variable("id"))
    return arguments


def generate_script(
    ctes: CTEBuilder,
    arguments: ScriptVariables,
    model: RecommenderConfig,
    argument_checks: list[ArgumentCheck],
    is_eligible: ItemPredicate | None = None,
    trend_items: sa.FromClause | None = None,
) -> str:
    rows, source_checks = sql_files.build_source_rows(ctes, arguments, map(sa.column, PAIR_COLUMNS))
    unset = (arguments["id"].is_(None), "Set the variable id.")
    if model.scoring.half_life is not None:
        argument_checks = [*argument_checks, _check_time_encoding(rows, model.scoring.half_life)]
    add_checks = partial(checks.select_first_error, [unset, *source_checks, *argument_checks])
    ratings, query_ids = resolve_user(ctes, rows, arguments, add_checks)
    rated = fragments.rename_to_user_item(ratings)
    if model.scoring.half_life is not None:
        rated = rated.add_columns(_build_seconds(sa.column("rated_at")).label("rated_at"))
    return format_script(
        select_recommendations(
            ctes, rated, query_ids, model, arguments["k"], is_eligible, trend_items
        ),
        arguments,
    )


def _check_time_encoding(rows: sa.FromClause, half_life: Any) -> ArgumentCheck:
    """Under a half-life, reject numeric times that are not Unix times, as Python does."""
    number: Expression = to_number(sa.cast(rows.c.rated_at, sa.Text))
    sampled = sa.select(number.label("number")).where(rows.c.rated_at.is_not(None))
    sample = sampled.limit(SAMPLE_ROWS).subquery()
    number = sample.c.number
    digits = sa.func.printf("%.0f", number)
    is_date = (number % 1 == 0) & sa.func.regexp_full_match(
        digits, times.COMPACT_DATE_PATTERN.pattern
    )
    ranges = times.RANGES_BY_ENCODING.items()
    branches = (((number >= low) & (number < high), name) for name, (low, high) in ranges)
    encoding = sa.case((is_date, "a date or a year"), *branches).label("encoding")
    encodings = sa.select(encoding).where(number > 0).subquery()
    share = sa.func.count() / sa.func.sum(sa.func.count()).over()
    shares = sa.select(encodings, share.label("fraction")).group_by(encodings.c.encoding).subquery()
    is_misread = sa.exists().where(
        shares.c.encoding.is_not(None), shares.c.fraction >= times.MIN_SAMPLE_SHARE
    )
    return (
        half_life < NO_HALF_LIFE
    ) & is_misread, "rated_at holds numbers that are not Unix times. Make it a TIMESTAMP."


def _build_seconds(time: Expression) -> Expression:
    """Convert a time of unknown column type to Unix seconds, through text."""
    text = sa.cast(time, ColumnType("VARCHAR", str))
    return sa.func.coalesce(epoch_seconds(to_number(text)), sa.func.TRY(to_seconds(text)))


def _format_file(name: str, title: str, variables: dict[str, str], text: str) -> dict[str, str]:
    path, example = f"queries/recommend/{name}.sql", "SET VARIABLE id = 'Toby'"
    return {
        path: format_comment(title)
        + format_header(RETURNS, VARIABLES | variables, example, path)
        + text
    }


def _generate_live_file(
    name: str, title: str, model: RecommenderConfig, variables: dict[str, str]
) -> dict[str, str]:
    """Generate a file that computes similarities itself. `model` supplies the defaults."""
    metric = replace(model.scoring.metric, shrinkage=model.scoring.shrinkage)
    defaults = {name: value.default for name, value in metric.parameters.items()}
    arguments = _define_variables(min_overlap=1, shrinkage=metric.shrinkage, **defaults)
    parameters = tuple((name, arguments[name]) for name in defaults)
    options = arguments["min_overlap"], arguments["shrinkage"], model.scoring.weighting
    model = replace(model, scoring=SimilarityConfig(metric, parameters, *options))
    argument_checks = [
        check_integer("min_overlap", arguments["min_overlap"], 0),
        check_range("shrinkage", arguments["shrinkage"], 0),
        *checks.check_parameters(metric, arguments),
    ]
    if "neighbors" in variables:
        arguments.define_option("neighbors", MAX_COUNT)
        model = replace(model, neighbors=arguments["neighbors"])
        argument_checks.append(check_integer("neighbors", model.neighbors, 1))
    if model.method != "sum":
        arguments.define_option("damping", 0)
        model = replace(model, damping=arguments["damping"])
        argument_checks.append(check_range("damping", model.damping, 0))
        variables = variables | {"damping": "added to Σ s [0]"}
    overlap = {"min_overlap": sql_files.VARIABLES["min_overlap"]}
    variables = variables | overlap | sql_files.describe_metric_variables(metric)
    return _format_file(
        name,
        title,
        variables,
        generate_script(fragments.create_cte_builder(), arguments, model, argument_checks),
    )


def _select_metadata(
    ctes: CTEBuilder, arguments: ScriptVariables, suffix: str, table: sa.Table, *columns: str
) -> sa.FromClause:
    """Select `columns` of the rows about `lists` in sqlsim's `table`, as the CTE stored_`suffix`.

    There are no rows if the table is missing, or the last of `columns`, as before a migration.
    """
    name = str(table.name)
    catalog = sa.func.duckdb_columns().table_valued("database_name", "table_name", "column_name")
    is_here = sa.and_(
        catalog.c.database_name == sa.func.current_database(),
        catalog.c.table_name == name,
        catalog.c.column_name == columns[-1],
    )
    nulls = (
        sa.cast(sa.null(), column.type).label(column.name) for column in table.c["name", *columns]
    )
    placeholder = ctes.add_cte(f"no_{suffix}", sa.select(*nulls)).description
    chosen = arguments.set_variable(
        f"sqlsim_{suffix}", sa.case((sa.exists().where(is_here), name), else_=placeholder)
    )
    rows = build_table_reference(chosen, "name", *columns, alias="metadata")
    is_about_lists = sa.func.lower(rows.c.name) == sa.func.lower(arguments["lists"])
    return ctes.add_cte(f"stored_{suffix}", sa.select(*rows.c[columns]).where(is_about_lists))


def _build_definition_reader(
    ctes: CTEBuilder, arguments: ScriptVariables
) -> Callable[[str], Expression]:
    """Return a function that selects a JSON path of the table's stored definition, or NULL."""
    row = _select_metadata(ctes, arguments, "tables", schema.tables, "definition")
    return lambda path: sa.select(row.c.definition.op("->>")(path)).scalar_subquery()


def _generate_stored_file() -> dict[str, str]:
    ctes, arguments = (
        fragments.create_cte_builder(),
        _define_variables(lists="similar_items", neighbors=MAX_COUNT),
    )
    rows = ctes.add_cte(
        "lists",
        sa.select(build_table_reference(arguments["lists"], *RESULT_COLUMNS["neighbors"])),
        materialized=False,
    )
    read_definition = _build_definition_reader(ctes, arguments)
    declared = sa.func.coalesce(
        *(
            sa.cast(value, sa.Boolean)
            for value in (read_definition("$.distance"), get_variable("distance"))
        )
    )
    first, later = rows.alias("first"), rows.alias("later")
    gap = later.c.score - first.c.score
    differs = sa.func.abs(gap) > sa.func.abs(first.c.score) * 1e-7 + 1e-8
    comparisons = sa.select((gap > 0).label("rises")).where(
        first.c.rank == 1, later.c.id == first.c.id
    )
    slope = ctes.add_cte("slope", comparisons.where(differs, declared.is_(None)).limit(1))
    # A definition from 0.1.0 has only the metric's name.
    distances = [name for name, m in list_metrics().items() if m.distance and m.is_built_in]
    evidence = (
        declared,
        sa.select(slope).scalar_subquery(),
        read_definition("$.options.metric").in_(distances),
    )
    is_distance = sa.func.coalesce(*evidence).label("is_distance")
    direction = ctes.add_cte("direction", sa.select(is_distance), materialized=True)
    table: Any = convert_to_similarities(ctes, rows, sa.select(direction).scalar_subquery())
    half_life: Any = sa.func.coalesce(double(read_definition("$.options.half_life")), NO_HALF_LIFE)
    stored_trends = _select_metadata(
        ctes, arguments, "trends", schema.items, "id", "place", "trend"
    )
    query = sa.select(stored_trends).where(stored_trends.c.trend.is_not(None))
    trend_items = ctes.add_cte("trend_items", query)
    # The factors are stored, so only the power is used. A power of 0 makes the default factor 1.
    trend_power: Any = sa.func.coalesce(double(read_definition("$.options.trend_power")), 0)
    trend = TrendConfig(NO_HALF_LIFE, trend_power)
    model = RecommenderConfig(
        ITEMS,
        SimilarityConfig(DOT_PRODUCT_METRIC, half_life=half_life),
        "sum",
        arguments["neighbors"],
        table=table,
        trend=trend,
        stored_trend=trend,
    )
    variables = {
        "lists": "a materialized table of items' neighbours, or its Parquet file [similar_items]",
        "distance": "whether its scores are distances, where it has no stored definition",
        "neighbors": "how many neighbours of each rated item are scored [all]",
    }
    argument_checks = [
        check_integer("neighbors", arguments["neighbors"], 1),
        (read_definition("$.options.of") == "users", "Set lists to a table of items' neighbours."),
        (
            sa.exists().where(direction.c.is_distance.is_(None), rows.c.rank == 1),
            "Nothing shows whether these scores are distances. Set distance to true or false.",
        ),
        (
            (trend_power > 0) & (read_definition("$.has_items") == "false"),
            "The trend of this table is not stored for its type of ids. Use sqlsim recommend.",
        ),
    ]
    items = _select_metadata(ctes, arguments, "items", schema.items, "id", "place")

    def is_eligible(item_id: Expression) -> sa.ColumnElement[bool]:
        is_unfiltered = sa.and_(
            read_definition("$.kind").is_not(None),
            *(read_definition(f"$.options.{name}").is_(None) for name in ("among", "exclude")),
        )
        eligible_ids = sa.select(items.c.id).where(items.c.place > 0)
        return is_unfiltered | sa.cast(item_id, sa.Text).in_(eligible_ids)

    script = generate_script(ctes, arguments, model, argument_checks, is_eligible, trend_items)
    return _format_file(
        "stored", f"{METHOD_FORMULAS['sum']} by items, where s is stored", variables, script
    )


def generate_files() -> dict[str, str]:
    default = RecommenderConfig.parse({}, RECOMMEND_DEFAULTS)
    title = (
        f"The default recommender: {METHOD_FORMULAS[default.method]} by {default.axis.name}, "
        f"where s is {default.scoring.metric.name} on {default.scoring.weighting} values"
    )
    result = _generate_live_file("default", title, default, {}) | _generate_stored_file()
    for method, (axis, name) in METHOD_DEFAULTS.items():
        metric = find_metric(name)
        model = RecommenderConfig(
            axis, SimilarityConfig(metric, shrinkage=metric.shrinkage), method
        )
        title = f"{method} = {METHOD_FORMULAS[method]} by {axis.name}, where s is {name}"
        neighbors_help = "how many of the most similar neighbours contribute [all]"
        if method == "sum":
            neighbors_help = "how many neighbours of each rated item are scored [all]"
        result |= _generate_live_file(method, title, model, {"neighbors": neighbors_help})
    return result
