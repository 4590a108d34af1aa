"""Running the user's code in one process: cutting batches, loading their items, and calling the encoder."""
