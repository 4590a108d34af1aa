"""All that a cache holds at one moment: a version and the commits that it has not absorbed."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from featcache.format.commits import Commit, commit_ids, failure_fields, failure_table, read_commit
from featcache.format.errors import CorruptError
from featcache.format.file_reader import FileReader
from featcache.format.files import DataFile, FileList
from featcache.format.header import Home
from featcache.format.lists import ListReader, read_list
from featcache.format.versions import Version, head_number, index_fields, key_list_fields, read_head, read_names

REINDEX = "Run `featcache repair` on the cache, which rebuilds the index from the data files."


class HeadMoved(CorruptError):
    """A newer version appeared while the commits were being read, so they may not be all."""


@dataclass(frozen=True)
class State:
    home: Home
    head: Version
    commits: list[Commit]
    listed: list[str]
    """The ids of all commit manifests present, absorbed or not."""
    unreadable: dict[str, CorruptError]

    @cached_property
    def merged(self) -> FileList:
        return FileList.read(self.home.store, self.head.snapshot.files if self.head.snapshot else None)

    @cached_property
    def unmerged(self) -> list[DataFile]:
        """In commit order. A commit that was published twice counts once."""
        files = [
            *FileList.read(self.home.store, self.head.pending),
            *(f for c in self.commits for f in c.files),
        ]
        merged = set(self.merged.paths)
        unique = {file.path: file for file in files if file.path not in merged}
        return sorted(unique.values(), key=lambda file: file.commit or "")

    @cached_property
    def failures(self) -> pa.Table:
        schema, kept = self.home.schema, self.head.failures
        absorbed = [read_list(self.home.store, kept, failure_fields(schema))] if kept else []
        return pa.concat_tables([*absorbed, failure_table(schema, self.commits)])

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each data file that is present and not condemned."""
        condemned = read_names(self.home, self.head.condemned)
        return {
            entry.path: entry.size for entry in self.home.store.entries("data") if entry.path not in condemned
        }

    def lost(self, files: FileList) -> list[int]:
        """The positions of the files that are absent, condemned or of the wrong size."""
        recorded = zip(files.paths, files.table["size"].to_pylist(), strict=True)
        return [at for at, (path, size) in enumerate(recorded) if self.sizes.get(path) != size]

    def without(self, commits: Collection[str | None]) -> list[DataFile]:
        """The unmerged files of all other commits: a commit counts whole or not at all."""
        return [file for file in self.unmerged if file.commit not in commits]


def state_at(home: Home, head: Version, *, strict: bool = True) -> State:
    """Raises `HeadMoved` if `head` is no longer the head. Unless `strict`, damaged commits are set aside."""
    listed = commit_ids(home)
    absorbed = read_names(home, head.absorbed) if listed else set()
    fresh = [commit_id for commit_id in listed if commit_id not in absorbed]

    def attempt(commit_id: str) -> Commit | CorruptError | None:
        try:
            return read_commit(home, commit_id)
        except FileNotFoundError:
            return None
        except CorruptError as error:
            return error

    found = dict(zip(fresh, home.store.each(attempt, fresh), strict=True))
    if head_number(home) != head.version:
        raise HeadMoved(f"{home.url} changed while it was being read. Try again.")
    unreadable = {commit_id: error for commit_id, error in found.items() if isinstance(error, CorruptError)}
    if strict and unreadable:
        raise next(iter(unreadable.values()))
    return State(home, head, [c for c in found.values() if isinstance(c, Commit)], listed, unreadable)


def read_state(home: Home, *, strict: bool = True) -> State:
    while True:
        head = read_head(home)
        try:
            return state_at(home, head, strict=strict)
        except CorruptError:
            if head_number(home) == head.version:
                raise


def key_rows(home: Home, head: Version) -> Iterator[pa.Table]:
    """The key list, in key order."""
    if head.keys:
        yield from ListReader(home.store, head.keys, key_list_fields(home.schema))


def index_rows(home: Home, head: Version) -> Iterator[pa.Table]:
    """The newest snapshot's key index, in key order."""
    if head.snapshot:
        yield from ListReader(home.store, head.snapshot.index, index_fields(home.schema), REINDEX)


def file_rows(home: Home, files: Sequence[DataFile], first: int = 0) -> Iterator[pa.Table]:
    """What a key index would say of `files`, which are numbered from `first`. No tensor is read."""
    return home.store.each(functools.partial(_file_rows, home), enumerate(files, first))


def _file_rows(home: Home, numbered: tuple[int, DataFile]) -> pa.Table:
    number, file = numbered
    fields, reader = index_fields(home.schema), FileReader(home, file)
    table = pa.concat_tables([reader.scalars(group, fields.names[:-2]) for group in range(len(file.groups))])
    with reader.reading():
        if any(table[name].null_count for name in (*home.schema.key, "_base")):
            raise ValueError("it holds a row without a key or without `_base`")
    return pa.Table.from_arrays(
        [*table.columns, np.full(file.rows, number), np.arange(file.rows)], schema=fields
    )
