"""Small tables of people, and the helpers that load them."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import sqlalchemy as sa

from benchmarks import people
from sqlsim.engines.duckdb.backend import DuckDB
from sqlsim.engines.settings import Settings
from sqlsim.execution.workspace import Workspace, open_workspace
from sqlsim.linkage.preparation import InputTable
from sqlsim.records.field_types import infer_fields

NAMES = ("id", "first_name", "surname", "born", "town")
TEN_ROWS = [
    (1, "John", "Smith", "1980-03-04", "Leeds"),
    (2, "Jonh", "Smtih", "4 March 1980", "Leeds"),
    (3, "Jane", "Smith", "1983-11-21", "York"),
    (4, "Maria", "Garcia", "1975-06-30", "Bristol"),
    (5, "Garcia", "Maria", "1975-06-30", "Bristol"),
    (6, "Wei", "Chen", "1991-01-15", "Leeds"),
    (7, "Olga", "Petrova", "1968-09-02", "Hull"),
    (8, "Amir", "Khan", "2001-12-25", "Derby"),
    (9, "Tom", "Baker", "1955-07-19", None),
    (10, None, None, None, None),
]
TEN_PEOPLE = [dict(zip(NAMES, row, strict=True)) for row in TEN_ROWS]


@contextmanager
def open_private_workspace(threads: int = 1) -> Iterator[Workspace]:
    with (
        closing(DuckDB.create_in_memory(Settings(threads=threads))) as backend,
        open_workspace(backend) as workspace,
    ):
        yield workspace


def create_input(workspace: Workspace, field_names: Sequence[str], rows) -> InputTable:
    """Load `rows` of (id, *values), and infer the fields' types."""
    types = {"id": sa.BigInteger, **dict.fromkeys(field_names, sa.Text)}
    table = workspace.create_table("input", types, rows)
    columns = {name: table.c[name] for name in field_names}
    return InputTable(table.c.id, infer_fields(workspace, columns), [*columns.values()])


def generate_records(row_count, **options):
    return people.generate_people(row_count, **options).drop_columns("person").to_pylist()


def write_csv(path, records):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def store_table(db, name, records):
    """Replace the table `name` of `db` with `records`, whose `id` is an integer."""
    columns = (
        sa.Column(key, sa.BigInteger if isinstance(value, int) else sa.Text)
        for key, value in records[0].items()
    )
    table = sa.Table(name, sa.MetaData(), *columns)
    with db._backend.write() as connection:
        connection.execute(sa.schema.DropTable(table, if_exists=True))
        connection.execute(sa.schema.CreateTable(table))
        connection.execute(table.insert(), records)


def fetch_table(db, name):
    with db._backend.read() as connection:
        return connection.execute(sa.text(f"SELECT * FROM {name} ORDER BY id")).all()


def list_groups(result):
    groups = {}
    for row in result:
        groups.setdefault(row.group_id, []).append(row.id)
    return list(groups.values())


def check_engine_equals_memory(db):
    """Check that tables in `db` give the results of the same rows in memory, and take `into`."""
    records = generate_records(400)
    tables = {"people": records, "feed": records[:100], "catalogue": records[100:]}
    for name, rows in tables.items():
        store_table(db, name, rows[::-1])
    duplicates = db.records("people").deduplicate(into="duplicates")
    assert len(duplicates) > 50
    assert duplicates == db.records(records).deduplicate()
    assert fetch_table(db, "duplicates") == sorted(duplicates)
    links = db.records("feed").link(db.records("catalogue"), into="links", columns=[])
    assert len(links) > 10
    expected = db.records(tables["feed"]).link(db.records(tables["catalogue"]), columns=[])
    assert links == expected
    assert links.to_dict()["right_surname"] == expected.to_dict()["right_surname"]
    assert fetch_table(db, "links") == list(zip(*links.to_dict().values(), strict=True))
    store_table(
        db, "verdicts", [{"id": links[0].id, "match_id": links[0].match_id, "verdict": "no"}]
    )
    relinked = db.records("feed").link(db.records("catalogue"), labels="verdicts")
    assert links[0][:2] not in [row[:2] for row in relinked]
