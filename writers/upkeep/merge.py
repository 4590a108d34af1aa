"""From commits to a snapshot: every wanted key once, as a row or a skip, or an error that says why not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from featcache.format.errors import ConflictError, CorruptError, count, log, some, some_rows
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import ListFile, write_list
from featcache.format.manifests.skips import read_skips
from featcache.format.manifests.snapshot_lists import REINDEX, IndexHashes
from featcache.format.manifests.state import state_at
from featcache.format.manifests.versions import (
    SnapshotRecord,
    Version,
    advance,
    index_fields,
    read_head,
    read_version,
    successor,
)
from featcache.format.memory.rows import ints_of
from featcache.readers.state.open_snapshot import incomplete, is_settled
from featcache.sql.ledger.focus import focus_on
from featcache.sql.ledger.ledger import Ledger, open_ledger
from featcache.writers.upkeep.fold import absorbing
from featcache.writers.upkeep.rewrite import ThinnedFiles, Thinning


def merge(header: CacheHeader, on_conflict: str = "error", *, if_complete: bool = False) -> Version:
    """With `if_complete`, missing keys are no error, and the head is returned as it is."""
    copies: ThinnedFiles = {}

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
    """After the wanted keys have changed, make a snapshot if no key is missing, so that `fc.open` still works.

    Only the head decides whether to merge, so repeating a change makes up for a crash between the change and this
    call.
    """
    head = read_head(header)
    if head.complete or not head.version:
        return
    # A repair may have dropped the snapshot. If a cache never had one, only its writers know when it is finished.
    had_snapshot = head.snapshot or read_version(header, head.version - 1).snapshot
    if had_snapshot or (head.closed and head.operation == "delete"):
        with contextlib.suppress(ConflictError):
            merge(header, if_complete=True)


def merged(ledger: Ledger, on_conflict: str, copies: ThinnedFiles) -> Version:
    """The next version, with a snapshot of a ledger that has no missing key.

    Only files that lose rows are rewritten.
    """
    header = ledger.header
    state = ledger.state
    head = state.head
    choose(ledger, on_conflict)
    kept = ints_of(ledger.table("kept_by_file")["_rows"])
    old = len(state.merged)
    keys = head.keys.path if head.keys else None
    number = head.version + 1
    extended = head.snapshot if kept[:old].sum() == state.merged.rows else None
    if extended and not kept[old:].any():
        snapshot = extended if head.complete else replace(extended, version=number, keys=keys)
    else:
        thinning = Thinning(ledger, ledger.files, kept)
        files = thinning.files_left(state, copies)
        snapshot = write_snapshot(header, number, keys, files, thinning.moved(ledger.chosen_index(), files))
    if snapshot is not head.snapshot:
        extends = extended.extends or extended.version if extended else None
        snapshot = replace(snapshot, skipped=_skip_list(ledger), extends=extends)
    return successor(head, "merge", snapshot=snapshot, **absorbing(state, []))


def _skip_list(ledger: Ledger) -> ListFile | None:
    """The new snapshot's skip list. The last snapshot's list is reused if the skips are the same."""
    header = ledger.header
    before = ledger.state.head.snapshot
    skips = ledger.skips()
    if before and skips.equals(read_skips(header, before)):
        return before.skipped
    return write_list(header.store, skips.schema, [skips]) if len(skips) else None


def write_snapshot(
    header: CacheHeader, number: int, keys: str | None, files: FileList, index: Iterable[pa.Table]
) -> SnapshotRecord:
    """Write a snapshot's file list and key index. `keys` is the path of the key list that it is complete for."""
    hashes = IndexHashes(header, files)
    written = write_list(header.store, index_fields(header.schema), hashes.passing(index))
    if written.rows != files.rows:
        raise CorruptError(f"The key index of {header.url} does not name every row of its files. {REINDEX}")
    return SnapshotRecord(number, files.write(header.store), written, keys, *hashes.hashes())


def choose(ledger: Ledger, on_conflict: str, view: str = "chosen") -> None:
    """Choose one row for each key, and define `chosen` with the statement named `view`.

    Raises `ConflictError` for unexpected rows, and for differing rows if `on_conflict` is "error".
    """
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
        dropped = count(duplicates["dropped"], "row")
        differing = duplicates["differing"]
        log.warning(
            "%s: dropped %s written twice; %s differed from the row kept.", url, dropped, f"{differing:,}"
        )
