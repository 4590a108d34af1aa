"""A stream of batches through torch's loader workers and ranks."""
