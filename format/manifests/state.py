"""All that a cache holds at one moment: a version and the commits that it has not absorbed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa

from featcache.format.errors import CorruptError, log
from featcache.format.manifests.commits import Commit, commit_ids, failure_fields, failure_table, read_commit
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import ListReader, read_list
from featcache.format.manifests.skips import as_failures, read_skips
from featcache.format.manifests.snapshot_lists import REINDEX, read_files
from featcache.format.manifests.versions import (
    SnapshotRecord,
    Version,
    head_number,
    index_fields,
    key_list_fields,
    read_head,
    read_names,
)
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_reader import FileReader

T = TypeVar("T")


class HeadMoved(CorruptError):
    """A newer version appeared while the commits were being read, so some commits may have been missed."""


@dataclass(frozen=True)
class State:
    header: CacheHeader
    head: Version
    commits: list[Commit]
    listed: list[str]
    """The ids of all commit manifests present, absorbed or not."""
    unreadable: dict[str, CorruptError]

    @cached_property
    def merged(self) -> FileList:
        return read_files(self.header, self.head.snapshot)

    @cached_property
    def unmerged(self) -> list[DataFile]:
        """In commit order. A commit that was published twice counts once."""
        files = [
            *FileList.read(self.header.store, self.head.pending),
            *(f for c in self.commits for f in c.files),
        ]
        merged = set(self.merged.paths)
        unique = {file.path: file for file in files if file.path not in merged}
        return sorted(unique.values(), key=lambda file: file.commit or "")

    @cached_property
    def failures(self) -> pa.Table:
        """The failures and skips that are not merged yet."""
        schema = self.header.schema
        kept = self.head.failures
        absorbed = [read_list(self.header.store, kept, failure_fields(schema), ["_skip"])] if kept else []
        return pa.concat_tables([*absorbed, failure_table(schema, self.commits)])

    @cached_property
    def merged_skips(self) -> pa.Table:
        """The snapshot's skips, with the columns of `failures`."""
        return as_failures(self.header.schema, read_skips(self.header, self.head.snapshot))

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each data file that is present and not condemned."""
        condemned = read_names(self.header, self.head.condemned)

        def named() -> Iterator[str]:
            yield from self.merged.paths
            yield from (file.path for file in self.unmerged)

        found = self.header.store.sizes("data", named())
        return {path: size for path, size in found.items() if path not in condemned}

    def lost(self, files: FileList) -> list[int]:
        """The places in `files` of the files that are absent, condemned or of the wrong size."""
        recorded = zip(files.paths, files.table["size"].to_pylist(), strict=True)
        return [at for at, (path, size) in enumerate(recorded) if self.sizes.get(path) != size]

    @cached_property
    def void(self) -> list[DataFile]:
        """The unmerged files that are lost."""
        return [self.unmerged[at] for at in self.lost(FileList.of(self.unmerged))] if self.unmerged else []

    @cached_property
    def sound_unmerged(self) -> list[DataFile]:
        """The unmerged files of the commits that have lost no file. A commit counts whole or not at all."""
        commits = {file.commit for file in self.void}
        return [file for file in self.unmerged if file.commit not in commits]


def is_intact(header: CacheHeader, head: Version, snapshot: SnapshotRecord) -> bool:
    """Whether the version after `head` may name this snapshot: all its files are there, and gc has condemned none."""
    present = {f"lists/{name}" for name in header.store.names("lists")} - read_names(header, head.condemned)
    state = State(header, replace(head, snapshot=snapshot), [], [], {})
    return {file.path for file in snapshot.lists()} <= present and not state.lost(state.merged)


def state_at(header: CacheHeader, head: Version, *, strict: bool = True) -> State:
    """The state at `head`. Raises `HeadMoved` if that is no longer the head.

    A damaged commit raises too. Without `strict` it goes into `unreadable` instead.
    """
    listed = commit_ids(header)
    if not (header.store.listable or head.complete):
        log.warning(
            "%s cannot be listed, so rows that are committed but not merged count as missing.", header.url
        )
    absorbed = read_names(header, head.absorbed) if listed else set()
    fresh = [commit_id for commit_id in listed if commit_id not in absorbed]

    def attempt(commit_id: str) -> Commit | CorruptError | None:
        try:
            return read_commit(header, commit_id)
        except FileNotFoundError:
            return None
        except CorruptError as error:
            return error

    found = dict(zip(fresh, header.store.each(attempt, fresh), strict=True))
    if head_number(header) != head.version:
        raise HeadMoved(f"{header.url} changed while it was being read. Try again.")
    unreadable = {commit_id: error for commit_id, error in found.items() if isinstance(error, CorruptError)}
    if strict and unreadable:
        raise next(iter(unreadable.values()))
    return State(header, head, [c for c in found.values() if isinstance(c, Commit)], listed, unreadable)


def read_state(header: CacheHeader, *, strict: bool = True) -> State:
    return from_state(header, lambda state: state, strict=strict)


def from_state(header: CacheHeader, job: Callable[[State], T], *, strict: bool = True) -> T:
    """Run `job` on the newest state, and again if the head moves and gc takes a file that the job was reading."""
    while True:
        head = read_head(header)
        try:
            return job(state_at(header, head, strict=strict))
        except CorruptError:
            if head_number(header) == head.version:
                raise


def key_rows(header: CacheHeader, head: Version) -> Iterator[pa.Table]:
    """The key list, in key order."""
    if head.keys:
        yield from ListReader(header.store, head.keys, key_list_fields(header.schema))


def index_rows(header: CacheHeader, head: Version) -> Iterator[pa.Table]:
    """The newest snapshot's key index, in key order."""
    if head.snapshot:
        yield from ListReader(header.store, head.snapshot.index, index_fields(header.schema), REINDEX)


def file_rows(header: CacheHeader, files: Sequence[DataFile], first: int = 0) -> Iterator[pa.Table]:
    """The entries that a key index would have for `files`, which are numbered from `first`. No tensor is read."""
    return header.store.each(functools.partial(_file_rows, header), enumerate(files, first))


def _file_rows(header: CacheHeader, numbered: tuple[int, DataFile]) -> pa.Table:
    number, file = numbered
    fields = index_fields(header.schema)
    reader = FileReader(header.store, header.schema, file)
    table = pa.concat_tables([reader.scalars(group, fields.names[:-2]) for group in range(len(file.groups))])
    with reader.as_corrupt_error():
        if any(table[name].null_count for name in (*header.schema.key, "_base")):
            raise ValueError("it holds a row without a key or without `_base`")
    return pa.Table.from_arrays(
        [*table.columns, np.full(file.rows, number), np.arange(file.rows)], schema=fields
    )
