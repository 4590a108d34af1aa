"""The JSON documents and Parquet lists that describe a cache or a saved plan."""
