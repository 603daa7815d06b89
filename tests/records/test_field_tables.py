"""The columns of one or two tables become typed, paired fields."""

import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.execution.workspace import open_workspace
from sqlsim.records.field_tables import copy_field_tables

PEOPLE = {
    "id": [1, 2, 3, 4, 5, 6],
    "line": [11, 12, 13, 14, 15, 16],
    "surname": ["Núñez", "Smith", "N/A", "Nan", "Jones", "Ng"],
    "born": ["12/31/1990", "01/02/1985", None, "06/15/1970", "07/04/2001", "03/09/1999"],
    "country": ["UK"] * 6,
    "price": [250000, 310000, 199999, 420001, 515123, 125456],
}


def prepare_tables(*inputs, within=()):
    """Return ({column: type}, weights, rows of normal forms and `within`) for each input."""
    with sqlsim.connect() as db, open_workspace(db._backend) as workspace:
        sources = [
            db.records(data, **options)._vectors.get_record_source() for data, options in inputs
        ]
        return [
            (
                {field.name: field.type for field in table.fields},
                table.weights,
                workspace.fetch_rows(
                    sa.select(*table.values, table.within).order_by(table.table.c.id)
                ),
            )
            for table in copy_field_tables(workspace, sources, within)
        ]


def test_every_useful_column_is_a_field_by_default():
    ((types, weights, rows),) = prepare_tables((PEOPLE, {"weights": {"BORN": 2}}))
    assert types == {"surname": "name", "born": "date", "price": "number"}
    assert weights == [1, 2, 1]
    assert [row[:2] for row in rows[:4]] == [
        ("nunez", "19901231"),
        ("smith", "19850102"),
        (None, None),
        ("nan", "19700615"),
    ]


def test_mixed_kinds_keep_their_types_and_weights():
    options = {"numbers": {"price": 3}, "categories": "country", "fields": {"born": "code"}}
    ((types, weights, _),) = prepare_tables((PEOPLE, options))
    assert types == {"country": "category", "price": "number", "born": "code"}
    assert weights == [1, 3, 1]


def test_one_row_is_paired_by_name_and_read_like_the_right_table():
    row = [{"note": "new", "Born": "01/02/1985", "Surname": "Smyth", "country": "UK", "x": 1}]
    left, right = prepare_tables((row, {}), (PEOPLE, {}), within=[["country"]] * 2)
    assert left[0] == {"Born": "date", "Surname": "name"}
    assert [*right[0]] == ["born", "surname"]
    assert left[2] == [("19850102", "smyth", right[2][0][-1])]
    assert right[2][0][-1] is not None


def test_fields_with_other_names_are_paired_in_order():
    row = [{"last": "Smyth", "dob": "1985-01-02"}]
    left, _ = prepare_tables((row, {}), (PEOPLE, {"fields": ["surname", "born"]}))
    assert left[0] == {"last": "name", "dob": "date"}


@pytest.mark.parametrize(
    ("left_fields", "message"),
    [(["surname"], "cannot be paired"), ({"surname": "code", "born": None}, "code and name")],
)
def test_fields_that_do_not_correspond_are_an_error(left_fields, message):
    right = PEOPLE, {"fields": {"surname": "name", "born": None}}
    with pytest.raises(sqlsim.SqlsimError, match=message):
        prepare_tables((PEOPLE, {"fields": left_fields}), right)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"surname": "nmae"}}, "Did you mean 'name'"),
        ({"fields": []}, "list of columns is empty"),
        ({"fields": "surnme"}, "Did you mean 'surname'"),
        ({"fields": "price", "numbers": "price"}, "names a column twice"),
        ({"fields": "surname", "vector": "price"}, "cannot be combined"),
        ({"fields": "surname", "weights": {"born": 2}}, "weighted column 'born'"),
        ({"weights": {"phone": 2}}, "weighted column 'phone'"),
        ({"weights": [2]}, "takes a dict"),
        ({"text": "surname", "numbers": "price", "scale": "range"}, "not for fields"),
    ],
)
def test_invalid_options_are_named(options, message):
    with sqlsim.connect() as db, pytest.raises(sqlsim.SqlsimError, match=message):
        db.records(PEOPLE, **options)


def test_a_file_of_one_column_is_not_split_at_spaces(tmp_path):
    path = tmp_path / "firms.csv"
    path.write_text("name\nAcme Ltd\nContoso Ltd\nAcme Co\n")
    ((_, _, rows),) = prepare_tables((path, {}))
    assert [row[0] for row in rows] == ["acme ltd", "contoso ltd", "acme co"]
