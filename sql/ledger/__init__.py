"""A cache's state in DuckDB, where rows are judged live, merged and compared."""
