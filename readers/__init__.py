"""From addresses to batches, without DuckDB. This folder itself holds small helpers that readers share."""
