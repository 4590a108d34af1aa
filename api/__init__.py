"""Training caches as plain Parquet."""
