"""Reads one data file: its footer, its scalars, and where its tensors lie."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from featcache.format.memory.digest import fixed_bytes_of
from featcache.format.memory.rows import Buffer, Values, ints_of, one_array
from featcache.format.parquet.blocks import RECORD, BlockSums, covered_by
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.footer import MAGIC, Chunk, footer_size, parse_footer, trailer
from featcache.format.parquet.layout import check_chunks, layout_columns, layout_of
from featcache.format.parquet.pages import physical_type, tail_of
from featcache.format.schema import Schema
from featcache.format.storage.store import Store, StoredFile
from featcache.format.tensor import (
    DTYPES,
    fixed_bytes,
    is_regular,
)

REPAIR = "Run `featcache repair` on the cache to mark its keys as missing, then build again."
FOOTER_GUESS = 2048
BEFORE_FOOTER = RECORD.itemsize + 8
"""These bytes say where the block checksums are, and the last two checksums tell the file from any other."""
PIECE_BYTES = 16 << 20


class FileReader:
    """Opening costs one or two small reads. Whatever does not match the manifest raises `CorruptError`."""

    def __init__(self, store: Store, schema: Schema, file: DataFile) -> None:
        self._store = store
        self._schema = schema
        self.file = file
        with self.as_corrupt_error():
            guess = min(file.size, FOOTER_GUESS * (1 + len(file.groups)) if store.remote else 8)
            end = bytes(store.read_range(file.path, file.size - guess, guess))
            size = footer_size(end, file.size) + 8
            wanted = min(file.size, BEFORE_FOOTER + size)
            if wanted > guess:
                end = bytes(store.read_range(file.path, file.size - wanted, wanted))
            self.footer_bytes = end[-size:-8]
            self._mark = end[-wanted:-size]
            self._mark_offset = file.size - wanted
            if file.footer_checksum not in (None, xxhash.xxh3_128_hexdigest(self.footer_bytes)):
                raise ValueError("its footer's checksum is not the one recorded")
            self._footer = parse_footer(self.footer_bytes, file.size)
            if self._footer.rows != file.groups:
                raise ValueError("its row groups are not the ones recorded")
            if absent := [name for name in schema.stored.names if name not in self._footer.leaves]:
                raise ValueError(f"it has no column {absent[0]!r}")
        record = np.frombuffer(self._mark.rjust(RECORD.itemsize)[-RECORD.itemsize :], np.uint8)
        covered = int(covered_by(record, np.array([file.size - size]))[0])
        self.blocks = BlockSums(store, file, covered) if covered and file.footer_checksum else None
        """None for a file of an earlier release or of another program."""

    def as_corrupt_error(self) -> AbstractContextManager[None]:
        return as_corrupt_error(self._store, self.file.path, REPAIR)

    def chunks(self, group: int) -> dict[str, tuple[int, int]]:
        """Where each column of a row group starts and stops in the file."""
        chunks = self._footer.chunks[group]
        return {
            name: (chunks[leaves[0]].start, chunks[leaves[-1]].start + chunks[leaves[-1]].size)
            for name, leaves in self._footer.leaves.items()
        }

    def read(self, offset: int, size: int) -> memoryview:
        """Bytes of the file, which are checked if it has block checksums."""
        with self.as_corrupt_error():
            if self.blocks:
                return self.blocks.read(offset, size)
            return memoryview(self._store.read_range(self.file.path, offset, size))

    def check(self, group: int, name: str) -> None:
        """Raise `CorruptError` unless a column of a row group is sound.

        Without block checksums, a scalar is decoded for its pages' checksums, and a tensor needs the whole file's.
        """
        if self.blocks:
            start, stop = self.chunks(group)[name]
            for offset in range(start, stop, PIECE_BYTES):
                self.read(offset, min(PIECE_BYTES, stop - offset))
        elif name in self._schema.tensors:
            self.check_whole()
        else:
            with self.as_corrupt_error():
                self._decode(group, [name])

    def check_whole(self) -> None:
        """Raise `CorruptError` unless the file has its recorded checksum. It is read only the first time."""
        with self.as_corrupt_error():
            if self._checksum != self.file.checksum:
                raise ValueError("its checksum is not the one recorded")

    @cached_property
    def _checksum(self) -> str:
        digest = xxhash.xxh3_128()
        size = self.file.size
        for offset in range(0, size, PIECE_BYTES):
            digest.update(self._store.read_range(self.file.path, offset, min(PIECE_BYTES, size - offset)))
        return digest.hexdigest()

    @cached_property
    def _metadata(self) -> pq.FileMetaData:
        return pq.read_metadata(pa.BufferReader(MAGIC + trailer(self.footer_bytes)))

    def _decode(self, group: int, names: Sequence[str], *, checked: bool = False) -> pa.Table:
        """Scalars have checksums of their pages. Tensors are `checked` against those of the blocks."""
        leaves = [leaf for name in names for leaf in self._footer.leaves[name]]
        if checked and self.blocks and any(name in self._schema.tensors for name in names):
            source: StoredFile = _CheckedFile(self._store, self.file, self.blocks)
        else:
            source = self._preloaded([self._footer.chunks[group][leaf] for leaf in leaves])
        # By index, since pyarrow takes a dot in a name for a path into a struct.
        table = open_parquet(source, self._metadata).reader.read_row_group(group, leaves, use_threads=False)
        table.validate(full=True)
        if len(table) != self.file.groups[group]:
            raise ValueError("a row group is short")
        return table

    def _preloaded(self, chunks: Sequence[Chunk]) -> StoredFile:
        source = StoredFile(self._store, self.file.path, self.file.size)
        ranges = [(chunk.start, chunk.size) for chunk in chunks]
        if self._store.remote:
            source.preload(ranges)
            return source
        # The pages of a file that has taken this one's place would match their own checksums.
        source.preload([*ranges, (self._mark_offset, len(self._mark))])
        source.seek(self._mark_offset)
        if source.read(len(self._mark)) != self._mark:
            raise ValueError("it has changed since it was opened")
        return source

    def columns(self, group: int, names: Sequence[str]) -> pa.Table:
        """Any stored columns of a row group, through pyarrow's decoder. Block checksums are checked."""
        return self._typed(group, pa.schema([self._schema.stored.field(name) for name in names]))

    def scalars(self, group: int, names: Sequence[str]) -> pa.Table:
        """Some columns of a row group, other than tensors, with their declared types."""
        return self._typed(group, pa.schema([self._schema.stored_scalars.field(name) for name in names]))

    def _typed(self, group: int, schema: pa.Schema) -> pa.Table:
        with self.as_corrupt_error():
            table = self._decode(group, schema.names, checked=True).select(schema.names)
            return table if table.schema.equals(schema) else table.cast(schema)

    def statistics(self, group: int, name: str) -> tuple[Any, Any] | None:
        """The least and greatest value of a flat column in a row group, where the footer has them."""
        # A damaged bound would lose rows silently, and pyarrow aborts the process on a damaged chunk entry.
        if self.file.footer_checksum is None:
            return None
        with self.as_corrupt_error():
            found = self._metadata.row_group(group).column(self._footer.leaves[name][0]).statistics
            return (found.min, found.max) if found is not None and found.has_min_max else None

    def chunk_end(self, group: int, name: str, layout: pa.Table | None = None) -> int | None:
        """Where a tensor column's values end in the file, or None if they need pyarrow's decoder."""
        tensor = self._schema.tensors[name]
        bounds = np.array([0, self.file.groups[group]])
        chunk = self._footer.chunks[group][self._footer.leaves[name][0]]
        if not chunk.direct or chunk.physical != physical_type(tensor):
            return None
        if layout is not None or is_regular(tensor):
            with self.as_corrupt_error():
                check_chunks(name, tensor, layout, bounds, chunk.num_values, chunk.size)
        return chunk.start + chunk.size

    def layout(self, group: int, name: str) -> pa.Table:
        """`layout_of` a tensor column that is not regular, checked against its chunk."""
        tensor = self._schema.tensors[name]
        scalars = self.scalars(group, layout_columns(name, tensor))
        with self.as_corrupt_error():
            layout = layout_of(name, tensor, scalars, np.array([0, len(scalars)]))
        self.chunk_end(group, name, layout)
        return layout

    def decoded(self, group: int, name: str, checked: bool) -> Buffer:
        """A tensor column's values through pyarrow's decoder, laid out as the tail of a direct chunk."""
        tensor = self._schema.tensors[name]
        rows = self.file.groups[group]
        regular = is_regular(tensor)
        expected = np.full(rows, fixed_bytes(tensor)) if regular else ints_of(self.layout(group, name)["_size"])
        with self.as_corrupt_error():
            array = one_array(self._decode(group, [name], checked=checked).column(0))
            if tensor.encoding == "list":
                flat = array.flatten()
                dtype = DTYPES[tensor.dtype]
                if flat.null_count or flat.type != pa.from_numpy_dtype(dtype):
                    raise ValueError(f"column {name!r} does not hold only {tensor.dtype} values")
                sizes = ints_of(pc.list_value_length(array)) * dtype.itemsize
                data = fixed_bytes_of(flat).reshape(-1) if len(flat) else np.empty(0, np.uint8)
            else:
                sizes = ints_of(pc.binary_length(array))
                data = np.frombuffer(b"".join(array.drop_null().to_pylist()), np.uint8)
            valid = array.is_valid().to_numpy(zero_copy_only=False)
            if (np.where(valid, sizes, -1) != expected).any():
                raise ValueError(f"column {name!r} does not hold the values that its shape calls for")
        return np.frombuffer(b"".join(tail_of(tensor, [Values.packed(data, sizes, valid)])), np.uint8)


class _CheckedFile(StoredFile):
    """Every read is checked against the block checksums."""

    def __init__(self, store: Store, file: DataFile, blocks: BlockSums) -> None:
        super().__init__(store, file.path, file.size)
        self._blocks = blocks

    def read(self, size: int = -1) -> Any:
        start = self.tell()
        left = max(0, self._blocks.covered - start)
        size = left if size < 0 else min(size, left)
        self.seek(start + size)
        return self._blocks.read(start, size)


def open_parquet(source: StoredFile, metadata: pq.FileMetaData) -> pq.ParquetFile:
    return pq.ParquetFile(source, metadata=metadata, pre_buffer=False, page_checksum_verification=True)
