"""Every DuckDB statement. This folder itself holds the connection."""
