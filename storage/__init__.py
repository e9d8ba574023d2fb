"""Source tables, pages, the catalog and results, in PostgreSQL and SQLite."""
