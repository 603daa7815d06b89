"""A source is not materialized if the settings that decide its rows cannot be identified."""

import pytest

import sqlsim


@pytest.mark.parametrize(
    "shop",
    [
        "get_setting('shop')",
        "current_setting((SELECT name FROM config), true)",
        "(SELECT setting FROM pg_settings WHERE name = 'application_name')",
    ],
)
def test_a_computed_setting_name_is_refused(pg, url, connect, shop):
    pg.execute(f"""
        CREATE TABLE events AS SELECT 'north' AS shop, 1 AS user_id, 1 AS item_id;
        CREATE TABLE config AS SELECT 'app.shop' AS name;
        CREATE FUNCTION get_setting(key text) RETURNS text LANGUAGE sql STABLE
            AS $$ SELECT current_setting('app.' || key, true) $$;
        CREATE VIEW shop_events AS SELECT * FROM events WHERE shop = coalesce({shop}, shop)""")
    with pytest.raises(sqlsim.SqlsimError, match="use a literal name"):
        connect(url, table="shop_events").items.materialize("similar", "jaccard")
