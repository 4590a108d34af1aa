"""gc and pins. gc publishes the files that it will delete first, so that no later version comes to need them."""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from featcache.format.errors import CacheError, CorruptError, StorageError, some
from featcache.format.manifests.commits import commit_path
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import ListFile
from featcache.format.manifests.snapshot_lists import heir_of, read_files
from featcache.format.manifests.state import State, is_intact, state_at
from featcache.format.manifests.versions import (
    SnapshotRecord,
    Version,
    advance,
    head_number,
    read_names,
    read_version,
    successor,
    version_path,
    write_names,
)
from featcache.format.parquet.glob_guard import is_guard
from featcache.format.storage.store import Entry, new_id
from featcache.writers.upkeep.verify import NOTE

FOLDERS = ("data", "lists", "commits", "versions", "work")
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True, slots=True)
class Garbage:
    """What `gc` deleted, or in a dry run would delete."""

    files: list[str]
    """The files' paths inside the cache."""
    size: int
    """Their total size in bytes."""
    deleted: bool
    """Whether they were deleted, and not only listed."""


def collect(header: CacheHeader, *, dry_run: bool, retention: float, unpin: Collection[int]) -> Garbage:
    """`retention` is in seconds."""
    store = header.store
    garbage: list[Entry] = []

    def change(head: Version) -> Version:
        if unknown := sorted(set(unpin) - set(head.pins)):
            raise CacheError(f"{header.url} has no pin on version {some(unknown)}. Its pins are {head.pins}.")
        cutoff = _now(header, probe=not dry_run) - retention
        # Files are listed before commits are read, so a listed file that no commit names is not committed yet.
        entries = [entry for folder in FOLDERS for entry in store.entries(folder)]
        pins = [pin for pin in head.pins if pin not in unpin]
        garbage[:] = _garbage(state_at(header, head), pins, entries, cutoff)
        condemned = {entry.path for entry in garbage if entry.path.startswith(("data/", "lists/"))}
        if dry_run or (pins == head.pins and condemned <= read_names(header, head.condemned)):
            return head
        return successor(head, "gc", pins=pins, condemned=write_names(header, condemned))

    freed = _publish_making_room(header, change, garbage)
    garbage.sort(key=_order)
    if not dry_run:
        _delete(header, garbage)
    everything = [*freed, *garbage]
    return Garbage([entry.path for entry in everything], sum(entry.size for entry in everything), not dry_run)


def _publish_making_room(
    header: CacheHeader, change: Callable[[Version], Version], garbage: list[Entry]
) -> list[Entry]:
    """Publish `change`, which fills `garbage`. Returns the files that were deleted first, if the disk was full.

    On a full disk gc cannot publish its list, but neither can anyone publish a version that needs the garbage. So gc
    deletes some garbage unannounced, and twice as much after each failed try. Files that were written since the
    newest version go last, because their writer may publish them as soon as there is room.
    """
    freed: list[Entry] = []
    known = None
    while True:
        try:
            advance(header, change)
            return freed
        except StorageError as error:
            # A failed try can leave garbage of its own, which must not keep this loop going.
            known = set(garbage) if known is None else known
            if getattr(error.__cause__, "errno", None) not in NO_ROOM or known.isdisjoint(garbage):
                raise
        left = known.intersection(garbage)
        newest = _head_time(header)
        older = [
            entry
            for entry in left
            if entry.modified <= newest or not entry.path.startswith(("data/", "lists/"))
        ]
        # A lost data file is noticed, and its rows can be encoded again. A lost key list cannot be made again.
        pool = older or [entry for entry in left if entry.path.startswith("data/")] or left
        first = sorted(pool, key=_order)[: max(1, len(freed))]
        _delete(header, first)
        freed += first
        known -= set(first)


def _head_time(header: CacheHeader) -> float:
    number = head_number(header)
    return header.store.stat(version_path(number)).modified if number else 0


def _order(entry: Entry) -> tuple[int, str]:
    """Lists go before data, so that an old snapshot is gone as a whole before any of its rows are."""
    return {"lists": 1, "data": 2}.get(entry.path.partition("/")[0], 0), entry.path


def _delete(header: CacheHeader, entries: list[Entry]) -> None:
    for _ in header.store.each(header.store.delete, [entry.path for entry in entries]):
        pass


def pin(header: CacheHeader, snapshot: SnapshotRecord) -> None:
    """Keep a snapshot from gc until it is unpinned."""

    def change(head: Version) -> Version:
        if snapshot.version in head.pins:
            return head
        heir = replace(heir_of(header, snapshot), skipped=snapshot.skipped)
        if not (is_intact(header, head, snapshot) or is_intact(header, head, heir)):
            raise CorruptError(
                f"Version {snapshot.version} of {header.url} has lost files, to gc or to damage. "
                "Make the plan again from the newest version."
            )
        return successor(head, "pin", pins=sorted([*head.pins, snapshot.version]))

    advance(header, change)


def _now(header: CacheHeader, *, probe: bool) -> float:
    """The time by the clock that stamps the store's files.

    Without `probe` nothing is written, and this host's is used.
    """
    path = f"work/clock-{new_id()}"
    if probe:
        with contextlib.suppress(FileNotFoundError, StorageError):
            header.store.put(path, b"")
            now = header.store.stat(path).modified
            header.store.delete(path)
            return now
    return time.time()


def _garbage(state: State, pins: list[int], entries: list[Entry], cutoff: float) -> Iterator[Entry]:
    """The files among `entries` that no head, pin or recent version needs, and that are older than `cutoff`."""
    header = state.header
    head = state.head
    condemned = read_names(header, head.condemned)
    absorbed = read_names(header, head.absorbed)
    kept = {file.path for file in state.unmerged} | {NOTE}
    seen: set[ListFile | None] = {None}

    def keep(version: Version) -> None:
        kept.update(file.path for file in version.lists())
        for listed in (version.pending, version.snapshot.files if version.snapshot else None):
            if listed not in seen:
                seen.add(listed)
                kept.update(FileList.read(header.store, listed).paths)

    keep(head)
    for pinned in filter(None, (read_version(header, number).snapshot for number in pins)):
        kept.update(file.path for file in [*pinned.lists(), *heir_of(header, pinned).lists()])
        kept.update(read_files(header, pinned).paths)
    # A reader may have opened any version that was the head within the retention period. If such a version's
    # lists are trimmed, a later version names all its data files.
    young = {entry.path for entry in entries if entry.modified > cutoff}
    for number in range(1, head.version):
        if version_path(number + 1) in young:
            with contextlib.suppress(CorruptError):
                keep(read_version(header, number))
    spent = set(map(commit_path, absorbed))
    for entry in entries:
        folder = entry.path.partition("/")[0]
        ours = folder == "work" or entry.path.endswith(".tmp") or entry.path in spent
        ours |= folder in ("data", "lists") and entry.path.endswith(".parquet") and not is_guard(entry.path)
        if entry.path in condemned or (ours and entry.path not in kept and entry.path not in young):
            yield entry
