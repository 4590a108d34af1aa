"""Handing a cache on: copies of a snapshot, and their cards."""
