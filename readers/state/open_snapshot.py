"""`fc.open`: a cache's complete snapshot, or a view of an unfinished cache. Nothing is written."""

from __future__ import annotations

from typing import Literal

from featcache.format.errors import CacheError, IncompleteError, count, log, some, some_rows
from featcache.format.manifests.commits import commit_ids
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.snapshot_lists import IndexHashes
from featcache.format.manifests.state import State, from_state, state_at
from featcache.format.manifests.versions import Version, index_fields, read_head, read_names, read_version
from featcache.format.memory.mapped_table import MappedTable
from featcache.readers.snapshot.reader import PartialView, SnapshotReader
from featcache.sql.ledger.focus import focus_on
from featcache.sql.ledger.ledger import ADDRESSES, Ledger, open_ledger

STREAM_KEY = ("shard", "item", "part")


def open_snapshot(
    header: CacheHeader, version: int | Literal["complete"] | None, partial: bool
) -> SnapshotReader:
    if version is not None:
        if partial:
            raise CacheError("partial=True shows the cache as it is now. Leave out version=, or partial=.")
        if version != "complete":
            return snapshot_at(header, read_version(header, version))
        # Every version carries the newest snapshot forward, unless a repair has given it up as damaged.
        if snapshot := read_head(header).snapshot:
            return SnapshotReader.open(header, snapshot)
    if not partial and (head := read_head(header)).complete:
        if _lacks_committed_rows(header, head):
            log.warning("%s has committed rows that this snapshot lacks: call cache.merge().", header.url)
        return snapshot_at(header, head)
    return from_state(header, lambda state: _opened(state, partial))


def _opened(state: State, partial: bool) -> SnapshotReader:
    header = state.header
    if partial:
        return live_rows(state)
    if state.head.complete:
        return snapshot_at(header, state.head)
    with open_ledger(state, focus_on(state)) as ledger:
        ledger.find_missing()
        raise incomplete(ledger)


def _lacks_committed_rows(header: CacheHeader, head: Version) -> bool:
    """Whether a merge would add rows to the head's complete snapshot.

    Once keys are declared, a commit can add only a row for a skipped key.
    """
    skips = head.snapshot.skipped.rows if head.snapshot and head.snapshot.skipped else 0
    if head.closed and not skips:
        return False
    unmerged = bool(head.pending or set(commit_ids(header)) - read_names(header, head.absorbed))
    if not (unmerged and head.closed):
        return unmerged
    state = state_at(header, head, strict=False)
    with open_ledger(state, focus_on(state)) as ledger:
        ledger.find_missing()
        return bool(ledger.row("counts")["skipped"] < skips)


def snapshot_at(header: CacheHeader, version: Version) -> SnapshotReader:
    # A compaction beside a build makes its snapshot in a version that already wants more keys.
    if version.snapshot is None or not (version.complete or version.snapshot.version == version.version):
        before = f"The last complete one before it is {version.snapshot.version}." if version.snapshot else ""
        raise IncompleteError(
            f"Version {version.version} of {header.url} is not complete. {before or 'Nor is any before it.'} "
            f"`featcache info {header.url}` lists the versions.",
            header.schema.key_fields.empty_table(),
        )
    return SnapshotReader.open(header, version.snapshot)


def live_rows(state: State) -> SnapshotReader:
    """The snapshot if the cache has nothing else. Otherwise a view of the live rows, in whole groups."""
    if is_settled(state):
        return snapshot_at(state.header, state.head)
    fields = index_fields(state.header.schema)
    with open_ledger(state) as ledger:
        ledger.find_missing()
        ledger.run("choose", prefer="error")
        ledger.run("chosen_in_whole_groups")
        hashes = IndexHashes(state.header, ledger.files)
        index = MappedTable.of(fields, hashes.passing(ledger.chosen_index()))
        addresses = MappedTable.of(ADDRESSES, ledger.stream("chosen_addresses"))
        skips = ledger.skips()
    return SnapshotReader(
        state.header, ledger.files, PartialView(state.head.version, index, addresses, *hashes.hashes(), skips)
    )


def is_settled(state: State) -> bool:
    """Whether the snapshot is complete, has lost no file, and has no commit waiting to be merged."""
    head = state.head
    return head.complete and not (state.commits or state.unreadable or head.pending or state.lost(state.merged))


def incomplete(ledger: Ledger) -> IncompleteError:
    """The error that says what keeps a cache from having a snapshot. `find_missing` must have run."""
    header = ledger.header
    head = ledger.state.head
    missing = ledger.keys("missing")
    counts = ledger.row("counts")
    wanted = len(missing) + counts["done"] + counts["skipped"]
    if header.schema.key == STREAM_KEY and -1 in missing["item"].to_pylist():
        # The key with the item -1 stands for a shard that has not been read to its end (SPEC 8.15).
        shards = missing["shard"].unique().to_pylist()
        message = (
            f"{header.url} is incomplete: its stream is unfinished in {count(len(shards), 'shard')} ({some(shards)})."
            "\nRepeat the fc.cached call, which keeps the rows that are stored."
        )
    elif len(missing):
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
