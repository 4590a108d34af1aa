"""`fc.cached`: open or create the cache for a dataset, and build it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from featcache.format.errors import SchemaError, brief
from featcache.format.manifests.header import HEADER, CacheHeader, create_header, libraries, read_header
from featcache.format.manifests.versions import read_head
from featcache.format.schema import Names, as_names, declare
from featcache.format.storage.store import Store
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.writers.build.run import build
from featcache.writers.cached.dataset import Collate, DatasetLoader, checked_length
from featcache.writers.cached.fields import STAMP, Key, Listing, batch_fields, list_items
from featcache.writers.cached.infer import explain, inferred, noticing_dtypes
from featcache.writers.encode.loading import Loader
from featcache.writers.encode.options import Settings
from featcache.writers.identity.as_json import plain
from featcache.writers.identity.create import check_shape_names, open_header, plain_identity
from featcache.writers.intake.work_list import read_work_list
from featcache.writers.upkeep.open_snapshot import open_snapshot, snapshot_at
from featcache.writers.upkeep.wanted_keys import declaration


@dataclass(frozen=True, slots=True)
class Declaration:
    """What the caller has said of the cache. The rest is inferred, or taken from the cache if it exists."""

    key: Key
    columns: Mapping[str, Any]
    partition_by: Names
    identity: Any
    metadata: Any


def cached(
    store: Store, dataset: Any, collate: Collate, workers: int, given: Declaration, settings: Settings
) -> SnapshotReader:
    if not isinstance(given.columns, Mapping):
        raise SchemaError(
            f"columns is {brief(given.columns)}. Give a dict from some columns' names to their types."
        )
    length, metadata = checked_length(dataset), given.metadata
    # The weights are hashed once, and before the encoder can change them.
    given = replace(
        given, identity=plain_identity(given.identity), metadata=metadata and plain(metadata, "metadata")
    )
    if _is_done(store, dataset, length, given.key, settings):
        # Only a recheck is left, which is not worth reading every item's length or bucket for.
        settings = replace(settings, budget=None, bucket_by=None, batch_size=1)
    listing = list_items(dataset, length, given.key, settings, workers, store.url)
    settings = replace(settings, stamp=STAMP) if callable(settings.stamp) else settings
    with DatasetLoader(dataset, collate, workers, listing.unreadable) as loader:
        # Another process may create the cache first, and then its columns count.
        stored = (
            read_header(store)
            if HEADER in store.names("")
            else _create(store, listing, given, settings, loader)
        )
        columns = {**_key_columns(listing), **stored.schema.columns, **given.columns}
        partition_by = stored.schema.partition_by if given.partition_by is None else given.partition_by
        header = open_header(store, columns, listing.key, partition_by, given.identity, given.metadata)
        explaining = functools.partial(explain, header.url, header.schema, given.columns)
        encode = noticing_dtypes(settings.encode, header.url, header.schema, given.columns)
        done = build(header, listing.table, replace(settings, encode=encode), loader, explaining)
    return snapshot_at(header, done.complete) if done.complete else open_snapshot(header, None, False)


def _is_done(store: Store, dataset: Any, length: int, key: Key, settings: Settings) -> bool:
    """Whether the cache is complete for a dataset whose items would be read only to form batches."""
    fields = batch_fields(settings)
    known = (key is None or isinstance(key, Mapping)) and settings.stamp is None
    if not fields or not known or settings.force is True or settings.retry or HEADER not in store.names(""):
        return False
    listing = list_items(dataset, length, key, Settings(settings.encode), 0, store.url)
    schema, head = (header := read_header(store)).schema, read_head(header)
    if not head.complete or schema.key != listing.key or schema.columns.keys() & fields:
        return False
    work = read_work_list(header, listing.table, None)
    return head.work_list == declaration(work, bool(settings.prune), settings.token)


def _create(
    store: Store, listing: Listing, given: Declaration, settings: Settings, loader: Loader
) -> CacheHeader:
    keys = {name: given.columns.get(name, kind) for name, kind in _key_columns(listing).items()}
    bare = CacheHeader(store, "", declare(keys, listing.key), given.identity, {}, {})
    work = read_work_list(bare, listing.table, settings.keep_together)
    schema = declare(inferred(work, settings, loader, given.columns), listing.key, as_names(given.partition_by))
    check_shape_names(schema)
    metadata = {} if given.metadata is None else given.metadata
    return create_header(store, schema, given.identity, metadata, libraries())


def _key_columns(listing: Listing) -> dict[str, Any]:
    return {name: listing.table[name].type for name in listing.key}
