"""Writes one data file. pyarrow encodes the scalars and the schema; tensor pages and the footer are ours."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
import zstandard

from featcache.format.memory.digest import digests
from featcache.format.memory.numpy_kernel import BLOCK_BYTES
from featcache.format.memory.rows import Rows, Values
from featcache.format.parquet import thrift
from featcache.format.parquet.blocks import BlockWriter
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.footer import MAGIC, trailer
from featcache.format.parquet.glob_guard import guard_folder
from featcache.format.parquet.pages import ALIGNMENT, Page, chunk_of, page_of
from featcache.format.parquet.raw_groups import RawGroups
from featcache.format.parquet.scalar_chunks import empty_footer, encode_chunks
from featcache.format.parquet.thrift import BINARY, I64, LIST, STRUCT
from featcache.format.schema import Schema, size_column
from featcache.format.storage.store import Bytes, Store, new_id
from featcache.format.tensor import has_size_column

LONGEST_RANGE_TEXT = 128
LONGEST_FOLDER_PART = 40
PAGE_OFFSETS = (9, 11)
OUTSIDE_THE_CHUNK = (10, 14, 15)
"""The fields of a chunk's metadata that locate an index page or a Bloom filter."""
CONTENT_KEY = b"featcache.blocks"


ValueRanges = dict[str, list[Any] | None]
"""The least and the greatest value by column, or None for a column that can have no range."""


@dataclass(frozen=True, slots=True)
class EncodedGroup:
    """A row group that has no place in a file yet."""

    scalars: Bytes
    entry: thrift.Struct
    """The footer's entry for the chunks in `scalars`, as if they were at the start of a file."""
    pages: dict[str, Page]
    ranges: ValueRanges


class FileWriter:
    """Holds no rows. Any thread may encode a row group at any time, but groups are appended one at a time."""

    def __init__(self, store: Store, schema: Schema, partition: dict[str, Any]) -> None:
        self._schema = schema
        self._partition = partition
        folder = "/".join(["data", *map(_folder, partition.items())])
        guard_folder(store, folder)
        self._path = f"{folder}/{new_id()}.parquet"
        self._upload = store.upload(self._path)
        self._hash = xxhash.xxh3_128()
        self._blocks = BlockWriter()
        self._footers: list[thrift.Struct] = []
        self._ranges: ValueRanges = {}
        self.groups: list[int] = []
        self.size = 0

    def encode_group(self, parts: Sequence[Rows]) -> EncodedGroup:
        """The group's tensor pages are mostly views of `parts`.

        `parts` must have `_stamp`, `_base` and `_writer`; digests are computed where they have none.
        """
        schema = self._schema
        scalars = pa.concat_tables([part.scalars for part in parts])
        columns = dict(zip(scalars.column_names, scalars.columns, strict=True))
        if "_digest" not in columns:
            columns["_digest"] = digests(schema, parts)
        pages = {}
        for name, tensor in schema.tensors.items():
            values = [part.tensors[name] for part in parts]
            if tensor.encoding == "zstd":
                values = [_compressed(values)]
            if has_size_column(tensor):
                absent = ~np.concatenate([part.valid for part in values])
                columns[size_column(name)] = pa.array(
                    np.concatenate([part.sizes for part in values]), mask=absent
                )
            pages[name] = page_of(tensor, values)
        table = pa.table(columns, schema=schema.stored_scalars)
        ranges = _ranges_of(table.select(schema.plain.names))
        body, footer = encode_chunks(table, unordered=[name for name in ranges if ranges[name] is None])
        (entry,) = footer[4][1][1]
        return EncodedGroup(body, entry, pages, ranges)

    def append(self, group: EncodedGroup) -> None:
        body = group.scalars
        out: list[Bytes] = [body] if self.size else [MAGIC, body]
        start = self.size or len(MAGIC)
        chunks = group.entry[1][1][1]
        for chunk in chunks:
            chunk[3] = (STRUCT, _shifted(chunk[3][1], start - len(MAGIC)))
        at = start + len(body)
        for name, page in group.pages.items():
            gap = -(at + len(page.head)) % ALIGNMENT
            out += [bytes(gap) + page.head, *page.tail]
            chunks.append(chunk_of(name, self._schema.tensors[name], page, at + gap))
            at += gap + page.size
        self._write(out)
        tensor_bytes = sum(page.size for page in group.pages.values())
        decoded_bytes = group.entry[2][1] + tensor_bytes
        sizes = {2: (I64, decoded_bytes), 5: (I64, start), 6: (I64, len(body) + tensor_bytes)}
        self._footers.append({1: group.entry[1], 3: group.entry[3], **sizes})
        self.groups.append(group.entry[3][1])
        self.size = at
        for name, found in group.ranges.items():
            self._widen(name, found)

    def can_copy(self, source: RawGroups) -> bool:
        """Whether the source's columns are laid out as this file's are."""
        return source.footer[2] == empty_footer(self._schema.stored)[2]

    def copy_group(self, source: RawGroups, group: int) -> None:
        """Append a row group of another file as it is."""
        file = source.reader.file
        start, stop = source.spans[group]
        head = b"" if self.size else MAGIC
        # Values stay aligned. A file system can share blocks between files only if they keep their place in a block.
        gap = (start - self.size - len(head)) % (
            BLOCK_BYTES if stop - start >= 256 * BLOCK_BYTES else ALIGNMENT
        )
        self._write([head + bytes(gap)])
        shift = self.size + len(head) + gap - start
        for offset, piece in source.pieces(group):
            self._hash.update(piece)
            self._blocks.add(piece)
            self._upload.write_copy(file.path, offset, piece)
        entry = source.footer[4][1][1][group]
        chunks = []
        for chunk in entry[1][1][1]:
            metadata = {n: field for n, field in chunk[3][1].items() if n not in OUTSIDE_THE_CHUNK}
            chunks.append({2: (I64, 0), 3: (STRUCT, _shifted(metadata, shift))})
        sizes = {2: entry[2], 3: entry[3], 5: (I64, start + shift), 6: (I64, stop - start)}
        self._footers.append({1: (LIST, (STRUCT, chunks)), **sizes})
        self.groups.append(file.groups[group])
        self.size = stop + shift
        for name in self._schema.plain.names:
            known = file.ranges.get(name)
            self._widen(name, known and list(source.reader.statistics(group, name) or known))

    def finish(self) -> DataFile:
        rows = sum(self.groups)
        empty = empty_footer(self._schema.stored)
        # With this entry no two files of different contents have one footer, and so one salt.
        content = xxhash.xxh3_128_hexdigest(self._blocks.sums().tobytes()).encode()
        entries = [*empty[5][1][1], {1: (BINARY, CONTENT_KEY), 2: (BINARY, content)}]
        footer = thrift.encode(
            empty | {3: (I64, rows), 4: (LIST, (STRUCT, self._footers)), 5: (LIST, (STRUCT, entries))}
        )
        footer_checksum = xxhash.xxh3_128_hexdigest(footer)
        end = self._blocks.table(footer_checksum) + trailer(footer)
        self._hash.update(end)
        self._upload.write([end])
        self.size += len(end)
        self._upload.finish()
        ranges = {name: found for name, found in self._ranges.items() if found}
        checksums = self._hash.hexdigest(), footer_checksum
        return DataFile(self._path, self.size, *checksums, rows, self.groups, self._partition, ranges)

    def abort(self) -> None:
        self._upload.abort()

    def _write(self, parts: list[Bytes]) -> None:
        for part in parts:
            self._hash.update(part)
        self._blocks.add(*parts)
        self._upload.write(parts)

    def _widen(self, name: str, found: list[Any] | None) -> None:
        known = self._ranges.get(name, found)
        if known is None or found is None or not all(map(_fits_json, found)):
            self._ranges[name] = None
        else:
            self._ranges[name] = [min(known[0], found[0]), max(known[1], found[1])]


def _ranges_of(table: pa.Table) -> ValueRanges:
    """A column that holds NaN gets None. One that is all null, or of a type without an order, is left out."""
    ranges: ValueRanges = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        floating = pa.types.is_floating(column.type)
        ordered = floating or pa.types.is_integer(column.type) or column.type in (pa.string(), pa.bool_())
        if floating and pc.any(pc.is_nan(column)).as_py():
            ranges[name] = None
        elif ordered and column.null_count < len(column):
            ranges[name] = list(pc.min_max(column).as_py().values())
    return ranges


def _shifted(metadata: thrift.Struct, by: int) -> thrift.Struct:
    """A column chunk's metadata, after the chunk has moved."""
    return metadata | {n: (I64, metadata[n][1] + by) for n in PAGE_OFFSETS if n in metadata and metadata[n][1]}


def _fits_json(value: Any) -> bool:
    return len(value) <= LONGEST_RANGE_TEXT if isinstance(value, str) else math.isfinite(value)


def _folder(item: tuple[str, Any]) -> str:
    """For people only: the values themselves are in the files and manifests, so names may collide."""
    name, value = (re.sub(r"[^A-Za-z0-9]+", "_", "null" if part is None else str(part)) for part in item)
    return f"{name.strip('_')[:LONGEST_FOLDER_PART] or 'part'}-{value[:LONGEST_FOLDER_PART]}"


def _compressed(parts: Sequence[Values]) -> Values:
    compress = zstandard.ZstdCompressor(write_checksum=True).compress
    valid = np.concatenate([part.valid for part in parts])
    views = [view for part in parts for view in part.views()]
    frames = [compress(view) if present else b"" for view, present in zip(views, valid.tolist(), strict=True)]
    sizes = np.fromiter(map(len, frames), np.int64, len(frames))
    return Values.packed(np.frombuffer(b"".join(frames), np.uint8), sizes, valid)
