"""One damaged file: what is wrong with it, which of its rows are still sound, and a new file of those rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import CorruptError, count
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import ListFile, checksum_of
from featcache.format.memory.rows import Flags, Ints, bounds_of
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_reader import FileReader
from featcache.format.parquet.file_writer import FileWriter
from featcache.readers.snapshot.reader import SnapshotReader


@dataclass(frozen=True, slots=True)
class FileDamage:
    file: DataFile
    problem: str
    sound: Flags
    """For each row, whether it can be read and matches its digest."""
    as_written: bool = False
    """Whether the file still has its recorded checksum. Then it was written wrongly, or `cache.json` is wrong."""


def change_in(header: CacheHeader, file: DataFile | ListFile, size: int | None, deep: bool) -> str | None:
    """How a file differs from its record, or None. `size` is its size now: -1 if it is absent, None if unknown."""
    try:
        with as_corrupt_error(header.store, file.path):
            size = header.store.stat(file.path).size if size is None else size
            if size != file.size:
                return "it is missing" if size < 0 else f"it has {size:,} bytes, not {file.size:,}"
            if deep and checksum_of(header.store, file.path, file.size) != file.checksum:
                return "its checksum is not the one recorded"
    except CorruptError as error:
        return cause_of(error)
    return None


def damage_to(header: CacheHeader, file: DataFile, size: int, deep: bool) -> FileDamage | None:
    change = change_in(header, file, size, deep)
    if not deep or size != file.size:
        return FileDamage(file, change, np.zeros(file.rows, bool)) if change else None
    sound, problem = _sound_rows(header, file)
    if problem := problem or change:
        return FileDamage(file, problem, sound, as_written=change is None)
    return None


def _sound_rows(header: CacheHeader, file: DataFile) -> tuple[Flags, str | None]:
    """Which rows are sound, and the problem with the others. A row group that cannot be decoded is lost alone."""
    sound = np.zeros(file.rows, bool)
    source = SnapshotReader(header, FileList.of([file]))
    wrong_digests = 0
    problem = None
    for addresses in _row_groups(file):
        try:
            for some, rows, matching in source.rows(addresses):
                right = rows.scalars.filter(pa.array(matching))
                if name := _outside_partition(header, file, right):
                    return np.zeros(file.rows, bool), f"it holds another {name!r} than its recorded partition"
                if name := _outside_ranges(file, right):
                    problem = f"it holds values of {name!r} outside their recorded range"
                sound[some] = matching
                wrong_digests += len(some) - len(right)
        except CorruptError as error:
            problem = cause_of(error)
    return sound, f"the digest is wrong in {count(wrong_digests, 'row')}" if wrong_digests else problem


def _outside_partition(header: CacheHeader, file: DataFile, rows: pa.Table) -> str | None:
    """A column whose values differ from the file's recorded partition, which would make plans skip rows."""
    for name in header.schema.partition_by:
        if len(rows) and rows[name].unique().to_pylist() != [file.partition.get(name)]:
            return name
    return None


def _outside_ranges(file: DataFile, rows: pa.Table) -> str | None:
    """A column with values outside the file's recorded range, which would make plans skip rows."""
    for name in filter(file.ranges.__contains__, rows.column_names):
        if len(values := rows[name].drop_null()):
            with contextlib.suppress(TypeError, ValueError, pa.ArrowException):
                least, greatest = file.ranges[name]
                found = pc.min_max(values).as_py()
                unordered = pa.types.is_floating(values.type) and pc.any(pc.is_nan(values)).as_py()
                if least <= found["min"] and found["max"] <= greatest and not unordered:
                    continue
            return str(name)
    return None


def keys_of(header: CacheHeader, file: DataFile, chosen: Flags) -> pa.Table:
    """The keys of the chosen rows of a file, as far as its row groups can still be decoded."""
    tables = [header.schema.key_fields.empty_table()]
    with contextlib.suppress(CorruptError):
        reader = FileReader(header.store, header.schema, file)
        for group, addresses in enumerate(_row_groups(file)):
            if chosen[addresses].any():
                with contextlib.suppress(CorruptError):
                    keys = reader.scalars(group, header.schema.key).filter(pa.array(chosen[addresses]))
                    tables.append(keys.drop_null().cast(header.schema.key_fields))
    return pa.concat_tables(tables)


def salvaged(header: CacheHeader, damage: FileDamage) -> DataFile:
    """One new file with the damaged file's sound rows, in their order and under its commit. There must be some."""
    file = damage.file
    source = SnapshotReader(header, FileList.of([file]))
    output = FileWriter(header.store, header.schema, file.partition)
    try:
        for addresses in _row_groups(file):
            for rows in source.verified_rows(addresses[damage.sound[addresses]]):
                output.append(output.encode_group([rows]))
        return replace(output.finish(), commit=file.commit, kind=file.kind, writer=file.writer)
    finally:
        output.abort()


def _row_groups(file: DataFile) -> Iterator[Ints]:
    starts = bounds_of(np.array(file.groups))
    return (np.arange(starts[group], starts[group + 1]) for group in range(len(file.groups)))


def cause_of(error: CorruptError) -> str:
    return error.cause or str(error)
