"""Skips: wanted keys that a snapshot is complete without, each with its reason."""

from __future__ import annotations

import pyarrow as pa

from featcache.format.manifests.commits import Failure, failure_fields, publish_commit
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import read_list
from featcache.format.manifests.versions import SnapshotRecord
from featcache.format.schema import Schema

REASON = pa.field("_reason", pa.string())


def skip_fields(schema: Schema) -> pa.Schema:
    return pa.schema([*schema.key_fields, REASON, ("_base", pa.int64())])


def read_skips(header: CacheHeader, snapshot: SnapshotRecord | None) -> pa.Table:
    """A snapshot's skip list, in key order."""
    fields = skip_fields(header.schema)
    return (
        read_list(header.store, snapshot.skipped, fields)
        if snapshot and snapshot.skipped
        else fields.empty_table()
    )


def publish_skips(header: CacheHeader, writer: str, skips: pa.Table) -> None:
    """Commit the rows of a skip list."""
    rows = zip(*(column.to_pylist() for column in skips.columns), strict=True)
    failures = [Failure(tuple(key), reason, base, skip=True) for *key, reason, base in rows]
    publish_commit(header, "build", writer, [], failures)


def as_failures(schema: Schema, skips: pa.Table) -> pa.Table:
    """A skip list's rows with the columns of failures. Their empty `_commit` sorts before every commit."""
    nobody = pa.repeat("", len(skips))
    columns = [*skips.select([*schema.key, "_base", REASON.name]).columns, nobody, nobody]
    return pa.table([*columns, pa.repeat(True, len(skips))], schema=failure_fields(schema))
