"""Rewriting a snapshot as few large files, in the same order or another. Its rows do not change."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from featcache.format.errors import IncompleteError, count
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import ListFile
from featcache.format.manifests.state import State, file_rows, index_rows, is_intact, state_at
from featcache.format.manifests.versions import (
    SnapshotRecord,
    Version,
    advance,
    index_fields,
    read_version,
    successor,
)
from featcache.format.memory.rows import Ints, ints_of
from featcache.format.parquet.data_file import DataFile
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.engine import Engine
from featcache.sql.ledger.ledger import KeyedEngine
from featcache.sql.plans.selections import Ordering, addresses
from featcache.sql.query.scope import SnapshotTable
from featcache.writers.intake.output import FILE_BYTES
from featcache.writers.progress import Progress
from featcache.writers.upkeep.merge import merge, write_snapshot
from featcache.writers.upkeep.rewrite import ThinnedFiles, Thinning, announce, copy_rows

SMALL_FILE_BYTES = FILE_BYTES // 4
FILES = pa.schema([(name, pa.int64()) for name in ("_file", "_start", "_quiet")])


@dataclass(frozen=True, slots=True)
class _Layout:
    """A snapshot's `files` after the compaction. The new files `copies` hold the rows of the old `sources`."""

    files: FileList
    copies: set[str]
    sources: set[str]


def compact(header: CacheHeader, order_by: Ordering) -> Version:
    """The data is copied once, whatever builds do meanwhile. Returns the version that made the new snapshot."""
    merge(header)
    layout: _Layout | None = None
    indexed: dict[ListFile, SnapshotRecord] = {}
    thinned = ThinnedFiles()

    def change(head: Version) -> Version:
        nonlocal layout
        state = state_at(header, head)
        old = head.snapshot
        if old is None:
            raise IncompleteError(
                f"A repair of {header.url} gave up its snapshot. Merge it, then compact it again."
            )
        if layout is None or not layout.copies <= state.sizes.keys():
            source = SnapshotReader.open(header, old)
            files = _packed(source) if order_by is None else _ordered(source, order_by)
            if files is None:
                return head
            before, after = set(source.files.paths), set(files.paths)
            layout = _Layout(files, after - before, before - after)
            indexed.clear()
        # After a lost race, the new lists are reused unless the other change altered the rows or gc took the lists.
        if old.index not in indexed or not is_intact(header, head, indexed[old.index]):
            indexed[old.index] = _indexed(state, layout, thinned)
        snapshot = replace(indexed[old.index], version=head.version + 1, keys=old.keys, skipped=old.skipped)
        return successor(head, "compact", snapshot=snapshot)

    last = advance(header, change)
    return last if last.complete or not last.snapshot else read_version(header, last.snapshot.version)


def _indexed(state: State, layout: _Layout, thinned: ThinnedFiles) -> SnapshotRecord:
    """Write the lists of the state's snapshot in the new layout.

    Files that were added since the copy began come last, and rows that were removed since are left out.
    """
    header = state.header
    current = set(state.merged.paths)
    fields = index_fields(header.schema)
    placed = layout.sources.union(layout.files.paths)
    listed = [file for file in layout.files if file.path in layout.copies or file.path in current]
    listed += [file for file in state.merged if file.path not in placed]
    files = FileList.of(listed)
    with Engine() as engine:
        keyed = KeyedEngine(engine, header)
        engine.load(
            "files",
            FILES,
            [pa.table([np.arange(len(files)), files.starts[:-1], [0] * len(files)], FILES.names)],
        )
        keyed.load("judged", fields, file_rows(header, listed))
        if layout.sources <= current:
            keyed.run("choose_all")
        else:
            keyed.load("stored", fields, index_rows(header, state.head))
            keyed.run("choose_current")
        thinning = Thinning(keyed, files, ints_of(keyed.table("kept_by_file")["_rows"]))
        files = thinning.files_left(state, thinned)
        return write_snapshot(
            header, 0, None, files, thinning.moved(keyed.stream("chosen_index", fields), files)
        )


def _ordered(source: SnapshotReader, order_by: Ordering) -> FileList:
    """A copy of all rows, sorted by partition and then by `order_by`."""
    header = source.header
    found = addresses(
        SnapshotTable(header, source.files, None), None, order_by, first=header.schema.partition_by
    )
    announce(header, f"sort {count(len(source), 'row')}", source.files.size)
    with Progress(f"Compacting {header.url}", len(source)) as progress:
        return FileList.of(_copied(source, found, progress))


def _packed(source: SnapshotReader) -> FileList | None:
    """The files after each partition's small files are joined, or None if there is nothing to do.

    A joined file takes the place of its first part. A file of another program is rewritten too if its tensors cannot
    be read as plain byte ranges.
    """
    files = list(source.files)
    tensors = source.header.schema.tensors
    sets: dict[object, list[int]] = {}
    indirect = set()
    for at, file in enumerate(files):
        reader = source.open_files.reader(at)
        if any(reader.chunk_end(group, name) is None for group in range(len(file.groups)) for name in tensors):
            indirect.add(at)
        sets.setdefault(json.dumps(file.partition) if file.size < SMALL_FILE_BYTES else at, []).append(at)
    due = [numbers for numbers in sets.values() if len(numbers) > 1 or numbers[0] in indirect]
    if not due:
        return None
    placed = {at: [file] for at, file in enumerate(files)}
    starts = source.files.starts
    total = sum(files[at].rows for numbers in due for at in numbers)
    joined = [files[at].size for numbers in due for at in numbers]
    announce(source.header, f"join {count(len(joined), 'file')}", sum(joined))
    with Progress(f"Compacting {source.header.url}", total) as progress:
        for numbers in due:
            placed |= {at: [] for at in numbers}
            placed[numbers[0]] = _copied(source, (np.arange(*starts[at : at + 2]) for at in numbers), progress)
    return FileList.of(file for some in placed.values() for file in some)


def _copied(source: SnapshotReader, pieces: Iterable[Ints], progress: Progress) -> list[DataFile]:
    """New files with the rows at these addresses, in the order in which the files were begun."""
    files = copy_rows(source, pieces, source.header, advance=progress.advance)
    return sorted(files, key=lambda file: file.path.rpartition("/")[2])
