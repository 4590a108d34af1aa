"""Rewriting a snapshot as few large files, in the same order or another. Its rows do not change."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.state import file_rows, state_at
from featcache.format.manifests.versions import SnapshotRecord, Version, advance, index_fields, successor
from featcache.format.memory.rows import Ints
from featcache.format.parquet.data_file import DataFile
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.engine import Engine
from featcache.sql.ledger.ledger import KeyedEngine
from featcache.sql.plans.selections import Ordering, addresses
from featcache.sql.query.scope import SnapshotTable
from featcache.writers.intake.output import FILE_BYTES, PartitionWriter
from featcache.writers.progress import Progress
from featcache.writers.upkeep.merge import merge, write_snapshot
from featcache.writers.upkeep.open_snapshot import snapshot_at

SMALL_FILE_BYTES = FILE_BYTES // 4


def compact(header: CacheHeader, order_by: Ordering) -> Version:
    merge(header)
    done: dict[SnapshotRecord | None, FileList | None] = {}

    def change(head: Version) -> Version:
        source, state = snapshot_at(header, head), state_at(header, head)
        # Losing a race to a pin or a fold does not cost the copying again.
        files = done.get(head.snapshot)
        if files is None or state.lost(files):
            files = done[head.snapshot] = _packed(source) if order_by is None else _ordered(source, order_by)
        if files is None:
            return head
        with Engine() as engine:
            keyed, fields = KeyedEngine(engine, header), index_fields(header.schema)
            keyed.load("stored", fields, file_rows(header, list(files)))
            keys = head.keys.path if head.keys else None
            snapshot = write_snapshot(header, head.version + 1, keys, files, keyed.stream("sorted", fields))
        return successor(
            head, "compact", snapshot=replace(snapshot, skipped=head.snapshot and head.snapshot.skipped)
        )

    return advance(header, change)


def _ordered(source: SnapshotReader, order_by: Ordering) -> FileList:
    header = source.header
    found = addresses(
        SnapshotTable(header, source.files, None), None, order_by, first=header.schema.partition_by
    )
    with Progress(f"Compacting {header.url}", len(source)) as progress:
        return FileList.of(_copied(source, found, progress))


def _packed(source: SnapshotReader) -> FileList | None:
    """Small files of one partition are joined where the first stood, and other writers' get the direct layout."""
    files, tensors = list(source.files), source.header.schema.tensors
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
    placed, starts = {at: [file] for at, file in enumerate(files)}, source.files.starts
    total = sum(files[at].rows for numbers in due for at in numbers)
    with Progress(f"Compacting {source.header.url}", total) as progress:
        for numbers in due:
            placed |= {at: [] for at in numbers}
            placed[numbers[0]] = _copied(source, (np.arange(*starts[at : at + 2]) for at in numbers), progress)
    return FileList.of(file for some in placed.values() for file in some)


def _copied(source: SnapshotReader, pieces: Iterable[Ints], progress: Progress) -> list[DataFile]:
    with PartitionWriter(source.header) as output:
        for rows in (rows for piece in pieces for rows in source.verified_rows(piece)):
            output.add(rows)
            progress.advance(len(rows))
        return sorted(output.finish(), key=lambda file: file.path.rpartition("/")[2])
