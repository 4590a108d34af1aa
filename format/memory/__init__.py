"""Rows in memory: their buffers, their digests, and tables in mapped scratch files."""
