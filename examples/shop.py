"""Serves recommendations for several shops from one database. docs/serving.md explains it.

python examples/shop.py setup shop.sqlite    generates data, tunes, and defines the tables
python examples/shop.py serve shop.sqlite    answers /north?customer=7 and /north?cart=3&cart=5
"""

import json
import random
import sqlite3
import sys
import time
from contextlib import closing
from urllib.parse import parse_qs
from wsgiref.simple_server import make_server

import sqlalchemy as sa

import sqlsim

SHOPS = ("north", "south")
EVENTS = sa.text("SELECT * FROM events WHERE shop = :shop")
PRODUCTS = sa.table("products", *map(sa.column, ("shop", "sku", "title", "stock")))


def connect_to_shop(path, shop):
    """Open a handle that reads only the events of `shop`."""
    return sqlsim.connect(
        path,
        table=EVENTS.bindparams(shop=shop),
        rating_column="kind",
        time_column="happened_at",
        values={"view": 1, "purchase": 5},
        duplicates="max",
    )


def set_up_shops(path):
    generate_data(path)
    for shop in SHOPS:
        with connect_to_shop(path, shop) as db:
            # The search decides on the metric, `fit` and `trend`, and the table remembers them.
            best_options = db.tune(since="90d", split="time").best
            k = best_options.pop("neighbors", 100)
            db.items.materialize(f"{shop}_bought", k=k, schedule="@hourly", **best_options)
            catalogue = db.records(sa.select(PRODUCTS).where(PRODUCTS.c.shop == shop), text="title")
            catalogue.materialize(f"{shop}_alike", k=30, schedule="@hourly")


def create_application(path):
    """Create the WSGI application. Handles and rules are built once, so statements are cached."""
    handles = {shop: connect_to_shop(path, shop) for shop in SHOPS}
    in_stock = sa.select(PRODUCTS.c.sku).where(PRODUCTS.c.stock > 0)
    for_sale = {shop: in_stock.where(PRODUCTS.c.shop == shop) for shop in SHOPS}

    def handle_request(environ, start_response):
        shop, parameters = environ["PATH_INFO"].strip("/"), parse_qs(environ["QUERY_STRING"])
        if shop not in handles:
            start_response("404 Not Found", [("Content-Type", "text/plain")])
            return [b"No such shop."]
        recommendations = handles[shop].recommend(
            # A real shop takes the customer from its session, and never from the URL.
            parameters["customer"][0] if "customer" in parameters else parameters.get("cart", []),
            k=5,
            using=[f"{shop}_bought", f"{shop}_alike"],
            unknown="skip",
            among=for_sale[shop],
            limit_per=("products.brand", 2),
        )
        rows = [
            {"sku": row.id, "from": source}
            for row, source in zip(recommendations, recommendations.sources, strict=True)
        ]
        start_response("200 OK", [("Content-Type", "application/json")])
        return [json.dumps(rows).encode()]

    return handle_request


def generate_data(path):
    """Create forty products and their events for each shop. The last product has no events."""
    rng, now = random.Random(0), int(time.time())
    goods = ("tea", "coffee", "jam", "biscuits")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript("""
            CREATE TABLE products (
                sku INTEGER PRIMARY KEY, shop TEXT, title TEXT, brand TEXT, stock INTEGER);
            CREATE TABLE events (
                shop TEXT, customer_id INTEGER, sku INTEGER, kind TEXT, happened_at INTEGER);
            CREATE INDEX by_customer ON events (shop, customer_id, sku);
            CREATE INDEX by_product ON events (shop, sku, customer_id);""")
        for first_sku, shop in zip((0, 100), SHOPS, strict=True):
            products = [
                (first_sku + n, shop, f"{goods[n % 4]} no {n}", f"brand {n % 5}", n % 7)
                for n in range(40)
            ]
            connection.executemany("INSERT INTO products VALUES (?, ?, ?, ?, ?)", products)
            events = [
                (
                    shop,
                    customer,
                    first_sku + sku,
                    rng.choice(["view", "view", "purchase"]),
                    now - rng.randrange(10**7),
                )
                for customer in range(200)
                for sku in [*rng.sample(range(customer % 4, 39, 4), 4), rng.randrange(39)]
            ]
            connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", events)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["setup", path]:
            set_up_shops(path)
        case ["serve", path]:
            make_server("127.0.0.1", 8000, create_application(path)).serve_forever()
        case _:
            sys.exit(__doc__)
