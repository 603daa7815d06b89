"""DuckDB: a file, an in-memory database, or a connection that the caller supplied."""
