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
from featcache.format.memory.rows import Buffer, Flags, Ints, Values, ints_of, one_array, shapes_of
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.footer import MAGIC, footer_size, parse_footer, trailer
from featcache.format.parquet.pages import physical_type, tail_of
from featcache.format.schema import Schema, size_column
from featcache.format.storage.store import Store, StoredFile
from featcache.format.tensor import (
    DTYPES,
    MOST_VALUE_BYTES,
    fixed_bytes,
    has_size_column,
    is_regular,
    named_axes,
    prefix_bytes,
    stored_bytes,
)

REPAIR = "Run `featcache repair` on the cache to mark its keys as missing, then build again."
FOOTER_GUESS = 2048


class FileReader:
    """Opening costs one or two small reads. Whatever does not match the manifest raises `CorruptError`."""

    def __init__(self, store: Store, schema: Schema, file: DataFile) -> None:
        self._store, self._schema, self.file = store, schema, file
        with self.as_corrupt_error():
            guess = min(file.size, FOOTER_GUESS * (1 + len(file.groups)))
            end = bytes(store.read_range(file.path, file.size - guess, guess))
            size = footer_size(end, file.size) + 8
            if size > guess:
                end = bytes(store.read_range(file.path, file.size - size, size))
            self._footer_bytes = end[-size:-8]
            if file.footer_checksum not in (None, xxhash.xxh3_128_hexdigest(self._footer_bytes)):
                raise ValueError("its footer's checksum is not the one recorded")
            self._footer = parse_footer(self._footer_bytes, file.size)
            if self._footer.rows != file.groups:
                raise ValueError("its row groups are not the ones recorded")
            if absent := [name for name in schema.stored.names if name not in self._footer.leaves]:
                raise ValueError(f"it has no column {absent[0]!r}")

    def as_corrupt_error(self) -> AbstractContextManager[None]:
        return as_corrupt_error(self._store, self.file.path, REPAIR)

    @cached_property
    def _metadata(self) -> pq.FileMetaData:
        return pq.read_metadata(pa.BufferReader(MAGIC + trailer(self._footer_bytes)))

    def _decode(self, group: int, names: Sequence[str]) -> pa.Table:
        leaves = [leaf for name in names for leaf in self._footer.leaves[name]]
        source = StoredFile(self._store, self.file.path, self.file.size)
        chunks = self._footer.chunks[group]
        source.preload((chunks[leaf].start, chunks[leaf].size) for leaf in leaves)
        # By index, since pyarrow takes a dot in a name for a path into a struct.
        table = open_parquet(source, self._metadata).reader.read_row_group(group, leaves, use_threads=False)
        table.validate(full=True)
        if len(table) != self.file.groups[group]:
            raise ValueError("a row group is short")
        return table

    def columns(self, group: int, names: Sequence[str]) -> pa.Table:
        """Any stored columns of a row group, through pyarrow's decoder."""
        return self._typed(group, pa.schema([self._schema.stored.field(name) for name in names]))

    def scalars(self, group: int, names: Sequence[str]) -> pa.Table:
        """Some columns of a row group, other than tensors, with their declared types."""
        return self._typed(group, pa.schema([self._schema.stored_scalars.field(name) for name in names]))

    def _typed(self, group: int, schema: pa.Schema) -> pa.Table:
        with self.as_corrupt_error():
            table = self._decode(group, schema.names).select(schema.names)
            return table if table.schema.equals(schema) else table.cast(schema)

    def statistics(self, group: int, name: str) -> tuple[Any, Any] | None:
        """The least and greatest value of a flat column in a row group, where the footer has them."""
        # A damaged bound would lose rows silently, and pyarrow aborts the process on a damaged chunk entry.
        if self.file.footer_checksum is None:
            return None
        with self.as_corrupt_error():
            found = self._metadata.row_group(group).column(self._footer.leaves[name][0]).statistics
            return (found.min, found.max) if found is not None and found.has_min_max else None

    def chunk_end(self, group: int, name: str) -> int | None:
        """Where a tensor column's values end in the file, or None if they need pyarrow's decoder."""
        tensor, rows = self._schema.tensors[name], self.file.groups[group]
        chunk = self._footer.chunks[group][self._footer.leaves[name][0]]
        if not chunk.direct or chunk.physical != physical_type(tensor):
            return None
        if is_regular(tensor):
            self._check_chunk(group, name, np.array([fixed_bytes(tensor)]), np.array([True]), rows)
        return chunk.start + chunk.size

    def layout(self, group: int, name: str) -> pa.Table:
        """Per row: `_offset` of the value from the end of all values, `_size` stored (-1 if null), the axes."""
        tensor = self._schema.tensors[name]
        axes, sized = named_axes(tensor), has_size_column(tensor)
        table = self.scalars(group, [*axes, size_column(name)] if sized else axes)
        shapes = shapes_of(tensor, table)
        stored = ints_of(table[size_column(name)], null=-1) if sized else None
        valid = np.ones(len(table), bool) if stored is None else stored != -1
        with self.as_corrupt_error():
            # In floating point, so that absurd axes cannot overflow into a plausible size.
            exact = stored_bytes(tensor, shapes.astype(np.float64)) * valid
            if (shapes < 0).any() or (exact > MOST_VALUE_BYTES).any() or not (tensor.nullable or valid.all()):
                raise ValueError(f"the axes of {name!r} are impossible")
            sizes = exact.astype(np.int64) if stored is None else stored * valid
            if (sizes != exact).any() and (tensor.encoding != "zstd" or sizes.min() < 0 or sizes.max() >> 31):
                raise ValueError(f"the stored sizes of {name!r} are not those of its axes")
        if self.chunk_end(group, name) is not None:
            self._check_chunk(group, name, sizes, valid)
        ends = np.cumsum(sizes + prefix_bytes(tensor) * valid)
        columns = {axis: shapes[:, tensor.shape.index(axis)] for axis in axes}
        return pa.table({"_offset": ends - sizes - ends[-1], "_size": np.where(valid, sizes, -1), **columns})

    def _check_chunk(self, group: int, name: str, sizes: Ints, valid: Flags, times: int = 1) -> None:
        tensor = self._schema.tensors[name]
        chunk = self._footer.chunks[group][self._footer.leaves[name][0]]
        slots = (
            np.maximum(sizes // DTYPES[tensor.dtype].itemsize, 1) if tensor.encoding == "list" else valid | True
        )
        needed = int((sizes + prefix_bytes(tensor) * valid).sum()) * times
        with self.as_corrupt_error():
            if int(slots.sum()) * times != chunk.num_values or needed > chunk.size:
                raise ValueError(f"column {name!r} does not hold the values that its shape calls for")

    def decoded(self, group: int, name: str) -> Buffer:
        """A tensor column's values through pyarrow's decoder, laid out as the tail of a direct chunk."""
        tensor, rows = self._schema.tensors[name], self.file.groups[group]
        regular = is_regular(tensor)
        expected = np.full(rows, fixed_bytes(tensor)) if regular else ints_of(self.layout(group, name)["_size"])
        with self.as_corrupt_error():
            array = one_array(self._decode(group, [name]).column(0))
            if tensor.encoding == "list":
                flat, dtype = array.flatten(), DTYPES[tensor.dtype]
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


def open_parquet(source: StoredFile, metadata: pq.FileMetaData) -> pq.ParquetFile:
    return pq.ParquetFile(source, metadata=metadata, pre_buffer=False, page_checksum_verification=True)
