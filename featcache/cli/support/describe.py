"""Moved to `readers.display.describe`."""

from featcache.readers.display.describe import describe_schema as describe_schema
