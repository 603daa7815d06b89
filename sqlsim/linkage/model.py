"""The match model, and its JSON file.

It extends Fellegi and Sunter's. A field at a level has the weight log₂(m / u), where m is the
probability of that level in a true pair, and u in a random pair. A missing value has weight 0.

A true pair must be told apart from each *alternative*: a class of false pairs whose
`independent_fields` agree only by chance, while their other fields agree as in a true pair. For
unrelated rows all fields are independent. For the members of a household, only the first name and
the date of birth may be. The log odds against alternative D, and against all of them, are

    h(D) = prior(D) + Σ weight(field) over the fields in D
    match weight = −log₂ Σ 2^−h(D)

The file holds field names and fitted numbers, but no value from the data. The model of a link
between tables of mostly text also holds 64-bit hashes of some right rows; see `scoring.py`.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from sqlsim.errors import SqlsimError, get_literal_values, validate_choice, validate_number
from sqlsim.linkage.comparison import LEVELS, TEXTUAL_METHODS, Method
from sqlsim.records.field_types import Field, FieldType
from sqlsim.results.result import FilePath

type Task = Literal["deduplicate", "link"]

FORMAT_NAME = "sqlsim-match-model"
FORMAT_VERSION = 1  # increment when a normal form, a level or the scoring formula changes


@dataclass(frozen=True)
class FieldModel:
    """`m` and `u` have a probability for each of `LEVELS[method]`."""

    left: Field
    right: Field
    method: Method
    m: tuple[float, ...]
    u: tuple[float, ...]


@dataclass(frozen=True)
class Alternative:
    """`prior` is log₂ of the ratio of true pairs to the pairs in this class.

    `u` replaces the fields' own, for a class whose levels are not distributed as in random pairs.
    """

    independent_fields: tuple[int, ...]
    prior: float
    u: tuple[tuple[float, ...], ...] | None = None


@dataclass(frozen=True)
class MatchModel:
    """`alternatives[0]` is that of unrelated rows.

    Two members serve links only. `bonus` is added to every match weight, and is high if most rows
    have a match. `claims` maps the fingerprints of right rows to match weights.
    """

    task: Task
    fields: tuple[FieldModel, ...]
    alternatives: tuple[Alternative, ...]
    bonus: float = 0.0
    claims: Mapping[int, float] = field(default_factory=dict, repr=False)

    def get_weights(self, alternative: Alternative) -> dict[int, list[float]]:
        """Return log₂(m / u) at each level, for each of the independent fields."""
        distributions = alternative.u or [field.u for field in self.fields]
        return {
            index: [
                math.log2(m / u)
                for m, u in zip(self.fields[index].m, distributions[index], strict=True)
            ]
            for index in alternative.independent_fields
        }

    def to_json(self) -> str:
        document = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **asdict(self)}
        for entry, model in zip(document["fields"], self.fields, strict=True):
            entry["levels"] = [level.name for level in LEVELS[model.method]]
        document["claims"] = {f"{key:016x}": self.claims[key] for key in sorted(self.claims)}
        return json.dumps(document, indent=2, ensure_ascii=False) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            document = json.loads(text)
            if document["format"] != FORMAT_NAME:
                raise ValueError(f"format is {document['format']!r}")
            if document["version"] != FORMAT_VERSION:
                raise SqlsimError(
                    f"The model has version {document['version']!r}, and this release of sqlsim "
                    f"reads version {FORMAT_VERSION}. Fit the model again."
                )
            validate_choice("task", document["task"], get_literal_values(Task))
            fields = tuple(map(_parse_field_model, document["fields"]))
            alternatives = tuple(
                _parse_alternative(entry, fields) for entry in document["alternatives"]
            )
            if not alternatives:
                raise ValueError("alternatives is empty")
            claims = {
                int(key, 16): validate_number("A claim", weight)
                for key, weight in document["claims"].items()
            }
            return cls(
                document["task"],
                fields,
                alternatives,
                validate_number("bonus", document["bonus"], 0, 100),
                claims,
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SqlsimError(
                f"The file is not a valid match model ({type(error).__name__}: {error}). "
                "Pass a file written by model.save()."
            ) from error

    def save(self, path: FilePath) -> None:
        """Write the model as JSON. It replaces another model, but no other file."""
        validate_model_path(path)
        try:
            Path(path).write_text(self.to_json(), encoding="utf-8")
        except OSError as error:
            raise SqlsimError(f"Cannot write the model to {path}: {error.strerror}.") from error

    @classmethod
    def load(cls, path: FilePath) -> Self:
        try:
            return cls.from_json(Path(path).read_bytes())
        except OSError as error:
            raise SqlsimError(f"Cannot read the model from {path}: {error.strerror}.") from error


def validate_model_path(path: FilePath) -> None:
    """Raise if a model cannot be saved to `path`, or would replace a file that is not a model."""
    target = Path(path)
    try:
        with target.open("rb") as file:
            prefix = file.read(100)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and target.parent.is_dir():
            return
        raise SqlsimError(f"Cannot write the model to {path}: {error.strerror}.") from error
    if prefix and not (prefix.lstrip().startswith(b"{") and FORMAT_NAME.encode() in prefix):
        raise SqlsimError(f"{path} exists, and is not a match model. Choose another name.")


def _parse_field_model(entry: Mapping[str, Any]) -> FieldModel:
    left, right = Field(**entry["left"]), Field(**entry["right"])
    validate_choice("field type", left.type, get_literal_values(FieldType))
    if right.type != left.type or entry["method"] not in (
        left.type,
        TEXTUAL_METHODS.get(left.type, left.type),
    ):
        raise ValueError(f"the types and method of field {left.name!r} do not correspond")
    m, u = (_parse_distribution(entry[key], entry["method"]) for key in ("m", "u"))
    return FieldModel(left, right, entry["method"], m, u)


def _parse_distribution(shares: Sequence[object], method: Method) -> tuple[float, ...]:
    if len(shares) != len(LEVELS[method]):
        raise ValueError(f"method {method!r} has {len(LEVELS[method])} levels, got {len(shares)}")
    return tuple(
        validate_number("A probability in the model", share, 1e-300, 1 + 1e-9) for share in shares
    )


def _parse_alternative(entry: Mapping[str, Any], fields: Sequence[FieldModel]) -> Alternative:
    indexes = tuple(map(int, entry["independent_fields"]))
    if not indexes or not set(indexes) <= set(range(len(fields))):
        raise ValueError(f"independent_fields={list(indexes)} are not indexes of fields")
    u = None
    if entry["u"] is not None:
        pairs = zip(entry["u"], fields, strict=True)
        u = tuple(_parse_distribution(shares, field.method) for shares, field in pairs)
    return Alternative(indexes, validate_number("prior", entry["prior"]), u)
