"""Rewriting a snapshot as few large files, in the same order or another. Its rows do not change."""

from __future__ import annotations

import json
from collections.abc import Iterable

import numpy as np

from featcache.format.files import DataFile, FileList
from featcache.format.header import Home
from featcache.format.rows import Ints
from featcache.format.state import file_rows, state_at
from featcache.format.versions import Merged, Version, advance, index_fields, successor
from featcache.readers.source import Source
from featcache.sql.engine import Engine
from featcache.sql.ledger import Keyed
from featcache.sql.scope import Stored
from featcache.sql.selections import Ordering, addresses
from featcache.writers.merging import merge, write_snapshot
from featcache.writers.opening import source_of
from featcache.writers.output import FILE_BYTES, Output
from featcache.writers.progress import Progress

SMALL_FILE_BYTES = FILE_BYTES // 4


def compact(home: Home, order_by: Ordering) -> Version:
    merge(home)
    done: dict[Merged | None, FileList | None] = {}

    def change(head: Version) -> Version:
        source, state = source_of(home, head), state_at(home, head)
        # Losing a race to a pin or a fold does not cost the copying again.
        files = done.get(head.snapshot)
        if files is None or state.lost(files):
            files = done[head.snapshot] = _packed(source) if order_by is None else _ordered(source, order_by)
        if files is None:
            return head
        with Engine() as engine:
            keyed, fields = Keyed(engine, home), index_fields(home.schema)
            keyed.load("stored", fields, file_rows(home, list(files)))
            keys = head.keys.path if head.keys else None
            snapshot = write_snapshot(home, head.version + 1, keys, files, keyed.stream("sorted", fields))
        return successor(head, "compact", snapshot=snapshot)

    return advance(home, change)


def _ordered(source: Source, order_by: Ordering) -> FileList:
    home = source.home
    found = addresses(Stored(home, source.files, None), None, order_by, first=home.schema.partition_by)
    with Progress(f"Compacting {home.url}", len(source)) as progress:
        return FileList.of(_copied(source, found, progress))


def _packed(source: Source) -> FileList | None:
    """Small files of one partition are joined where the first stood, and other writers' get the direct layout."""
    files, tensors = list(source.files), source.home.schema.tensors
    sets: dict[object, list[int]] = {}
    indirect = set()
    for at, file in enumerate(files):
        reader = source.shelf.reader(at)
        if any(reader.chunk_end(group, name) is None for group in range(len(file.groups)) for name in tensors):
            indirect.add(at)
        sets.setdefault(json.dumps(file.partition) if file.size < SMALL_FILE_BYTES else at, []).append(at)
    due = [numbers for numbers in sets.values() if len(numbers) > 1 or numbers[0] in indirect]
    if not due:
        return None
    placed, starts = {at: [file] for at, file in enumerate(files)}, source.files.starts
    total = sum(files[at].rows for numbers in due for at in numbers)
    with Progress(f"Compacting {source.home.url}", total) as progress:
        for numbers in due:
            placed |= {at: [] for at in numbers}
            placed[numbers[0]] = _copied(source, (np.arange(*starts[at : at + 2]) for at in numbers), progress)
    return FileList.of(file for some in placed.values() for file in some)


def _copied(source: Source, pieces: Iterable[Ints], progress: Progress) -> list[DataFile]:
    with Output(source.home) as output:
        for rows in (rows for piece in pieces for rows in source.verified_rows(piece)):
            output.add(rows)
            progress.advance(len(rows))
        return sorted(output.finish(), key=lambda file: file.path.rpartition("/")[2])
