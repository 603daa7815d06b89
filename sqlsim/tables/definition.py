"""The definition of a materialized table, as JSON from which any process can refresh it.

Every stored key is a literal here, so that renaming a Python field changes no database.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.base import SessionKeys, select_all_columns
from sqlsim.errors import SqlsimError
from sqlsim.query.cte import Query
from sqlsim.query.ranking import ATTRIBUTE_RULES, ID_FILTERS, RankingConfig
from sqlsim.query.types import ColumnType
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.ids import TableIds
from sqlsim.sources.inspection import SourceOptions
from sqlsim.sources.relation import build_quoted_table, build_textual_select

FORMAT_VERSION = 2  # 0.1.0 and 0.2.0 wrote version 1, which has no "version" key
_RANKING_KEYS = ("k", "min_score", "among", "exclude", "ids", "same", "different", "per", "most")
_FILTER_COLUMNS = ("id", "value")
TEXT_ID_TYPE = ColumnType("TEXT", str)


type VersionQuery = sa.SelectBase | sa.TextClause | str


class SessionContext(NamedTuple):
    """The session that built a table. Its settings may be secret, so only a digest is stored."""

    keys: SessionKeys
    salt: str
    digest: str

    def to_dict(self) -> dict[str, Any]:
        return {
            "role": self.keys.role,
            "settings": list(self.keys.settings),
            "salt": self.salt,
            "digest": self.digest,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> SessionContext:
        keys = SessionKeys(role=stored["role"], settings=tuple(stored["settings"]))
        return cls(keys=keys, salt=stored["salt"], digest=stored["digest"])


@dataclass(frozen=True)
class TableDefinition:
    kind: str  # the key of its job factory
    options: dict[str, Any]  # the job's options
    source: dict[str, Any]  # as `serialize_source` writes it
    compute: str = "auto"
    using: str | list[str] | None = None  # the materialized tables that this one reads
    schema: str | None = None  # set if its name was qualified
    distance: bool | None = None  # whether its scores are distances, for the SQL files
    exported_from: str | None = None  # the identity of the database that may write its export
    export_labels: bool = False
    has_items: bool = False  # whether the last refresh stored the items' popularity
    scale: list[float] | None = None  # the ratings' mean, minimum and maximum, if it stored biases
    owner: dict[str, Any] | None = None  # the defining handle's source; None in version 1
    session: SessionContext | None = None  # None if its inputs are the same in every session
    # The schemas in which the search path found its inputs, by name, if not the current schema.
    input_schemas: dict[str, str] | None = None
    version_sql: str | None = None  # a query whose unchanged rows mean that no input has changed

    @property
    def is_of_records(self) -> bool:
        return "id_column" in self.source

    @property
    def dependencies(self) -> list[str]:
        """The names of the materialized tables that this one reads."""
        return [self.using] if isinstance(self.using, str) else self.using or []

    @property
    def has_sql(self) -> bool:
        """Whether it stores a user's query, which only a refresh may run."""
        filters = (self.options.get(name) for name in (*ID_FILTERS, *ATTRIBUTE_RULES))
        has_query = any(
            isinstance(part, dict) and "sql" in part for part in (self.source, *filters)
        )
        return has_query or self.version_sql is not None

    @property
    def version_query(self) -> Query | None:
        if self.version_sql is None:
            return None
        return select_all_columns(build_textual_select(self.version_sql).subquery())

    def add_version_query(self, inputs: Mapping[str, Query]) -> list[Query]:
        """Return all the queries that a refresh runs: `inputs`, and any version query."""
        return [*inputs.values(), *([] if self.version_query is None else [self.version_query])]

    def to_json(self) -> str:
        stored = {
            "version": FORMAT_VERSION,
            "kind": self.kind,
            "options": self.options,
            "source": self.source,
            "compute": self.compute,
            "using": self.using,
            "schema": self.schema,
            "distance": self.distance,
            "exported_from": self.exported_from,
            "export_labels": self.export_labels,
            "has_items": self.has_items,
            "scale": self.scale,
            "owner": self.owner,
            "session": self.session and self.session.to_dict(),
            "input_schemas": self.input_schemas,
            "version_sql": self.version_sql,
        }
        return json.dumps(stored, default=str)

    @classmethod
    def from_json(cls, text: str) -> TableDefinition:
        stored = json.loads(text)
        if stored.get("version", 1) > FORMAT_VERSION:
            raise SqlsimError(
                f"A materialized table's definition has format version {stored['version']}, and "
                f"this release reads up to {FORMAT_VERSION}. Upgrade sqlsim."
            )
        session = stored.get("session")
        return cls(
            kind=stored["kind"],
            options=stored["options"],
            source=stored["source"],
            compute=stored.get("compute", "auto"),
            using=stored.get("using"),
            schema=stored.get("schema"),
            distance=stored.get("distance"),
            exported_from=stored.get("exported_from"),
            export_labels=stored.get("export_labels", False),
            has_items=stored.get("has_items", False),
            scale=stored.get("scale"),
            owner=stored.get("owner"),
            session=session and SessionContext.from_dict(session),
            input_schemas=stored.get("input_schemas"),
            version_sql=stored.get("version_sql"),
        )

    @property
    def source_table(self) -> Any:
        """The source as a name, a table or a query, or None for the loaded ratings."""
        source = self.source
        if "sql" in source:
            return build_textual_select(source["sql"])
        if source.get("schema"):
            return build_quoted_table(source["table"], schema=source["schema"])
        return source.get("table")

    def create_dataset(self, backend: Backend) -> Dataset | TableIds:
        """Create a dataset of this table's ratings, or else a lookup of its records' ids."""
        if not self.is_of_records:
            return Dataset(backend, self.source_options)
        table = self.source_table
        table = build_quoted_table(table) if isinstance(table, str) else table
        return TableIds(backend, table, self.source["id_column"])

    @property
    def source_options(self) -> SourceOptions:
        source = self.source
        return SourceOptions(
            self.source_table,
            source.get("columns", {}),
            source.get("duplicates"),
            source.get("values"),
        )


def serialize_source(dataset: Dataset) -> dict[str, Any]:
    """Serialize the source of `dataset`, which is empty for the loaded ratings.

    The detected columns are stored, so that a column added later changes nothing.
    """
    table = dataset.options.table
    if table is None:
        return {}
    source_info = dataset.source_info
    relation, columns = source_info.source.relation, source_info.columns
    roles = {
        "user": columns.user,
        "item": columns.item,
        "rating": columns.rating,
        "time": columns.time,
    }
    stored = {"columns": roles, "duplicates": dataset.options.duplicates}
    rating_map = {"values": dataset.options.values} if dataset.options.values else {}
    return serialize_relation(dataset.backend, relation) | stored | rating_map


def serialize_relation(backend: Backend, relation: sa.FromClause) -> dict[str, Any]:
    """Serialize a table by its name and schema, and any other relation as SQL."""
    if isinstance(relation, sa.TableClause):
        return {"table": relation.name, "schema": relation.schema}
    return {"sql": backend.to_sql(sa.select(relation))}


def serialize_ranking(backend: Backend, ranking: RankingConfig) -> dict[str, Any]:
    """Serialize `ranking`. A select() is stored as SQL, and runs again at each refresh.

    Parse `ranking` with `TEXT_ID_TYPE`, since a later load may widen the type of the ids.
    """
    stored = {
        "k": ranking.k,
        "min_score": ranking.min_score,
        "among": ranking.among,
        "exclude": ranking.exclude,
        "ids": ranking.ids,
        "same": ranking.same,
        "different": ranking.different,
        "per": ranking.per,
        "most": ranking.max_per_value,
    }
    for key, value in stored.items():
        if isinstance(value, sa.SelectBase):
            columns = zip(value.subquery().c, _FILTER_COLUMNS, strict=False)
            labeled_columns = (column.label(label) for column, label in columns)
            stored[key] = {"sql": backend.to_sql(sa.select(*labeled_columns))}
    return stored


def serialize_version(backend: Backend, version: object) -> str | None:
    """Validate the option `version`, and return its SQL."""
    if version is None:
        return None
    if not isinstance(version, sa.SelectBase | sa.TextClause | str):
        raise SqlsimError(
            f"version must be a select(), a text() or SQL, got {type(version).__name__}. "
            "Pass version=select(func.max(Order.id)), for example."
        )
    sql = version if isinstance(version, str) else backend.to_sql(version)
    if not sql.strip():
        raise SqlsimError("version is empty. Pass a query, such as SELECT max(id) FROM orders.")
    return sql


def pop_ranking_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the keys of `serialize_ranking`, and return keywords for `RankingConfig.parse`."""
    keywords = {name: options.pop(name, None) for name in (*_RANKING_KEYS, "max_distance")}
    for name, value in keywords.items():
        is_rule = name in ATTRIBUTE_RULES
        if isinstance(value, dict):
            column_names = _FILTER_COLUMNS if is_rule else _FILTER_COLUMNS[:1]
            keywords[name] = build_textual_select(value["sql"], *map(sa.column, column_names))
        elif is_rule and value is not None:
            keywords[name] = dict(value)
    attribute, max_per_value = keywords.pop("per"), keywords.pop("most")
    return keywords | {"limit_per": None if attribute is None else (attribute, max_per_value)}
