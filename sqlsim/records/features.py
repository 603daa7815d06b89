"""Which columns of a record are compared, as what, and by which metrics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sqlsim.choices import FieldType, Scale, Tokens
from sqlsim.errors import (
    SqlsimError,
    get_literal_values,
    validate_choice,
    validate_integer,
    validate_number,
)
from sqlsim.loading.options import to_list
from sqlsim.loading.readers.memory import to_cell_text
from sqlsim.metrics import SimilarityConfig
from sqlsim.metrics.gower import GOWER
from sqlsim.metrics.scoring import flatten_parameters
from sqlsim.records.cells import ONLY_BLANKS
from sqlsim.sources.columns import resolve_column_name

DEFAULT_METRICS = frozendict(
    text="cosine", categories="jaccard", numbers="euclidean_distance", vector="cosine"
)
FIELD_TYPES_BY_KIND: Mapping[str, FieldType] = frozendict(
    text="text", categories="category", numbers="number"
)


@dataclass(frozen=True)
class FeatureConfig:
    """The validated keywords of `db.records` that name and interpret the columns.

    `text` maps each column to its weight, and `weights` has the other columns' weights that are
    not 1. `list_separator` is None if it was not given, and "" if cells are never split.

    Records that are compared field by field have only `fields`, which maps each column to its
    type, or to None if that is inferred. With `is_automatic`, the caller named no columns, and
    those of `fields` that are useful are compared.
    """

    text: dict[str, float] = field(default_factory=dict)
    categories: list[str] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)
    vector: list[str] = field(default_factory=list)
    tokens: str = "trigrams"
    scale: str | None = "standard"
    weights: dict[str, float] = field(default_factory=dict)
    missing: tuple[str, ...] = ()
    list_separator: str | None = None
    fields: dict[str, FieldType | None] = field(default_factory=dict)
    is_automatic: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> FeatureConfig:
        """Validate the keywords. Kinds that cannot form one vector become `fields`."""
        columns = {kind: _parse_columns(kind, options.get(kind)) for kind in DEFAULT_METRICS}
        kinds = [kind for kind in columns if columns[kind]]
        fields = _parse_fields(options.get("fields"))
        has_fields = bool(fields) or (len(kinds) != 1 and kinds != ["text", "categories"])
        if has_fields and "vector" in kinds:
            raise SqlsimError(
                "vector= cannot be combined with text=, categories=, numbers= or fields=."
            )
        _validate_kind_options(options, ["fields"] if has_fields else kinds)
        weights = {name: weight for kind in kinds for name, weight in columns[kind].items()}
        if has_fields:
            typed_columns = [
                (name, FIELD_TYPES_BY_KIND[kind]) for kind in kinds for name in columns[kind]
            ]
            _validate_distinct_names(
                "db.records()", [*(name for name, _ in typed_columns), *fields]
            )
            fields = dict(typed_columns) | fields
            columns = {kind: {} for kind in columns}
        if not (kinds or fields) and any(
            options.get(kind) is not None for kind in (*columns, "fields")
        ):
            raise SqlsimError("The list of columns is empty. Name one, or leave the keyword out.")
        extra_weights = _parse_weights(options.get("weights"), [*weights, *fields])
        weights |= extra_weights
        if "vector" in kinds and {*weights.values()} - {1}:
            raise SqlsimError("vector= takes no weights. Use numbers= with scale=None.")
        tokens, scale = options.get("tokens") or "trigrams", options.get("scale", "standard")
        if scale is not None:
            validate_choice("scale", scale, get_literal_values(Scale))
        return cls(
            text=columns["text"]
            | {name: extra_weights[name] for name in columns["text"] if name in extra_weights},
            categories=[*columns["categories"]],
            numbers=[*columns["numbers"]],
            vector=[*columns["vector"]],
            tokens=validate_choice("kind of tokens", tokens, get_literal_values(Tokens)),
            scale=scale,
            weights={
                name: weight
                for name, weight in weights.items()
                if weight != 1 and (name not in columns["text"] or name in columns["categories"])
            },
            missing=_parse_markers(options.get("missing")),
            list_separator=options.get("list_separator"),
            fields=fields,
            is_automatic=has_fields and not fields,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the form in a materialized table's definition. Releases store these keys."""
        return {
            "text": self.text,
            "categories": self.categories,
            "numbers": self.numbers,
            "vector": self.vector,
            "tokens": self.tokens,
            "scale": self.scale,
            "weights": self.weights,
            "missing": [*self.missing],
            "list_separator": self.list_separator,
            **({"fields": self.fields} if self.fields else {}),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> FeatureConfig:
        """Definitions from before version 0.3.0 lack the keys after `scale`, and split no cell."""
        return cls(
            text=stored["text"],
            categories=stored["categories"],
            numbers=stored["numbers"],
            vector=stored["vector"],
            tokens=stored["tokens"],
            scale=stored["scale"],
            weights=stored.get("weights", {}),
            missing=tuple(stored.get("missing", ())),
            list_separator=stored.get("list_separator", ""),
            fields=stored.get("fields", {}),
        )

    @property
    def column_weights(self) -> list[float]:
        """The weight of each column of `categories` or `numbers`, in order."""
        return [self.weights.get(name, 1) for name in (*self.categories, *self.numbers)]

    @property
    def kind(self) -> str:
        """The first keyword that names columns, or "fields"."""
        return next((kind for kind in DEFAULT_METRICS if getattr(self, kind)), "fields")

    @property
    def is_dense(self) -> bool:
        return bool(self.numbers or self.vector)

    @property
    def columns(self) -> list[str]:
        return [*self.text, *self.categories, *self.numbers, *self.vector, *self.fields]

    def resolve_column_names(self, names: list[str], source_name: str) -> FeatureConfig:
        """Return a copy with each column spelled as in `names`."""

        def resolve_name(kind: str, name: str) -> str:
            return resolve_column_name(name, names, f"The {kind} column", source_name)

        return replace(
            self,
            text={resolve_name("text", name): weight for name, weight in self.text.items()},
            categories=[resolve_name("categories", name) for name in self.categories],
            numbers=[resolve_name("numbers", name) for name in self.numbers],
            vector=[resolve_name("vector", name) for name in self.vector],
            fields={resolve_name("field", name): type_ for name, type_ in self.fields.items()},
            weights={
                resolve_name("weighted", name): weight for name, weight in self.weights.items()
            },
        )

    def add_automatic_fields(self, names: Iterable[str], source_name: str) -> FeatureConfig:
        """If the caller named no columns, return a copy whose fields are `names`."""
        if not self.is_automatic:
            return self
        fields: dict[str, FieldType | None] = dict.fromkeys(names)
        if not fields:
            raise SqlsimError(f"There is no column to compare in {source_name}, other than its id.")
        return replace(self, fields=fields)

    def to_fields(self) -> FeatureConfig:
        """Return a copy in which each column is a field. The type of pooled text is inferred."""
        if self.vector:
            raise SqlsimError("vector= records have no fields. Name their columns with fields=.")
        if self.kind == "fields":
            return self
        _validate_distinct_names("db.records()", self.columns)
        fields: dict[str, FieldType | None] = dict.fromkeys(self.text)
        for kind in ("categories", "numbers"):
            fields |= dict.fromkeys(getattr(self, kind), FIELD_TYPES_BY_KIND[kind])
        text_weights = {name: weight for name, weight in self.text.items() if weight != 1}
        return replace(
            self,
            text={},
            categories=[],
            numbers=[],
            fields=fields,
            weights=text_weights | self.weights,
        )

    def pair_columns(self, other: FeatureConfig) -> FeatureConfig:
        """Return `other` with its columns in the order of these, if they have the same names."""
        if (self.kind, self.tokens, self.scale) != (other.kind, other.tokens, other.scale):
            raise SqlsimError(
                "Both tables need the same kind of columns, and the same tokens or scale."
            )
        if self.fields:  # they are paired once their values are known
            return other
        ordered: dict[str, Any] = {}
        for kind in ("categories", "numbers", "vector"):
            left, right = getattr(self, kind), getattr(other, kind)
            if len(left) != len(right) and (kind != "vector" or 1 not in (len(left), len(right))):
                raise SqlsimError(
                    f"One table has {len(left)} columns of {kind}, and the other {len(right)}. "
                    "Name as many for each."
                )
            by_name = {name.casefold(): name for name in right}
            if by_name.keys() == {name.casefold() for name in left}:
                ordered[kind] = [by_name[name.casefold()] for name in left]
        paired = replace(other, **ordered)
        if paired.weights and paired.column_weights != self.column_weights:
            raise SqlsimError(
                f"The tables' columns have the weights {self.column_weights} and "
                f"{paired.column_weights}. Pass the same weights, or only the first table's."
            )
        return paired

    def parse_similarity_config(
        self, metric: str | None, options: Mapping[str, Any]
    ) -> SimilarityConfig:
        """Validate `metric` and its `options` for this kind of columns, and apply its defaults."""
        set_options = {name: value for name, value in options.items() if value is not None}
        if self.kind == "fields":
            return _parse_gower_config(metric, set_options)
        if metric == GOWER.name:
            raise SqlsimError(
                f"gower compares fields. Name the columns with fields=, not {self.kind}=."
            )
        defaults = {"min_overlap": len(self.numbers)} if self.numbers else {}
        scoring = SimilarityConfig.parse(
            {"metric": metric or DEFAULT_METRICS[self.kind]} | defaults | set_options
        )
        if self.kind == "categories" and self.weights and scoring.metric.name == "jaccard":
            # On the square roots of the weights, Tanimoto is the weighted Jaccard index.
            scoring = SimilarityConfig.parse({"metric": "tanimoto"} | set_options)
        if reason := self._explain_unsuitable_metric(scoring):
            raise SqlsimError(f"{reason} Use {DEFAULT_METRICS[self.kind]}, or see docs/records.md.")
        if scoring.uses_time or (scoring.weighting and self.is_dense):
            subject = "half_life, since and until are" if scoring.uses_time else "weighting is"
            raise SqlsimError(f"{subject} not for {self.kind}. Leave that out.")
        if self.text and scoring.weighting == "tfidf":
            return replace(scoring, weighting=None)  # encoded text already has these weights
        return replace(scoring, is_dense=self.is_dense)

    def _explain_unsuitable_metric(self, scoring: SimilarityConfig) -> str | None:
        metric = scoring.metric
        if not self.is_dense and metric.family == "shared":
            return f"{metric.name} looks only at what two rows share, and not at how they differ."
        if self.numbers and metric.family == "set":
            return f"{metric.name} counts which features are present, and every number is."
        if metric.family == "set" and (self.weights or len({*self.text.values()}) > 1):
            return f"{metric.name} counts which features are present, and would ignore the weights."
        if scoring.weighting == "binary" and (self.weights or len({*self.text.values()}) > 1):
            return "weighting='binary' sets every value to 1, and would ignore the weights."
        if self.is_dense and metric.values in ("residuals", "walk"):
            return f"{metric.name} is a model of ratings, which {self.kind} are not."
        return None


def _parse_gower_config(metric: str | None, options: Mapping[str, Any]) -> SimilarityConfig:
    """Validate the options of `gower`. `min_overlap` stays None until the fields are known."""
    if metric not in (None, GOWER.name):
        raise SqlsimError(f"Fields are compared by the metric gower, not {metric!r}. Leave it out.")
    for name in flatten_parameters(options):
        validate_choice("option for gower:", name, ("min_overlap", "shrinkage"))
    min_overlap = options.get("min_overlap")
    if min_overlap is not None:
        min_overlap = validate_integer("min_overlap", min_overlap, minimum=0)
    shrinkage = validate_number("shrinkage", options.get("shrinkage", 0), minimum=0)
    return SimilarityConfig(GOWER, min_overlap=min_overlap, shrinkage=shrinkage)


def _validate_kind_options(options: Mapping[str, Any], kinds: list[str]) -> None:
    """Raise for an option that applies to none of the `kinds` of columns."""
    for option, *valid_kinds in (
        ("tokens", "text"),
        ("scale", "numbers"),
        ("list_separator", "categories", "vector", "fields"),
    ):
        if options.get(option) is not None and not {*valid_kinds} & {*kinds}:
            scope = ", and not for fields or mixed kinds" if kinds == ["fields"] else ""
            raise SqlsimError(f"{option}= is for {' or '.join(valid_kinds)}{scope}. Leave it out.")
    separator = options.get("list_separator")
    if not isinstance(separator, str | None):
        raise SqlsimError(f"list_separator must be a string such as ',', not {separator!r}.")


def _parse_fields(option: object) -> dict[str, FieldType | None]:
    """Parse the value of `fields=` into `{column: type or None}`."""
    names = _parse_names("fields", option)
    types: list[Any] = [*option.values()] if isinstance(option, Mapping) else [None] * len(names)
    for field_type in types:
        if field_type is not None:
            validate_choice("field type", field_type, get_literal_values(FieldType))
    return dict(zip(names, types, strict=True))


def _parse_weights(option: object, names: list[str]) -> dict[str, float]:
    """Parse the value of `weights=`. Its keys must be among `names`, if there are any."""
    if not isinstance(option, Mapping | None):
        raise SqlsimError(f"weights= takes a dict such as {{'phone': 2}}, not {option!r}.")
    weights = _parse_columns("weights", option)
    if not names:
        return weights
    names = [*dict.fromkeys(names)]
    return {
        resolve_column_name(name, names, "The weighted column", "the comparison"): weight
        for name, weight in weights.items()
    }


def _parse_names(keyword: str, option: object) -> list[str]:
    if not isinstance(option, Iterable | int | None):
        raise SqlsimError(f"{keyword}= takes a column's name or a list of names, not {option!r}.")
    names = [*map(str, to_list(option))]
    _validate_distinct_names(f"{keyword}=", names)
    return names


def _validate_distinct_names(subject: str, names: list[str]) -> None:
    if len({*map(str.casefold, names)}) < len(names):
        raise SqlsimError(f"{subject} names a column twice. Name each once.")


def _parse_columns(kind: str, option: object) -> dict[str, float]:
    """Parse the value of the keyword `kind` into `{column: weight}`."""
    names = _parse_names(kind, option)
    weights = option.values() if isinstance(option, Mapping) else [1] * len(names)
    return {
        name: validate_number(f"The weight of {name!r}", weight, 1e-6, 1e6)
        for name, weight in zip(names, weights, strict=True)
    }


def _parse_markers(missing: object) -> tuple[str, ...]:
    if missing is None:
        return ()
    markers = {(to_cell_text(marker) or "").strip() for marker in to_list(missing)}
    return tuple(sorted(markers)) or ONLY_BLANKS
