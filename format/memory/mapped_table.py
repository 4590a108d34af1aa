"""Tables held in memory-mapped scratch files: any row in constant time, one copy for all workers."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import PlanError
from featcache.format.memory.digest import fixed_bytes_of
from featcache.format.memory.rows import Array, Flags, Ints, arrow_of, empty_table, ints_of, one_array
from featcache.format.scalars import is_list, is_text
from featcache.format.storage.scratch import Scratch, no_room

IN_MEMORY_BYTES = 16 << 10
CHUNK_ROWS = 262_144

_scratches: weakref.WeakValueDictionary[tuple[int, str], Scratch] = weakref.WeakValueDictionary()
_for_workers = ContextVar("for_workers", default=False)


def map_file(path: str) -> pa.Buffer:
    """A read-only map that holds no file descriptor."""
    with pa.memory_map(path) as file:
        # Arrow has the kernel read ahead all that is asked for. The first byte keeps the whole map alive.
        first = file.read_buffer(min(1, file.size()))
        return pa.foreign_buffer(first.address, file.size(), first) if first.size else first


def large_type(kind: pa.DataType) -> pa.DataType:
    """The type with 64-bit offsets, so that a column can pass 2 GiB."""
    if is_text(kind):
        return pa.large_string()
    if kind in (pa.binary(), pa.binary_view()):
        return pa.large_binary()
    if is_list(kind):
        return pa.large_list(large_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, large_type(field.type)) for field in kind])
    return kind


def _large_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name, large_type(field.type)) for field in schema])


class _Spool:
    """Appends arrays to flat files, one per Arrow buffer."""

    def __init__(self, path: str, kind: pa.DataType) -> None:
        self.path = path
        self.kind = kind
        self.length = 0
        self.nulls = 0
        self.end = 0
        inner = (
            [kind.value_type] if is_list(kind) else [f.type for f in kind] if pa.types.is_struct(kind) else []
        )
        self.children = [_Spool(f"{path}.{at}", child) for at, child in enumerate(inner)]
        self.ragged = is_list(kind) or kind in (pa.large_string(), pa.large_binary())
        self._bits = {"valid": np.empty(0, bool), "data": np.empty(0, bool)}
        if self.ragged:
            self._write("offsets", np.zeros(1, np.int64))

    def append(self, array: pa.Array) -> None:
        if not len(array):
            return
        if array.null_count or self.nulls:
            if not self.nulls:
                self._write("valid", np.full(self.length // 8, 255, np.uint8))
                self._bits["valid"] = np.ones(self.length % 8, bool)
            self._write_bits("valid", array.is_valid().to_numpy(zero_copy_only=False))
        self.length, self.nulls = self.length + len(array), self.nulls + array.null_count
        if is_list(self.kind):
            self._write_ends(np.cumsum(ints_of(pc.list_value_length(array))))
            self.children[0].append(array.flatten())
        elif self.ragged:
            offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)
            self._write_ends(offsets[1:] - offsets[0])
            self._write("data", memoryview(array.buffers()[2] or b"")[offsets[0] : offsets[-1]])
        elif self.children:
            for child, field in zip(self.children, array.flatten(), strict=True):
                child.append(field)
        elif pa.types.is_boolean(self.kind):
            self._write_bits("data", array.fill_null(False).to_numpy(zero_copy_only=False))
        else:
            self._write("data", fixed_bytes_of(array))

    def finish(self) -> None:
        for name, bits in self._bits.items():
            self._write(name, np.packbits(bits, bitorder="little"))
        for child in self.children:
            child.finish()

    def open(self) -> pa.Array:
        names = (["offsets"] if self.ragged else []) + (["data"] if not self.children else [])
        buffers = [self._map("valid") if self.nulls else None, *map(self._map, names)]
        children = [child.open() for child in self.children] or None
        return pa.Array.from_buffers(self.kind, self.length, buffers, self.nulls, children=children)

    def _map(self, name: str) -> pa.Buffer:
        path = f"{self.path}-{name}"
        return map_file(path) if os.path.getsize(path) else pa.py_buffer(b"")

    def _write(self, name: str, data: Array | memoryview) -> None:
        try:
            with open(f"{self.path}-{name}", "ab") as file:
                file.write(data if isinstance(data, memoryview) else data.data)
        except OSError as error:
            raise no_room(error) from error

    def _write_ends(self, ends: Ints) -> None:
        self._write("offsets", ends + self.end)
        self.end += int(ends[-1])

    def _write_bits(self, name: str, flags: Flags) -> None:
        bits = np.concatenate([self._bits[name], flags])
        cut = len(bits) // 8 * 8
        self._write(name, np.packbits(bits[:cut], bitorder="little"))
        self._bits[name] = bits[cut:]


class _Folder:
    """The files of one table. They go with the process's last use of them; maps that others have made stay valid."""

    def __init__(self) -> None:
        # One lock serves all tables, since each holds a file descriptor. A forked child takes a lock of its own.
        place = os.getpid(), tempfile.gettempdir()
        scratch = _scratches[place] = _scratches.get(place) or Scratch()
        try:
            self.path = tempfile.mkdtemp(dir=scratch.path)
        except OSError as error:
            raise no_room(error) from error
        weakref.finalize(self, _remove, self.path, os.getpid(), scratch)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the files, and leaves their removal to this one."""
        return str, (self.path,)


def _remove(path: str, owner: int, _held_until_now: Scratch) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


@dataclass(frozen=True, slots=True)
class _Spooled:
    folder: _Folder | str
    spool: _Spool

    def open(self) -> pa.Array:
        try:
            return self.spool.open()
        except FileNotFoundError:
            raise PlanError(
                "The process that made this plan let go of it before this one had started. Keep the plan there "
                "until then, or use plan.save(path) there and fc.Plan.load(path) here."
            ) from None


@contextlib.contextmanager
def for_workers() -> Iterator[None]:
    """Pickle tables as paths, for a process on this host that unpickles them while this one still holds them."""
    token = _for_workers.set(True)
    try:
        yield
    finally:
        _for_workers.reset(token)


def pickling_for_workers() -> bool:
    """Whether that has been asked for, or multiprocessing is starting a child with what is being pickled."""
    return _for_workers.get() or get_spawning_popen() is not None


class MappedTable:
    """A table whose columns are each one array. Workers share its files, and any other pickle holds its rows."""

    def __init__(self, columns: dict[str, _Spooled | pa.Array], opened: pa.Table | None = None) -> None:
        self._columns = columns
        self.table: pa.Table = opened
        if opened is None:
            self.table = pa.table({n: c.open() if isinstance(c, _Spooled) else c for n, c in columns.items()})
        self.schema = self.table.schema

    def __reduce__(self) -> tuple[Any, ...]:
        spools = [column.spool for column in self._columns.values() if isinstance(column, _Spooled)]
        if pickling_for_workers() and all(os.path.isdir(os.path.dirname(spool.path)) for spool in spools):
            return MappedTable, (self._columns,)
        return MappedTable.of, (self.schema, [self.table])

    def __deepcopy__(self, _: object) -> MappedTable:
        return self

    @staticmethod
    def of(schema: pa.Schema, tables: Iterable[pa.Table | pa.RecordBatch], rows: int = 0) -> MappedTable:
        """Stream `tables` to scratch; memory holds one at a time. If their `rows` could never fit, it stops at once."""
        schema = _large_schema(schema)
        stream = (_as_table(table).cast(schema) for table in tables)
        first = [empty_table(schema)]
        size = 0
        for table in stream:
            first.append(table)
            if (size := size + table.nbytes) > IN_MEMORY_BYTES:
                break
        else:
            return MappedTable.in_memory(schema, first)
        if rows:
            _check_room(rows, size / sum(map(len, first)))
        folder = _Folder()
        spools = [_Spool(f"{folder.path}/{at}", field.type) for at, field in enumerate(schema)]
        for table in itertools.chain(first, stream):
            for spool, column in zip(spools, table.columns, strict=True):
                spool.append(one_array(column))
        for spool in spools:
            spool.finish()
        return MappedTable(
            {name: _Spooled(folder, spool) for name, spool in zip(schema.names, spools, strict=True)}
        )

    @staticmethod
    def in_memory(schema: pa.Schema, tables: Iterable[pa.Table]) -> MappedTable:
        """For a small table. It writes no file, and each spawned worker gets a copy."""
        schema = _large_schema(schema)
        columns = pa.concat_tables([empty_table(schema), *(table.cast(schema) for table in tables)]).columns
        return MappedTable(
            {name: pa.concat_arrays(c.chunks) for name, c in zip(schema.names, columns, strict=True)}
        )

    @staticmethod
    def of_arrays(**arrays: Array) -> MappedTable:
        table = pa.table(arrays)
        return MappedTable.of(table.schema, table.to_batches(CHUNK_ROWS))

    def __len__(self) -> int:
        return len(self.table)

    @staticmethod
    def beside(columns: Mapping[str, tuple[MappedTable, str]]) -> MappedTable:
        """Columns of other tables, side by side and under new names. Nothing is copied or mapped again."""
        return MappedTable(
            {name: table._columns[column] for name, (table, column) in columns.items()},
            pa.table({name: table.table[column] for name, (table, column) in columns.items()}),
        )

    def ints(self, name: str) -> Ints:
        """A view of an int64 column that has no nulls."""
        return ints_of(one_array(self.table[name]))

    def take(self, index: Ints) -> pa.Table:
        return self.table.take(arrow_of(index))

    def scan(self) -> Iterator[pa.Table]:
        return (self.table.slice(at, CHUNK_ROWS) for at in range(0, len(self), CHUNK_ROWS))

    def mapped(self) -> MappedTable:
        return self


def _as_table(rows: pa.Table | pa.RecordBatch) -> pa.Table:
    return rows if isinstance(rows, pa.Table) else pa.Table.from_batches([rows])


def _check_room(rows: int, row_bytes: float) -> None:
    free = shutil.disk_usage(tempfile.gettempdir()).free
    # The first rows may be longer than the rest.
    if rows * row_bytes > 2 * free:
        needs = (
            f"{rows:,} examples need about {rows * row_bytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
        )
        raise no_room(OSError(errno.ENOSPC, needs))


def scratch_ints(length: int, fill: int) -> Ints:
    """A writable array that takes disk, not memory, when it is large."""
    if length <= CHUNK_ROWS:
        return np.full(length, fill, np.int64)
    scratch = Scratch()
    try:
        # Written out, since a store into a hole on a full disk would kill the process.
        with open(f"{scratch.path}/array", "wb") as file:
            for at in range(0, length, CHUNK_ROWS):
                file.write(np.full(min(CHUNK_ROWS, length - at), fill, np.int64).data)
        return np.asarray(np.memmap(f"{scratch.path}/array", np.int64, "r+"))
    except OSError as error:
        raise no_room(error) from error
    finally:
        scratch.close()
