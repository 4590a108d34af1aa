"""Rows in memory: their buffers, their digests, tables in mapped scratch files, and reading ahead."""
