"""The query of the "bought together" recipe, against pandas."""

import random
import re
import sqlite3

import duckdb
import pandas as pd

import sqlsim
from tests.conftest import ROOT
from tests.helpers import to_approximate_rows


def test_support_confidence_and_lift_match_pandas(engine):
    generator = random.Random(0)
    rows = [(basket, item) for basket in range(40) for item in generator.sample(range(12), 3)]
    lines = pd.DataFrame(rows, columns=["basket", "item"])
    pairs = lines.merge(lines, on="basket").query("item_x != item_y")
    rules = pairs.groupby(["item_x", "item_y"], as_index=False).size().query("size >= 2")
    item_support = lines.item.value_counts() / 40
    support = rules.pop("size") / 40
    confidence = support / rules.item_x.map(item_support)
    rules = rules.assign(
        support=support, confidence=confidence, lift=confidence / rules.item_y.map(item_support)
    )

    connection = duckdb.connect() if engine == "duckdb" else sqlite3.connect(":memory:")
    db = sqlsim.connect(connection)
    db.load(rows)
    db.items.materialize("rules", "confidence", 20, min_overlap=2)
    (query,) = re.findall(
        r"(?s)```sql\n(WITH baskets.*?)```", (ROOT / "docs/recipes.md").read_text()
    )
    expected = to_approximate_rows(list(rules.itertuples(index=False, name=None)))
    assert sorted(connection.execute(query).fetchall()) == expected
