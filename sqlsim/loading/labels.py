"""Loads the labels that are displayed beside ids, such as film titles."""

from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError, validate_choice
from sqlsim.execution.workspace import Workspace, open_workspace
from sqlsim.loading import values
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.raw_table import RawTable, store_rows, translate_read_errors
from sqlsim.loading.readers.inputs import get_input_name, read_input, resolve_inputs
from sqlsim.loading.staging import ROWID
from sqlsim.loading.storing import has_float_formatted_ids
from sqlsim.query.cte import Query
from sqlsim.query.source import AXES
from sqlsim.results.reports import LabelReport
from sqlsim.sources.columns import (
    AUTO,
    LABEL_NAMES,
    infer_column_role,
    is_id_name,
    normalize_column_name,
    resolve_column_name,
)
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.labels import format_label_side, format_source_sql
from sqlsim.storage import migrate, schema
from sqlsim.storage.schema import MAX_ID_LENGTH

ID_SAMPLE_SIZE = 10_000  # the labelled ids that are looked up among the ratings


def load_labels(
    dataset: Dataset, data: object, of: str | None, keywords: dict[str, Any]
) -> LabelReport:
    """Upsert the (id, label) rows of `data`. If `of` is None, infer it from the id column."""
    if of is not None:
        validate_choice("side", of, AXES)
    dataset.backend.require_feature("load")
    dataset.backend.require_writable()
    options = LoadConfig.parse(keywords, "id", "label")
    with open_workspace(dataset.backend) as workspace:
        staged = workspace.create_table("staged_labels", {"id": sa.Text, "label": sa.Text})
        for source in resolve_inputs(data, options):
            with translate_read_errors(get_input_name(source)):
                raw_table = read_input(workspace, source, options)
                id_index, label_index = _find_label_columns(raw_table, of, options)
                id_name = raw_table.column_names[id_index]
                of = of or ("users" if infer_column_role(id_name) == "user" else "items")
                rows = _parse_labels(
                    dataset, workspace, raw_table, id_index, label_index, AXES[of].noun
                )
                workspace.insert_from(staged, rows)
        assert of is not None
        stored_side = format_label_side(of, format_source_sql(dataset.backend))
        labels = _select_unique_labels(workspace, staged, stored_side)
        ids = list(workspace.connection.scalars(sa.select(staged.c.id).distinct()))
        if not ids:
            raise SqlsimError(f"Found no labels in {raw_table.name}. Check that it is complete.")
        with migrate.open_migrated_transaction(dataset.backend) as connection:
            if options.replace:
                connection.execute(
                    sa.delete(schema.labels).where(schema.labels.c.side == stored_side)
                )
            upsert = dataset.backend.build_upsert(schema.labels)
            dataset.backend.copy_rows(connection, upsert, workspace.connection, labels)
    with suppress(SqlsimError):  # the labels are committed, so this check must not raise
        sample_ids = ids[:: 1 + len(ids) // ID_SAMPLE_SIZE]
        if all(id is None for id in dataset.find_ids(AXES[of], sample_ids)):
            options.notes.append(f"None of them is for one of the {of} that have ratings.")
    columns = {"id": id_name, "label": raw_table.column_names[label_index]}
    return LabelReport(len(ids), of, columns, options.notes)


def _select_unique_labels(workspace: Workspace, staged: sa.Table, side: str) -> Query:
    """Select one (side, id, label) row for each id. Raise if an id has two different labels."""
    min_label, max_label = sa.func.min(staged.c.label), sa.func.max(staged.c.label)
    labels = sa.select(sa.literal(side).label("side"), staged.c.id, min_label.label("label"))
    labels = labels.group_by(staged.c.id)
    conflicts = labels.add_columns(max_label).having(min_label != max_label)
    if conflict := workspace.fetch_first_row(conflicts):
        _, id, first_label, second_label = conflict
        raise SqlsimError(
            f"The id {id!r} has two labels, {first_label!r} and {second_label!r}. Remove one."
        )
    return labels


def _find_label_columns(
    raw_table: RawTable, of: str | None, options: LoadConfig
) -> tuple[int, int]:
    """Return the indexes of the id and label columns, from `options` or from their names."""
    names = raw_table.column_names
    column_by_role = {
        role: resolve_column_name(name, names, f"{role}_column", raw_table.name)
        for role, name in options.columns.items()
        if name is not AUTO
    }

    def is_label_column(name: str) -> bool:
        return normalize_column_name(name).endswith(LABEL_NAMES)

    def is_id_column(name: str) -> bool:
        sides = [AXES[of].noun] if of else ["user", "item"]
        return normalize_column_name(name) == "id" or (
            infer_column_role(name) in sides and not is_label_column(name)
        )

    # For each role, the first predicate that matches any column decides.
    predicates = {
        "id": (lambda name: is_id_column(name) and is_id_name(name), is_id_column, is_id_name),
        "label": (lambda name: normalize_column_name(name) in LABEL_NAMES[:2], is_label_column),
    }
    for role in [role for role in predicates if role not in column_by_role]:
        unassigned_names = [name for name in names if name and name not in column_by_role.values()]
        match_lists = ([*filter(predicate, unassigned_names)] for predicate in predicates[role])
        matches = next(filter(None, match_lists), [])
        if not matches and (raw_table.header is None or len(names) == 2):
            matches = unassigned_names[:1]
        if len(matches) != 1:
            raise SqlsimError(
                f"Cannot tell which column of {raw_table.name} is the {role}. Its columns are: "
                f"{', '.join(map(repr, names))}. Name it with {role}_column."
            )
        column_by_role[role] = matches[0]
    return names.index(column_by_role["id"]), names.index(column_by_role["label"])


def _parse_labels(
    dataset: Dataset,
    workspace: Workspace,
    raw_table: RawTable,
    id_index: int,
    label_index: int,
    role: str,
) -> Query:
    """Select (id, label) for the rows that have a label. Raise if an id is missing or too long."""
    id, label = raw_table.columns[id_index], raw_table.columns[label_index]
    if id_index not in raw_table.text_columns:
        sample = raw_table.get_sample_values(id_index)
        integer_id = values.strip_zero_fraction(workspace, id, sample)
        if integer_id is not id and not has_float_formatted_ids(dataset, role):
            id = integer_id
    id, label = (values.parse_text_id(cell, raw_table.is_untyped_text) for cell in (id, label))
    rows = store_rows(workspace, sa.select(id.label("id"), label.label("label")))
    has_label = rows.c.label.is_not(None)
    is_invalid = rows.c.id.is_(None) | (sa.func.length(rows.c.id) > MAX_ID_LENGTH)
    invalid_rows = sa.select(ROWID, rows.c.label).where(has_label, is_invalid).order_by(ROWID)
    if invalid_row := workspace.fetch_first_row(invalid_rows):
        row_index, label_text = invalid_row
        raise SqlsimError(
            f"{raw_table.name}, {raw_table.describe_location(row_index)}, "
            f"column {raw_table.column_names[id_index]!r}: the id of {label_text!r:.60} is "
            f"missing, or longer than {MAX_ID_LENGTH:,} characters. Correct it."
        )
    return sa.select(rows.c.id, rows.c.label).where(has_label)
