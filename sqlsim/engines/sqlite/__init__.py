"""SQLite: a file, an in-memory database, or a connection or Engine that the caller supplied."""
