"""Stores each item's 20 nearest neighbours in a Spark table.

    spark-submit examples/spark_job.py ratings.parquet similar_items

The Parquet file or folder holds user_id, item_id and rating. Only the driver needs sqlsim.
"""

import sys

from pyspark.sql import SparkSession

import sqlsim


def main(spark: SparkSession, ratings: str, name: str) -> None:
    spark.read.parquet(ratings).createOrReplaceTempView("ratings")
    with sqlsim.connect(spark, table="ratings") as db:
        run = db.items.materialize(name, metric="cosine", k=20)
    print(f"{name} holds the neighbours of {run.entities:,} items.")


if __name__ == "__main__":
    # The metastore keeps the table for later applications.
    with SparkSession.builder.appName("sqlsim").enableHiveSupport().getOrCreate() as session:
        main(session, *sys.argv[1:])
