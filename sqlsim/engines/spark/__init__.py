"""Spark: the tables and views of a SparkSession that the caller supplied."""
