"""Finds the session state on which a query's rows depend: the role, and settings.

It follows names through the system catalogs rather than reading a plan, from which the planner
may have removed a relation, and which does not show what a function reads.
"""

import re
from collections.abc import Iterable, Iterator

import sqlalchemy as sa

from sqlsim.engines.base import SessionKeys
from sqlsim.errors import SqlsimError

_IDENTIFIER = re.compile(r'"((?:[^"]|"")+)"|(\w[\w$]*)')
# An argument of current_setting(), or a custom setting's name that may reach it as a variable.
_SETTING = re.compile(r"""current_setting"?\s*\(\s*'+([^']+)'|'(\w+(?:\.\w+)+)'""", re.IGNORECASE)
# A call of current_setting(), with its first argument if that is a lone literal or variable.
_SETTING_CALL = re.compile(
    r"""current_setting"?\s*\(\s*(?:(?:(?P<literal>'+[\w.]+'+)|(?P<variable>\w+))"""
    r"(?:::text)?\s*[,)])?",
    re.IGNORECASE,
)
_SETTING_CATALOGS = frozenset({"pg_settings", "pg_show_all_settings"})
_ROLE_KEYWORDS = frozenset({"current_user", "current_role", "session_user", "pg_has_role"})


def build_catalog_table(name: str, *columns: str) -> sa.TableClause:
    """Build a table clause for `columns` of the system catalog `name`."""
    return sa.table(name, *map(sa.column, columns), schema="pg_catalog")


_CLASS = build_catalog_table(
    "pg_class", "oid", "relname", "relnamespace", "relkind", "relrowsecurity"
)
_NAMESPACE = build_catalog_table("pg_namespace", "oid", "nspname")
_POLICY = build_catalog_table("pg_policy", "polrelid", "polqual", "polcmd")
_PROCEDURE = build_catalog_table("pg_proc", "oid", "proname", "pronamespace", "prokind")
_ROLES = build_catalog_table("pg_roles", "rolname", "rolsuper", "rolbypassrls")


def find_session_keys(connection: sa.Connection, sql: str) -> SessionKeys:
    """Find the session state that `sql` reads, also through views, functions and policies."""
    texts, pending, has_policy = {sql}, {sql}, False
    while pending:
        names = _parse_identifiers(pending)
        definitions = set(_fetch_function_definitions(connection, names))
        for view, is_restricted, policies in _fetch_relations(connection, names, sql in pending):
            definitions.add(view or "")
            if is_restricted:
                has_policy = True
                definitions.update(filter(None, policies or ()))
        pending = definitions - texts
        texts |= pending
    names = _parse_identifiers(texts)
    if names & _SETTING_CATALOGS or any(map(_has_computed_setting_name, texts)):
        raise SqlsimError(
            "The source's rows depend on a setting whose name is computed or read from "
            "pg_settings, so a refresh could mix the rows of two sessions. In its policies, "
            "views and functions, use a literal name, as in current_setting('app.shop')."
        )
    matches = (match for text in texts for match in _SETTING.findall(text))
    settings = (
        {"".join(match).lower() for match in matches} if "current_setting" in names else set()
    )
    if "session_user" in names:
        settings.add("session_authorization")
    return SessionKeys(has_policy or bool(names & _ROLE_KEYWORDS), tuple(sorted(settings)))


def find_relation_schemas(connection: sa.Connection, sql: str) -> dict[str, str]:
    """Map each name in `sql` that the search path finds beyond the current schema to its schema."""
    relation, namespace = _CLASS.c, _NAMESPACE.c
    query = sa.select(relation.relname, namespace.nspname).where(
        _build_name_predicate(relation.relname, _parse_identifiers([sql])),
        sa.func.pg_table_is_visible(relation.oid),
        namespace.oid == relation.relnamespace,
        namespace.nspname != sa.func.current_schema(),
    )
    return {name: schema for name, schema in connection.execute(query)}  # noqa: C416


def fetch_session_values(connection: sa.Connection, keys: SessionKeys) -> list[str]:
    """Fetch the role and settings in `keys`. An unset setting is "", like one that was reset."""
    role = [sa.func.current_user()] if keys.role else []
    settings = (sa.func.current_setting(name, True) for name in keys.settings)
    return [value or "" for value in connection.execute(sa.select(*role, *settings)).one()]


def can_bypass_policies(connection: sa.Connection) -> bool:
    query = sa.select(sa.or_(_ROLES.c.rolsuper, _ROLES.c.rolbypassrls))
    return bool(connection.scalar(query.where(_ROLES.c.rolname == sa.func.current_user())))


def _has_computed_setting_name(sql: str) -> bool:
    """Return whether `sql` calls current_setting() with a name that is not a constant."""
    for call in _SETTING_CALL.finditer(sql):
        if call["literal"]:
            continue
        if not call["variable"]:
            return True
        assignment = rf"\b{call['variable']}\b[\w\s]*:?=\s*([^;]*);"
        values = re.findall(assignment, sql, re.IGNORECASE)
        if not values or not all(re.fullmatch(r"'\w+(\.\w+)+'\s*", value) for value in values):
            return True
    return False


def _parse_identifiers(texts: Iterable[str]) -> set[str]:
    matches = (match for text in texts for match in _IDENTIFIER.findall(text))
    return {quoted.replace('""', '"') or unquoted.lower() for quoted, unquoted in matches}


def _fetch_relations(
    connection: sa.Connection, names: set[str], is_direct: bool
) -> sa.Result[str | None, bool, list[str | None] | None]:
    """Fetch (view definition, whether policies apply, read policies) for the relations in `names`.

    A view or a function may run as its owner, so unless `is_direct`, every policy counts.
    """
    relation = _CLASS.c
    is_view = sa.cast(relation.relkind, sa.Text) == "v"
    policies = sa.select(
        sa.func.array_agg(sa.func.pg_get_expr(_POLICY.c.polqual, _POLICY.c.polrelid))
    ).where(_POLICY.c.polrelid == relation.oid, sa.cast(_POLICY.c.polcmd, sa.Text).in_(["r", "*"]))
    query = sa.select(
        sa.case((is_view, sa.func.pg_get_viewdef(relation.oid))),
        sa.func.row_security_active(relation.oid) if is_direct else relation.relrowsecurity,
        policies.scalar_subquery(),
    ).where(
        _build_name_predicate(relation.relname, names),
        _build_schema_predicate(
            relation.relnamespace, sa.func.pg_table_is_visible(relation.oid), names
        ),
    )
    return connection.execute(query)


def _fetch_function_definitions(connection: sa.Connection, names: set[str]) -> Iterator[str]:
    function = _PROCEDURE.c
    query = sa.select(sa.func.pg_get_functiondef(function.oid)).where(
        sa.cast(function.prokind, sa.Text) == "f",
        _build_name_predicate(function.proname, names),
        _build_schema_predicate(
            function.pronamespace, sa.func.pg_function_is_visible(function.oid), names
        ),
    )
    return iter(connection.scalars(query))


def _build_name_predicate(column: sa.ColumnElement[str], names: set[str]) -> sa.ColumnElement[bool]:
    return column == sa.any_(sa.literal(sorted(names), sa.ARRAY(sa.Text)))


def _build_schema_predicate(
    namespace: sa.ColumnElement[int], is_visible: sa.ColumnElement[bool], names: set[str]
) -> sa.ColumnElement[bool]:
    """Match user-defined objects that are on the search path or in a schema among `names`."""
    named_schemas = sa.select(_NAMESPACE.c.oid).where(
        _build_name_predicate(_NAMESPACE.c.nspname, names)
    )
    is_builtin = namespace == sa.func.to_regnamespace("pg_catalog")
    return ~is_builtin & sa.or_(is_visible, namespace.in_(named_schemas))
