"""What is on disk: schema, manifests, versions, the Parquet layout, plan files, storage and errors."""
