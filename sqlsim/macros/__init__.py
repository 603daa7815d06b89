"""The similarity pipeline as readable DuckDB macros."""
