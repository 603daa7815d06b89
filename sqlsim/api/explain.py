"""`Side.explain`: runs the pipeline for one pair, and describes why a score is undefined."""

from sqlsim.api.comparisons import execute_request
from sqlsim.engines.statements import QueryRunner
from sqlsim.execution.neighbors import NeighborRequest
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import explain as statements
from sqlsim.query.source import AXES, Axis
from sqlsim.results.explanation import Explanation
from sqlsim.results.rows import SharedFeature
from sqlsim.sources.dataset import VectorDataset


def explain_pair(
    dataset: VectorDataset, request: NeighborRequest, a: object, b: object
) -> Explanation:
    """Resolve the ids `a` and `b`, and compute the explanation of their score."""
    stored_ids = dataset.resolve_ids(request.axis, (a, b))
    return execute_request(
        dataset,
        request,
        lambda request, runner: _fetch_explanation(dataset, request, runner, *stored_ids),
    )


def _fetch_explanation(
    dataset: VectorDataset, request: NeighborRequest, runner: QueryRunner, a: object, b: object
) -> Explanation:
    """Fetch the statistics and the shared features of the stored ids `a` and `b` on `runner`."""
    source, axis, scoring = request.source, request.axis, request.scoring
    statistics, feature_rows, formula = {}, [], None
    if pair_rows := runner.fetch_rows(
        statements.select_pair_statistics(source, axis, scoring, a, b)
    ):
        statistics = pair_rows[0]._asdict()
        feature_rows = list(
            runner.fetch_rows(statements.select_feature_contributions(source, axis, scoring, a, b))
        )
        formula = statements.format_formula(scoring, statistics)
    score = statistics.get("score")
    omit_contributions = score is None and scoring.metric.additive
    feature_names = dataset.fetch_feature_names(row[0] for row in feature_rows)
    features = [
        SharedFeature(feature_names.get(id, id), x, y, None if omit_contributions else contribution)
        for id, contribution, x, y in feature_rows
    ]
    labels = dataset.fetch_labels(axis, (a, b))
    names = labels.get(a, str(a)), labels.get(b, str(b))
    return Explanation(
        features,
        dataset.fetch_labels(axis.opposite, (row.feature for row in features)),
        names,
        scoring.metric,
        scoring.metric.undefined if score is None else score,
        formula,
        _describe_undefined_score(features, names, axis, scoring) if score is None else None,
    )


def _describe_undefined_score(
    features: list[SharedFeature], names: tuple[str, str], axis: Axis, scoring: SimilarityConfig
) -> str:
    """Return a clause that states why the entities called `names` have no score."""
    feature_noun = axis.opposite.name
    if not features:
        return f"they share no {feature_noun}."
    if len(features) < scoring.min_overlap:
        return f"their overlap is {len(features)}, and min_overlap is {scoring.min_overlap}."
    if len(features) == 1:
        return f"they share only one of the {feature_noun}, on which the formula is undefined."
    left_values = [feature.x for feature in features]
    right_values = [feature.y for feature in features]
    for name, values in zip(names, (left_values, right_values), strict=True):
        if len(set(values)) == 1:
            noun = "rating" if axis.name in AXES else "value"
            return f"{name} has the same {noun}, {values[0]:g}, for all the shared {feature_noun}."
    return "the formula divides by zero."
