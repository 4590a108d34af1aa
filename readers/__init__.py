"""Key look-up, batch order and gather. Nothing here touches DuckDB or Polars."""
