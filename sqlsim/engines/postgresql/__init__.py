"""PostgreSQL through psycopg 3: a URL, or an Engine that the caller supplied."""
