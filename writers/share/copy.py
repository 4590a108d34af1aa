"""`Snapshot.copy`: a new cache that holds only a snapshot's rows.

Its `cache.json` waits under `work/` and is published last. So an unfinished copy is no cache, and nobody can open
it, build on it or collect it. The next run finds that header, and goes on if it names the same rows.
Runs at the same time, as by every rank of a job, repeat each other's work, and the first to publish its version wins.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import xxhash

from featcache.format.errors import CacheError, CorruptError, SchemaError, brief, choices, log, some
from featcache.format.manifests.header import (
    HEADER,
    STAGED_HEADER,
    CacheHeader,
    header_bytes,
    other_files,
    read_header,
)
from featcache.format.manifests.state import State
from featcache.format.manifests.versions import read_head, version_path
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Ints
from featcache.format.readme import README
from featcache.format.schema import Names, Schema, as_names
from featcache.format.storage.locations import Location, Options, open_store_near
from featcache.format.storage.store import Store
from featcache.readers.snapshot.reader import PartialView, SnapshotReader
from featcache.readers.state.open_snapshot import snapshot_at
from featcache.sql.ledger.ledger import ADDRESSES
from featcache.sql.plans.selections import addresses
from featcache.sql.query.scope import SnapshotTable
from featcache.writers.share.card import card
from featcache.writers.share.files import NOTES, copy_files, notes_in
from featcache.writers.share.versions import version_number, write_versions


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
    """Names the rows themselves, since the same `where` may choose others next time."""
    snapshot = source.snapshot
    return {
        "uuid": source.header.uuid,
        "version": snapshot.version,
        "content": snapshot.content,
        "order": snapshot.order,
        "selection": None if chosen is None else xxhash.xxh3_128_hexdigest(chosen.data),
    } | ({"partial": True} if isinstance(snapshot, PartialView) else {})


def _claim(store: Store, source: CacheHeader, schema: Schema, copy_of: dict[str, Any]) -> CacheHeader:
    """The header of this copy: a new one, or that of an earlier run."""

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
    # Blocks that are read once would only push others out of the disk cache.
    direct = replace(source.header, store=source.header.store.uncached())
    try:
        if not dest.store.has(last):
            write_versions(source, dest, copy_files(direct, source.files, chosen, dest))
    except CacheError:
        # Another process that makes the same copy removes this one's files if it finishes first.
        if not dest.store.has(last):
            raise


def _finish(dest: CacheHeader) -> None:
    """Another process may have finished already, and may even be adding rows."""
    store = dest.store
    found = [entry.path for folder in ("data", "lists") for entry in store.entries(folder)]
    state = _checked_state(dest)
    if state.head.operation == "copy" and not store.names("commits"):
        # What a killed or overtaken run wrote would show in a glob.
        named = {*state.merged.paths, *(listed.path for listed in state.head.lists())}
        strays = [path for path in found if path not in named]
        for _ in store.each(store.delete, strays):
            pass
        # Or a power cut could bring them back into a copy that is finished.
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
