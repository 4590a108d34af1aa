"""A cache as the source of an import: a copy of it whose tensors have other encodings."""

from __future__ import annotations

import os
from collections.abc import Sequence

from featcache.format.errors import CacheError, log
from featcache.format.manifests.header import HEADER, read_header
from featcache.format.schema import Schema
from featcache.format.storage.locations import Location, Options, open_store
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.state.open_snapshot import open_snapshot
from featcache.writers.convert.encodings import encoded
from featcache.writers.convert.options import ImportOptions
from featcache.writers.share.copy import copy_as
from featcache.writers.tables.folders import CACHE_REMEDY


def snapshot_named(source: Location | Sequence[Location], storage: Options) -> SnapshotReader | None:
    """The newest snapshot of `source`, if that is one cache."""
    match source:
        case (str() | os.PathLike() as path) | [str() | os.PathLike() as path]:
            if not os.path.isfile(os.path.expanduser(path)) and (store := open_store(path, storage)).has(
                HEADER
            ):
                return open_snapshot(read_header(store), None, partial=False)
    return None


def convert_cache(
    source: SnapshotReader, destination: Location, options: ImportOptions, storage: Options
) -> SnapshotReader:
    """All else stays, down to the identity and the stamps, so that builds can go on in the new cache."""
    old, notes = source.header.schema, list[str]()
    if not options.only_encode_tensors():
        raise CacheError(f"{source.header.url} is a cache already. {CACHE_REMEDY}")
    schema = Schema(encoded(old.columns, options.tensor_encoding, notes), old.key, old.partition_by)
    for note in notes:
        log.warning("%s", note)
    return copy_as(source, destination, schema, source.kept, storage)
