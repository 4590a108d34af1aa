"""gc and pins. What is to be deleted is published first, so no later version can come to depend on it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from featcache.format.commits import commit_path
from featcache.format.documents import new_id
from featcache.format.errors import CacheError, CorruptError, some
from featcache.format.files import FileList
from featcache.format.header import Home
from featcache.format.lists import ListFile
from featcache.format.state import State, state_at
from featcache.format.storage import Entry, StorageError
from featcache.format.versions import (
    Merged,
    Version,
    advance,
    read_names,
    read_version,
    successor,
    version_path,
    write_names,
)
from featcache.writers.verifying import NOTE

FOLDERS = ("data", "lists", "commits", "versions", "work")


@dataclass(frozen=True, slots=True)
class Garbage:
    """The files that gc deleted, or in a dry run would delete: paths relative to the cache, and their bytes."""

    files: list[str]
    size: int
    deleted: bool


def collect(home: Home, *, dry_run: bool, retention: float, unpin: Collection[int]) -> Garbage:
    """`retention` is in seconds."""
    store, garbage = home.store, list[Entry]()

    def change(head: Version) -> Version:
        if unknown := sorted(set(unpin) - set(head.pins)):
            raise CacheError(f"{home.url} has no pin on version {some(unknown)}. Its pins are {head.pins}.")
        cutoff = _now(home, probe=not dry_run) - retention
        # Files are listed before commits, so that a file is seen unnamed only if its commit is still to come.
        entries = [entry for folder in FOLDERS for entry in store.entries(folder)]
        pins = [pin for pin in head.pins if pin not in unpin]
        garbage[:] = _garbage(state_at(home, head), pins, entries, cutoff)
        condemned = {entry.path for entry in garbage if entry.path.startswith(("data/", "lists/"))}
        if dry_run or (pins == head.pins and condemned <= read_names(home, head.condemned)):
            return head
        return successor(head, "gc", pins=pins, condemned=write_names(home, condemned))

    advance(home, change)
    # Lists go first, so that an old snapshot is gone as a whole before any of its rows are.
    garbage.sort(key=lambda entry: (not entry.path.startswith("lists/"), entry.path))
    paths = [entry.path for entry in garbage]
    if not dry_run:
        for _ in store.each(store.delete, paths):
            pass
    return Garbage(paths, sum(entry.size for entry in garbage), not dry_run)


def pin(home: Home, snapshot: Merged) -> None:
    """Keep a snapshot from gc until it is unpinned."""

    def change(head: Version) -> Version:
        if snapshot.version in head.pins:
            return head
        state = State(home, replace(head, snapshot=snapshot), [], [], {})
        lists = {f"lists/{name}" for name in home.store.names("lists")} - read_names(home, head.condemned)
        if not {snapshot.files.path, snapshot.index.path} <= lists or state.lost(state.merged):
            raise CorruptError(
                f"Version {snapshot.version} of {home.url} has lost files, to gc or to damage. "
                "Make the plan again from the newest version."
            )
        return successor(head, "pin", pins=sorted([*head.pins, snapshot.version]))

    advance(home, change)


def _now(home: Home, *, probe: bool) -> float:
    """By the clock that stamps the store's files, which need not be this host's."""
    path = f"work/clock-{new_id()}"
    if probe:
        with contextlib.suppress(FileNotFoundError, StorageError):
            home.store.put(path, b"")
            now = home.store.stat(path).modified
            home.store.delete(path)
            return now
    return time.time()


def _garbage(state: State, pins: list[int], entries: list[Entry], cutoff: float) -> Iterator[Entry]:
    home, head = state.home, state.head
    condemned, absorbed = read_names(home, head.condemned), read_names(home, head.absorbed)
    kept = {file.path for file in state.unmerged} | {NOTE}
    seen: set[ListFile | None] = {None}

    def keep(version: Version) -> None:
        kept.update(file.path for file in version.lists())
        for listed in {version.pending, version.snapshot.files if version.snapshot else None} - seen:
            kept.update(FileList.read(home.store, listed).paths)
            seen.add(listed)

    keep(head)
    for number in pins:
        keep(Version(snapshot=read_version(home, number).snapshot))
    # A reader may have opened any version that was the head within the retention period.
    young = {entry.path for entry in entries if entry.modified > cutoff}
    for number in range(1, head.version):
        if version_path(number + 1) in young:
            with contextlib.suppress(CorruptError):
                keep(read_version(home, number))
    spent = set(map(commit_path, absorbed))
    for entry in entries:
        folder = entry.path.partition("/")[0]
        ours = folder == "work" or entry.path.endswith(".tmp") or entry.path in spent
        ours |= folder in ("data", "lists") and entry.path.endswith(".parquet")
        if entry.path in condemned or (ours and entry.path not in kept and entry.path not in young):
            yield entry
