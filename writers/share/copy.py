"""`Snapshot.copy`: a new cache that holds only a snapshot's rows.

The copy's `cache.json` waits under `work/` and is published last. So an unfinished copy is no cache, and nobody can
open it, build on it or run gc on it. The next run finds the waiting header, and goes on if it names the same rows.
Runs at the same time, as by every rank of a job, repeat each other's work, and the first to publish its version wins.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.errors import CacheError, CorruptError, SchemaError, brief, choices, log, some
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import (
    HEADER,
    STAGED_HEADER,
    CacheHeader,
    header_bytes,
    other_files,
    read_header,
)
from featcache.format.manifests.lists import write_list
from featcache.format.manifests.skips import read_skips
from featcache.format.manifests.snapshot_lists import REINDEX
from featcache.format.manifests.state import State, file_rows, key_rows
from featcache.format.manifests.versions import (
    Version,
    index_fields,
    key_list_fields,
    publish_version,
    read_head,
    read_version,
    version_path,
)
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Ints
from featcache.format.readme import README
from featcache.format.schema import Names, Schema, as_names
from featcache.format.storage.locations import Location, Options, open_store_near
from featcache.format.storage.store import Store
from featcache.readers.snapshot.reader import PartialView, SnapshotReader
from featcache.readers.state.open_snapshot import snapshot_at
from featcache.sql.engine import Engine
from featcache.sql.ledger.ledger import ADDRESSES, KeyedEngine
from featcache.sql.plans.selections import addresses
from featcache.sql.query.scope import SnapshotTable
from featcache.writers.share.card import card
from featcache.writers.share.files import NOTES, check_written, copy_files, hiding_stamps, notes_in
from featcache.writers.upkeep.merge import write_snapshot


def copy_snapshot(
    source: SnapshotReader,
    destination: Location,
    columns: Names,
    where: str | None,
    params: Mapping[str, Any] | None,
    options: Options,
) -> SnapshotReader:
    schema = _schema_with(source.header.schema, columns)
    return copy_as(source, destination, schema, _chosen(source, where, params), options)


def copy_as(
    source: SnapshotReader, destination: Location, schema: Schema, chosen: Ints | None, options: Options
) -> SnapshotReader:
    """Copy the rows at the addresses `chosen`, or all. `schema` may lack columns, and give tensors other encodings."""
    header = source.header
    store = open_store_near(destination, options, [header.store])
    if _real(store).startswith(_real(header.store)):
        raise CacheError(f"{store.url} is the folder of the cache being copied, or inside it. Choose another.")
    dest = _claim(store.uncached(), header, schema, _description(source, chosen))
    if isinstance(source.snapshot, PartialView):
        log.warning(
            "%s is unfinished. Its copy wants only the rows that it has so far, and so will count as complete.",
            header.url,
        )
    if not dest.store.has(HEADER):
        _write(source, chosen, dest)
        _finish(dest)
    dest.store.clear(NOTES)
    head = _checked_state(dest).head
    if head.snapshot is None or head.snapshot.version != version_number(source) or not head.complete:
        raise CacheError(f"{store.url} was a copy of these rows, and has changed since. Choose a new folder.")
    return snapshot_at(read_header(store), head)


def _real(store: Store) -> str:
    return f"{store.url if store.remote else os.path.realpath(store.url)}/"


def _schema_with(schema: Schema, columns: Names) -> Schema:
    """The key and these columns, in their stored order, which defines digests."""
    if columns is None:
        return schema
    for name in (names := as_names(columns)):
        if name not in (*schema.columns, *schema.axes):
            raise SchemaError(f"There is no column {brief(name)}. {choices(name, schema.columns)}")
    kept = {name: kind for name, kind in schema.columns.items() if name in (*schema.key, *names)}
    narrowed = Schema(kept, schema.key, tuple(name for name in schema.partition_by if name in kept))
    if lost := [name for name in names if name not in (*kept, *narrowed.axes)]:
        raise SchemaError(f"{lost[0]!r} is an axis, and is only stored beside its tensor. Add that to columns.")
    return narrowed


def _chosen(source: SnapshotReader, where: str | None, params: Mapping[str, Any] | None) -> Ints | None:
    """The addresses to copy, ascending; None for all."""
    if where is None:
        return source.kept
    found = addresses(SnapshotTable(source.header, source.files, source.kept), where, params=params)
    chosen = MappedTable.of(ADDRESSES, (pa.table([piece], schema=ADDRESSES) for piece in found))
    return None if len(chosen) == source.files.rows else chosen.ints("_address")


def _description(source: SnapshotReader, chosen: Ints | None) -> dict[str, Any]:
    """The header's `copy_of`. It has a hash of the chosen rows, since the same `where` may choose others later."""
    snapshot = source.snapshot
    return {
        "uuid": source.header.uuid,
        "version": snapshot.version,
        "content": snapshot.content,
        "order": snapshot.order,
        "selection": None if chosen is None else xxhash.xxh3_128_hexdigest(chosen.data),
    } | ({"partial": True} if isinstance(snapshot, PartialView) else {})


def _claim(store: Store, source: CacheHeader, schema: Schema, copy_of: dict[str, Any]) -> CacheHeader:
    """The header of this copy: a new one, or the one that an earlier run left."""

    def begun() -> bool:
        return store.has(STAGED_HEADER) or store.has(HEADER)

    if not begun():
        others = other_files(store)
        if others == ["work"] and all(entry.path.startswith(f"{NOTES}/") for entry in store.entries("work")):
            # A run was killed before its header was in place, or the header was lost.
            for note in notes_in(store):
                store.delete(note)
        elif others and not begun():
            raise CacheError(f"{store.url} holds other files ({some(others)}). Copy to a new or empty folder.")
        store.check_publishing()
        store.publish(
            STAGED_HEADER, header_bytes(schema, source.identity, source.metadata, source.libraries, copy_of)
        )
    try:
        found = read_header(store, HEADER if (finished := store.has(HEADER)) else STAGED_HEADER)
    except CacheError:
        if not (finished := store.has(HEADER)):
            raise
        found = read_header(store)
    if (found.copy_of, found.schema) != (copy_of, schema):
        held = (
            "another cache"
            if finished
            else "an unfinished copy of another version, or of other rows, columns or encodings"
        )
        raise CacheError(f"{store.url} holds {held}. Copy to a new or empty folder, or delete this one first.")
    return found


def _write(source: SnapshotReader, chosen: Ints | None, dest: CacheHeader) -> None:
    last = version_path(version_number(source))
    # The source is read once, so its blocks would only push other blocks out of the disk cache.
    direct = replace(source.header, store=source.header.store.uncached())
    try:
        if not dest.store.has(last):
            write_versions(source, dest, copy_files(direct, source.files, chosen, dest))
    except CacheError:
        # Another process that makes the same copy removes this one's files if it finishes first.
        if not dest.store.has(last):
            raise


def _finish(dest: CacheHeader) -> None:
    """Remove stray files, write the card, and publish the header.

    Another process may have finished the same copy already, and may even be adding rows to it.
    """
    store = dest.store
    found = [entry.path for folder in ("data", "lists") for entry in store.entries(folder)]
    state = _checked_state(dest)
    if state.head.operation == "copy" and not store.names("commits"):
        # What a killed or overtaken run wrote would show in a glob.
        named = {*state.merged.paths, *(listed.path for listed in state.head.lists())}
        strays = [path for path in found if path not in named]
        for _ in store.each(store.delete, strays):
            pass
        # Make the removals durable, or a power cut could bring stray files back into a finished copy.
        for path in {posixpath.dirname(path): path for path in strays}.values():
            store.settle(path)
    with contextlib.suppress(FileNotFoundError):
        staged = store.read(STAGED_HEADER)
        store.delete(README)
        store.publish(README, card(dest, state.head, state.merged).encode())
        store.make_folders(["commits"])
        store.publish(HEADER, staged)


def _checked_state(dest: CacheHeader) -> State:
    state = State(dest, read_head(dest), [], [], {})
    if lost := state.lost(state.merged):
        path = f"{dest.url}/{state.merged[lost[0]].path}"
        raise CorruptError(
            f"{path} was copied, and is now missing or has another size. Delete {dest.url}, and copy again.",
            path=path,
            cause="it is missing or has another size",
        )
    return state


def version_number(source: SnapshotReader) -> int:
    """The copy's version: that of its source, since rows keep their `_base` and only a later version can end them."""
    return max(1, source.snapshot.version)


def write_versions(source: SnapshotReader, dest: CacheHeader, files: FileList) -> None:
    version = _version(source, dest, files)
    store = dest.store
    for listed in version.lists():
        check_written(store, listed)
    # Version numbers have no gaps, so an empty version is published for each earlier number.
    present = {f"versions/{name}" for name in store.names("versions")}
    earlier = (Version(n, "copy") for n in range(1, version.version) if version_path(n) not in present)
    for _ in store.each(lambda empty: publish_version(dest, empty), earlier):
        pass
    publish_version(dest, version)


def _among(skips: pa.Table, chosen: pa.Table, key: tuple[str, ...]) -> pa.Table:
    """The `skips` whose keys are in `chosen`.

    A reader may cover only some keys of its snapshot, such as a dataset's.
    """
    if len(chosen) == len(skips):
        return skips
    numbered = skips.select(key).append_column("_place", [np.arange(len(skips))])
    return skips.take(np.sort(numbered.join(chosen.select(key), list(key), join_type="left semi")["_place"]))


def _version(source: SnapshotReader, dest: CacheHeader, files: FileList) -> Version:
    header = source.header
    snapshot = source.snapshot
    number = version_number(source)
    origin = read_version(header, snapshot.version)
    partial = isinstance(snapshot, PartialView)
    # A compaction beside a build makes its snapshot in a version that already has the build's keys, so go back to the
    # last complete version.
    while not (partial or origin.complete):
        origin = read_version(header, origin.version - 1)
    skips = snapshot.skipped if isinstance(snapshot, PartialView) else read_skips(header, snapshot)
    all_skips = len(skips)
    # A skipped key has no columns by which a condition could choose it, and its reason can quote its source.
    chosen = source.skipped if files.rows == len(source) else source.skipped[:0]
    skips = _among(skips, chosen, header.schema.key)
    index = index_fields(dest.schema)
    key_list = key_list_fields(dest.schema)
    # gc keeps the rows of a pinned snapshot, with their stamps, but not its key list.
    if keys_gone := bool(origin.keys and not header.store.has(origin.keys.path)):
        log.warning(
            "The key list of version %s of %s is gone, so the copy knows no keep_together groups until its next build.",
            origin.version,
            header.url,
        )
    with Engine() as engine:
        keyed = KeyedEngine(engine, dest)
        keys = None
        keyed.load("stored", index, file_rows(dest, list(files)))
        if origin.keys:
            entries = [] if keys_gone else key_rows(header, origin)
            keyed.load(
                "keys", key_list, entries if dest.schema == header.schema else map(hiding_stamps, entries)
            )
            keyed.load("skips", skips.schema, [skips])
            partitioned_alike = dest.schema.partition_by == header.schema.partition_by
            wanted = keyed.stream("copied_keys", key_list, partitioned_alike=partitioned_alike)
            keys = write_list(dest.store, key_list, wanted)
        written = write_snapshot(
            dest, number, keys.path if keys else None, files, keyed.stream("sorted", index)
        )
    whole = files.rows == source.files.rows and len(skips) == all_skips
    everything = whole and not partial and dest.schema == header.schema
    if everything and (written.content, written.order) != (snapshot.content, snapshot.order):
        raise CorruptError(f"The files of {header.url} do not hold the rows that its index names. {REINDEX}")
    skipped = write_list(dest.store, skips.schema, [skips]) if len(skips) else None
    return Version(
        number,
        "copy",
        closed=origin.closed,
        keys=keys,
        work_list=origin.work_list if everything and not keys_gone else None,
        invalidated=origin.invalidated,
        forced=origin.forced,
        made_from=read_head(header).made_from,
        snapshot=replace(written, skipped=skipped),
    )
