"""Generates queries/neighbors and queries/similarity: the macros, called with variables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import sqlalchemy as sa

from sqlsim.macros import checks, fragments
from sqlsim.macros.checks import ArgumentCheck
from sqlsim.macros.metric import MetricMacros
from sqlsim.metrics import Metric, list_metrics
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.pipeline import select_single_score
from sqlsim.storage import schema
from tools.variables import ScriptVariables, format_header, format_script, get_variable

VARIABLES = {
    "source": "a table, view or Parquet file with user_id, item_id, rating [sqlsim_ratings]",
    "side": "'users' or 'items' ['users']",
    "k": "how many to keep [10]",
    "min_overlap": "the fewest shared features for a score [1]",
    "duplicates": "'last', 'mean', 'sum', 'max', 'error' or 'none' [by rated_at]",
}
NO_VARIABLES = ("weighting", "half_life", "since", "until", "among", "exclude")
RATINGS_TABLE = str(schema.ratings.name)


def build_source_rows(
    ctes: CTEBuilder, variables: ScriptVariables, ids: Any
) -> tuple[sa.FromClause, list[ArgumentCheck]]:
    """Return the valid rows of `source` and their checks. `ids` is (entity, feature)."""
    # The primary key of sqlsim_ratings rules out duplicates.
    variables.define_option(
        "duplicates", sa.func.IF(variables["source"] == RATINGS_TABLE, "none", "last")
    )
    # BY NAME supplies rated_at where the source has none.
    timed = "* FROM query_table(getvariable('_source')) UNION ALL BY NAME SELECT NULL rated_at"
    table = ctes.add_cte("source", sa.select(sa.text(f"{timed} WHERE false")), materialized=False)
    valid_rows = fragments.select_valid_rows(
        table, *ids, sa.column("rating"), sa.column("rated_at")
    )
    rows = ctes.add_cte("rows", sa.select(valid_rows), materialized=False)
    columns = rows.c

    is_default_policy = get_variable("duplicates").is_(None) & (variables["duplicates"] == "last")
    tied = sa.func.count() > sa.func.greatest(sa.func.count(columns.rated_at.distinct()), 1)
    averaged = (
        sa.select(columns.entity)
        .where(is_default_policy)
        .group_by(columns.entity, columns.feature)
        .having(tied)
    )
    unknown = sa.func.concat(*map(get_variable, NO_VARIABLES)) != ""
    return rows, [
        (unknown, "Apply weights, times and filters in a view. They are no variables."),
        (
            averaged.exists() & sa.exists().where(columns.rating != 1, is_default_policy),
            "No rated_at says which repeated row counts. Set duplicates to sum, mean or max.",
        ),
    ]


def _build_scores(
    macros: MetricMacros,
    variables: ScriptVariables,
    every: Any,
    extra: Callable[..., list[ArgumentCheck]],
) -> tuple[CTEBuilder, Query]:
    ctes, metric, side = fragments.create_cte_builder(), macros.metric, variables["side"]
    names = ("item_id", "user_id")
    ids = (sa.func.COLUMNS(sa.func.IF(side == "items", *pair)) for pair in (names, names[::-1]))
    rows, argument_checks = build_source_rows(ctes, variables, ids)
    if metric.family == "shared":
        unrated = (variables["source"] == RATINGS_TABLE) & ~sa.exists().where(rows.c.rating != 1)
        argument_checks.append((unrated, "There are no ratings to compare. Use jaccard or cosine."))
    add_checks = partial(
        checks.select_first_error, [checks.check_side(side), *argument_checks, *extra(ctes, rows)]
    )
    return ctes, macros.select_scores(ctes, rows, variables, every, add_checks)


def _define_variables(macros: MetricMacros, **extra: Any) -> ScriptVariables:
    variables = ScriptVariables(source=RATINGS_TABLE, side="users", **extra)
    defaults = {"min_overlap": 1, "shrinkage": macros.metric.shrinkage, **macros.defaults}
    for name, default in defaults.items():
        variables.define_option(name, default)
    variables.update(id=get_variable("id"), min_score=get_variable("min_score"))
    return variables


def generate_neighbors_script(macros: MetricMacros) -> str:
    """Generate the script that lists a metric's neighbours."""
    variables, every = _define_variables(macros, k=10), get_variable("id").is_(None)
    ctes, scores = _build_scores(macros, variables, every, lambda *_: [])
    return format_script(
        macros.select_top_k(ctes, scores, variables, every), variables, macros.formula
    )


def generate_similarity_script(macros: MetricMacros) -> str:
    """Generate the script that scores one pair."""
    (variables := _define_variables(macros)).update(k=sa.literal(1))
    other = sa.select(sa.table("_sqlsim_other", sa.column("entity"))).scalar_subquery()

    def check_ids_are_set(ctes: CTEBuilder, rows: sa.FromClause) -> list[ArgumentCheck]:
        ctes.add_cte(
            "other", sa.select(fragments.resolve_ids(rows, get_variable("other"), False, None))
        )
        return [(variables["id"].is_(None) | other.is_(None), "Set the variables id and other.")]

    ctes, scores = _build_scores(macros, variables, False, check_ids_are_set)
    pair_scores = scores.where(scores.selected_columns.neighbor_id == other)
    pair = ctes.add_cte("scores", fragments.force_argument_checks(pair_scores, fragments.QUERY_IDS))
    return format_script(
        ctes.build_query(select_single_score(pair, macros.scoring)), variables, macros.formula
    )


def describe_metric_variables(metric: Metric) -> dict[str, str]:
    descriptions = {
        name: f"the formula's {name} [{p.default:g}]" for name, p in metric.parameters.items()
    }
    if not metric.distance:
        descriptions["shrinkage"] = f"s, which discounts a small overlap n [{metric.shrinkage:g}]"
    return descriptions


def generate_files() -> dict[str, str]:
    result = {}
    for name, metric in list_metrics().items():
        if not metric.is_built_in:
            continue
        macros, variables = MetricMacros(metric), VARIABLES | describe_metric_variables(metric)
        min_score_help = (
            {} if metric.distance else {"min_score": "keep only scores this high [no limit]"}
        )

        path = f"queries/neighbors/{name}.sql"
        result[path] = format_header(
            "Returns (id, neighbor_id, rank, score, overlap).",
            {"id": "whose neighbours to list [every entity's]"} | variables | min_score_help,
            "SET VARIABLE id = 'Toby'",
            path,
        ) + generate_neighbors_script(macros)

        path = f"queries/similarity/{name}.sql"
        del variables["k"]
        result[path] = format_header(
            "Returns one row of (score, overlap).",
            {"id, other": "the two entities"} | variables,
            "SET VARIABLE id = 'Toby'; SET VARIABLE other = 'Lisa Rose'",
            path,
        ) + generate_similarity_script(macros)
    return result
