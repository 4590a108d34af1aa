"""From commits to a snapshot: every wanted key once, as a row or a skip, or an error that says why not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.errors import ConflictError, CorruptError, IncompleteError, count, log, some, some_rows
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import write_list
from featcache.format.manifests.state import REINDEX, State, state_at
from featcache.format.manifests.versions import (
    SnapshotRecord,
    Version,
    advance,
    index_fields,
    read_head,
    read_version,
    successor,
)
from featcache.format.memory.digest import record_bytes
from featcache.format.memory.rows import Ints, ints_of, one_array
from featcache.format.parquet.data_file import DataFile
from featcache.sql.ledger.focus import focus_on
from featcache.sql.ledger.ledger import Ledger, open_ledger
from featcache.writers.upkeep.fold import absorbing
from featcache.writers.upkeep.rewrite import Copies, Thinning, without_rows


class IndexHashes:
    """A snapshot's `content` and `order`, from its key index as it streams by."""

    def __init__(self, header: CacheHeader, files: FileList) -> None:
        self._key, self._starts = header.schema.key, files.starts
        self._content, self._order = xxhash.xxh3_128(), xxhash.xxh3_128()

    def passing(self, index: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for table in filter(len, index):
            self._content.update(record_bytes([one_array(table[name]) for name in (*self._key, "_digest")]))
            self._order.update((self._starts[ints_of(table["_file"])] + ints_of(table["_row"])).data)
            yield table

    def hashes(self) -> tuple[str, str]:
        return self._content.hexdigest(), self._order.hexdigest()


def merge(header: CacheHeader, on_conflict: str = "error", *, if_complete: bool = False) -> Version:
    """With `if_complete`, missing keys are no error, and the head is returned as it is."""
    copies: Copies = {}

    def change(head: Version) -> Version:
        state = state_at(header, head)
        if is_settled(state):
            return head
        with open_ledger(state, focus_on(state)) as ledger:
            ledger.check_accounted_for()
            if not ledger.find_missing():
                return merged(ledger, on_conflict, copies)
            if if_complete:
                return head
            raise incomplete(ledger)

    return advance(header, change)


def keep_open(header: CacheHeader) -> None:
    """After the wanted keys have changed: make a snapshot, so that `fc.open` goes on working, if no key is missing.

    It rests on the head alone, so running a change again makes up for a crash just after it.
    """
    head = read_head(header)
    if head.complete or not head.version:
        return
    # A repair may have dropped the snapshot. Of an open cache that never had one, only its writers know the end.
    had_snapshot = head.snapshot or read_version(header, head.version - 1).snapshot
    if had_snapshot or (head.closed and head.operation == "delete"):
        with contextlib.suppress(ConflictError):
            merge(header, if_complete=True)


def is_settled(state: State) -> bool:
    """Whether the snapshot is complete, whole on disk, and all that there is."""
    head = state.head
    return head.complete and not (state.commits or state.unreadable or head.pending or state.lost(state.merged))


def incomplete(ledger: Ledger) -> IncompleteError:
    header, head, missing = ledger.header, ledger.state.head, ledger.keys("missing")
    counts = ledger.row("counts")
    wanted = len(missing) + counts["done"] + counts["skipped"]
    if len(missing):
        message = (
            f"{header.url} is incomplete: {len(missing):,} of {count(wanted, 'key')} "
            f"{'is' if len(missing) == 1 else 'are'} missing ({some_rows(missing)})"
            + (f", of which {counts['failed']:,} failed" if counts["failed"] else "")
            + (
                f", and {count(counts['unexpected'], 'stored key')} not expected"
                if counts["unexpected"]
                else ""
            )
            + f".\nRun the build again, or list them with `featcache status {header.url} --missing`."
        )
    elif counts["done"] or counts["skipped"] or head.snapshot or ledger.files:
        message = (
            f"{header.url} has changes that are not merged yet. Call cache.merge(), or run `featcache merge`."
        )
    else:
        message = f"{header.url} has no rows yet. Build it first."
    if head.snapshot and not ledger.lost:
        number = head.snapshot.version
        message += f" The last complete version is {number}: fc.open(path, version={number}) opens it."
    return IncompleteError(message, missing)


def merged(ledger: Ledger, on_conflict: str, copies: Copies) -> Version:
    """The version that follows the ledger's, in which no key is missing. Only files that lose rows are rewritten."""
    header, state, head = ledger.header, ledger.state, ledger.state.head
    choose(ledger, on_conflict)
    kept, old = ints_of(ledger.table("kept_by_file")["_rows"]), len(state.merged)
    keys, number = head.keys.path if head.keys else None, head.version + 1
    if head.snapshot and kept[:old].sum() == state.merged.rows and not kept[old:].any():
        snapshot = head.snapshot if head.complete else replace(head.snapshot, version=number, keys=keys)
    else:
        thinning = Thinning(ledger, ledger.files, kept)
        files = thinning.files_left(state, copies)
        snapshot = write_snapshot(header, number, keys, files, thinning.moved(ledger.chosen_index(), files))
    if snapshot is not head.snapshot:
        skips = ledger.skips()
        snapshot = replace(
            snapshot, skipped=write_list(header.store, skips.schema, [skips]) if len(skips) else None
        )
    return successor(head, "merge", snapshot=snapshot, **absorbing(state, []))


def write_snapshot(
    header: CacheHeader, number: int, keys: str | None, files: FileList, index: Iterable[pa.Table]
) -> SnapshotRecord:
    hashes = IndexHashes(header, files)
    written = write_list(header.store, index_fields(header.schema), hashes.passing(index))
    if written.rows != files.rows:
        raise CorruptError(f"The key index of {header.url} does not name every row of its files. {REINDEX}")
    return SnapshotRecord(number, files.write(header.store), written, keys, *hashes.hashes())


def choose(ledger: Ledger, on_conflict: str, view: str = "chosen") -> None:
    """Choose one row for each key, with the statement `view`. Unexpected rows and conflicts raise."""
    url = ledger.header.url
    if len(unexpected := ledger.keys("unexpected")):
        raise ConflictError(
            f"{url} has rows for {count(len(unexpected), 'unexpected key')} ({some_rows(unexpected)}). "
            "Add them with cache.expect, or drop them with cache.delete or prune=True."
        )
    ledger.run("choose", prefer=on_conflict)
    ledger.run(view)
    if on_conflict == "error" and len(found := ledger.keys("conflicts", ("_files", pa.list_(pa.int64())))):
        writers = [ledger.files[file].writer or "an earlier merge" for file in found["_files"][0].as_py()]
        raise ConflictError(
            f"{url} has differing rows for {count(len(found), 'key')} ({some_rows(found.drop_columns('_files'))}); "
            f"those of the first are from {some(writers)}. Choose with merge(on_conflict='first') or 'last', "
            "or delete these keys and write them again."
        )
    if (duplicates := ledger.row("duplicates"))["differing"]:
        dropped, differing = count(duplicates["dropped"], "row"), duplicates["differing"]
        log.warning(
            "%s: dropped %s written twice; %s differed from the row kept.", url, dropped, f"{differing:,}"
        )


def rewritten(header: CacheHeader, files: FileList, addresses: Iterable[Ints]) -> list[tuple[int, DataFile]]:
    """Copy some rows of one file to new files."""
    dropped = np.setdiff1d(np.arange(files.rows), np.concatenate(list(addresses)))
    return [(0, piece) for piece in without_rows(header, files[0], dropped)]
