"""The direct layout: a tensor column as one uncompressed PLAIN page, whose values are its tail."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featcache.format.memory.rows import SMALL_VALUE, Flags, Ints, Values
from featcache.format.parquet import thrift
from featcache.format.parquet.thrift import BINARY, I32, I64, LIST, STRUCT, varint
from featcache.format.storage.store import Bytes
from featcache.format.tensor import DTYPES, Tensor

PLAIN = 0
RLE = 3
DATA_PAGE = 0
DATA_PAGE_V2 = 3
UNCOMPRESSED = 0
BYTE_ARRAY = 6
PHYSICAL = {"int32": 1, "uint32": 1, "int64": 2, "uint64": 2, "float32": 4, "float64": 5, "float16": 7}
ALIGNMENT = 64


def physical_type(tensor: Tensor) -> int:
    return PHYSICAL[tensor.dtype] if tensor.encoding == "list" else BYTE_ARRAY


@dataclass(frozen=True, slots=True)
class Page:
    """`head` is the page header and the levels; `tail` is the values."""

    head: bytes
    tail: list[Bytes]
    size: int
    num_values: int


def tail_of(tensor: Tensor, parts: Sequence[Values]) -> list[Bytes]:
    """The PLAIN encoding of the values, as buffers that are mostly views of `parts`."""
    if tensor.encoding == "list":
        return [run.data for part in parts for run in part.runs()]
    tail: list[Bytes] = []
    for part in parts:
        present = part.take(np.flatnonzero(part.valid))
        prefixes = present.sizes.astype("<u4")
        if (matrix := present.matrix()) is not None:
            tail.append(np.hstack([prefixes.view(np.uint8).reshape(-1, 4), matrix]).reshape(-1).data)
            continue
        lengths = prefixes.view("V4").tolist()
        pieces = [piece for pair in zip(lengths, present.views(), strict=True) for piece in pair]
        tail += [b"".join(pieces)] if present.sizes.sum() < SMALL_VALUE * len(lengths) else pieces
    return tail


def page_of(tensor: Tensor, parts: Sequence[Values]) -> Page:
    valid = np.concatenate([part.valid for part in parts])
    if tensor.encoding == "list":
        lengths = np.concatenate([part.sizes for part in parts]) // DTYPES[tensor.dtype].itemsize
        # A null or empty list still takes one level.
        slots = np.maximum(lengths, 1)
        depth = (lengths > 0).astype(np.int64) + (valid if tensor.nullable else 0)
        levels = [_repetition(slots), _runs(depth, slots)]
    else:
        slots = np.ones(len(valid), np.int64)
        levels = [_runs(valid, slots)] if tensor.nullable else []
    prefix = b"".join(struct.pack("<I", len(level)) + level for level in levels)
    tail = tail_of(tensor, parts)
    size = len(prefix) + sum(map(len, tail))
    num_values = int(slots.sum())
    header = {1: (I32, num_values), 2: (I32, PLAIN), 3: (I32, RLE), 4: (I32, RLE)}
    head = thrift.encode({1: (I32, DATA_PAGE), 2: (I32, size), 3: (I32, size), 5: (STRUCT, header)})
    return Page(head + prefix, tail, len(head) + size, num_values)


def chunk_of(name: str, tensor: Tensor, page: Page, offset: int) -> thrift.Struct:
    """The footer's ColumnChunk for `page`, written at `offset`."""
    path = [name.encode(), b"list", b"element"] if tensor.encoding == "list" else [name.encode()]
    one_plain_page = {1: (I32, DATA_PAGE), 2: (I32, PLAIN), 3: (I32, 1)}
    metadata = {
        1: (I32, physical_type(tensor)),
        2: (LIST, (I32, [PLAIN, RLE])),
        3: (LIST, (BINARY, path)),
        4: (I32, UNCOMPRESSED),
        5: (I64, page.num_values),
        6: (I64, page.size),
        7: (I64, page.size),
        9: (I64, offset),
        13: (LIST, (STRUCT, [one_plain_page])),
    }
    return {2: (I64, 0), 3: (STRUCT, metadata)}


def _run(level: int, length: int) -> bytes:
    return varint(length << 1) + bytes([level]) if length else b""


def _repetition(slots: Ints) -> bytes:
    """Level 0 for each row's first slot, and 1 for its others."""
    if slots.max() == 1:
        return _run(0, len(slots))
    if slots.min() == slots.max():
        return (_run(0, 1) + _run(1, int(slots[0]) - 1)) * len(slots)
    lengths = slots.tolist()
    rows = {length: _run(0, 1) + _run(1, length - 1) for length in set(lengths)}
    return b"".join(map(rows.__getitem__, lengths))


def _runs(levels: Ints | Flags, slots: Ints) -> bytes:
    """Each row's level, once for each of its slots."""
    firsts = np.concatenate([[0], np.flatnonzero(levels[1:] != levels[:-1]) + 1])
    return b"".join(map(_run, levels[firsts].tolist(), np.add.reduceat(slots, firsts).tolist()))
