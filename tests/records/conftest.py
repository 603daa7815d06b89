import pandas as pd
import pytest
import sqlalchemy as sa

import sqlsim


@pytest.fixture
def with_table(path):
    """A function that stores columns as the table `things`, and returns a handle."""
    handles = []

    def store_table(**columns):
        scheme = "sqlite" if path.suffix == ".sqlite" else "duckdb+sqlsim"
        db = sqlsim.connect(path)
        handles.append(db)
        kinds = {int: sa.BigInteger, float: sa.Double, str: sa.Text}
        frame = pd.DataFrame(columns, dtype=object)
        types = {
            key: kinds[type(next(value for value in values if value is not None))]
            for key, values in frame.items()
        }
        table = sa.Table(
            "things",
            sa.MetaData(),
            *(sa.Column(*column, autoincrement=False) for column in types.items()),
        )
        engine = sa.create_engine(f"{scheme}:///{path}", poolclass=sa.NullPool)
        db._backend.release()
        with engine.begin() as connection:
            table.drop(connection, checkfirst=True)
            table.create(connection)
            connection.execute(table.insert(), frame.to_dict("records"))
        return db

    yield store_table
    for db in handles:
        db.close()
