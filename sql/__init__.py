"""Every DuckDB statement: completeness, merge, queries and plan compilation."""
