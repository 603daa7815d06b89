"""Decides which materialized tables a handle may use, so that tenants stay isolated.

A table belongs to the source of the handle that defined it. If its rows depend on the session, as
under row-level security, it also belongs to that session's role, settings and search path.
"""

import hmac
import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.base import SessionKeys, select_all_columns
from sqlsim.errors import SqlsimError
from sqlsim.query.cte import Query
from sqlsim.query.types import DOUBLE
from sqlsim.sources.relation import build_quoted_table, build_typed_relation, find_relation
from sqlsim.storage import schema
from sqlsim.tables.definition import SessionContext, TableDefinition, serialize_relation


class SessionMismatchError(SqlsimError):
    """A refresh was refused before it began, so the table's history does not record it."""


class AccessScope:
    """The permissions of one handle. Its cached values are valid only during one call."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._session_values: dict[SessionKeys, list[str]] = {}

    @cached_property
    def owner(self) -> dict[str, Any]:
        """The handle's source in the form of `TableDefinition.owner`; empty for loaded ratings."""
        relation = self._relation
        if relation is None:
            return {}
        if isinstance(relation, sa.TableClause):
            return self._normalize_table(relation.name, relation.schema)
        return {"sql": self._backend.to_sql(select_all_columns(relation))}

    def can_read(self, definition: TableDefinition) -> bool:
        """Whether the handle may list the table, look rows up in it and export it."""
        return self._can_administer(definition) or (
            self.can_combine(definition) and self.has_session(definition)
        )

    def can_refresh(self, definition: TableDefinition) -> bool:
        """Whether the handle may refresh the table, which always requires the same session."""
        return self.has_session(definition) and self.can_read(definition)

    def can_combine(self, definition: TableDefinition) -> bool:
        """Whether the table's source allows `using` it with the handle's ratings."""
        is_whole_table = definition.is_of_records and "sql" not in definition.source
        is_shared = is_whole_table and definition.owner == {}
        return self._backend.settings.any_source or is_shared or self._has_source(definition)

    def can_replace(self, definition: TableDefinition) -> bool:
        return self._backend.settings.any_source or (
            self._has_source(definition) and self.has_session(definition)
        )

    def can_drop(self, definition: TableDefinition) -> bool:
        return self._can_administer(definition) or self.can_replace(definition)

    def has_session(self, definition: TableDefinition) -> bool:
        """Whether the role, the settings and the search path give the rows of the first build."""
        if expected_schemas := definition.input_schemas:
            queries = (select_all_columns(build_quoted_table(name)) for name in expected_schemas)
            # A name that this session cannot resolve is no other tenant's table.
            if not self._backend.find_relation_schemas(queries).items() <= expected_schemas.items():
                return False
        context = definition.session
        return context is None or context == self._build_context(context.keys, context.salt)

    def add_session(self, definition: TableDefinition, inputs: Sequence[Query]) -> TableDefinition:
        """Return `definition` with the session state on which the rows of `inputs` depend."""
        keys = self._backend.find_session_keys(inputs)
        session = (
            None if keys == SessionKeys() else self._build_context(keys, secrets.token_hex(16))
        )
        input_schemas = self._backend.find_relation_schemas(inputs) or None
        return replace(definition, session=session, input_schemas=input_schemas)

    def validate_session(
        self, name: str, definition: TableDefinition, inputs: Iterable[Query]
    ) -> None:
        """Raise if `inputs` depend on other session keys than they did at the first build."""
        expected = definition.session.keys if definition.session else SessionKeys()
        if self._backend.find_session_keys(inputs) != expected:
            raise SessionMismatchError(
                f"{name!r} was not built under the row-level security that applies to its inputs "
                "in this session. Refresh it as the role that built it, or materialize it again."
            )

    def _can_administer(self, definition: TableDefinition) -> bool:
        """Whether the handle is an operator's: it has no `table`, and no policy restricts it."""
        settings = self._backend.settings
        return settings.any_source or (
            settings.source_table is None
            and (self.has_session(definition) or self._can_bypass_policies)
        )

    def _has_source(self, definition: TableDefinition) -> bool:
        """Whether the table was defined by a handle with this handle's source."""
        if definition.owner is not None:
            return definition.owner == self.owner
        # Before 0.3.0 no owner was stored. A table of ratings has it in its source.
        source = definition.source
        if definition.is_of_records:
            return True
        if "table" in source:
            return self._normalize_table(source["table"], source.get("schema")) == self.owner
        if "sql" not in source or self._relation is None:
            return not source and not self.owner
        columns = dict.fromkeys(filter(None, source["columns"].values()), DOUBLE)
        current = serialize_relation(self._backend, build_typed_relation(self._relation, columns))
        return bool(current.get("sql") == source["sql"])

    def _normalize_table(self, name: str, qualifier: str | None) -> dict[str, Any]:
        """Return one owner for all spellings of a table, such as `events` and `main.events`."""
        if qualifier:
            with self._backend.read() as connection:
                qualifier = self._backend.list_schemas(connection).get(qualifier, qualifier)
        if (name, qualifier) == (schema.ratings.name, None):
            return {}
        return {"table": str(name), "schema": qualifier and str(qualifier)}

    def _build_context(self, keys: SessionKeys, salt: str) -> SessionContext:
        """Hash this session's values for `keys` with `salt`."""
        if keys not in self._session_values:
            self._session_values[keys] = self._backend.fetch_session_values(keys)
        values = json.dumps(self._session_values[keys])
        return SessionContext(
            keys, salt, hmac.digest(salt.encode(), values.encode(), "sha256").hex()
        )

    @cached_property
    def _can_bypass_policies(self) -> bool:
        return self._backend.can_bypass_policies()

    @cached_property
    def _relation(self) -> sa.FromClause | None:
        """The handle's source relation, or None for the loaded ratings."""
        backend, table = self._backend, self._backend.settings.source_table
        if table is None:
            return None
        with backend.read() as connection:
            tables = backend.list_tables(connection) if isinstance(table, str) else set()
            try:
                return find_relation(backend, connection, table, tables)
            except SqlsimError:  # the source was dropped, and its tables still serve lookups
                return build_quoted_table(str(table))


def build_access_error(name: str, action: str) -> SqlsimError:
    return SqlsimError(
        f"Cannot {action} materialized table {name!r}: it was defined with another source than "
        "this handle's table=, or under another role, search_path or row-level security setting. "
        "Pass another name, or connect with any_source=True if that is intended."
    )
