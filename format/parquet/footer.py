"""What a Parquet footer says about where column chunks lie, checked against the file's size."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from featcache.format.parquet import thrift
from featcache.format.parquet.pages import DATA_PAGE, DATA_PAGE_V2, PLAIN, UNCOMPRESSED

MAGIC = b"PAR1"
MOST_FOOTER_BYTES = 64 << 20


class Chunk(NamedTuple):
    start: int
    size: int
    num_values: int
    physical: int
    direct: bool
    """Whether it is one uncompressed PLAIN page."""


@dataclass(frozen=True, slots=True)
class Footer:
    rows: list[int]
    """By row group."""
    chunks: list[list[Chunk]]
    """By row group, then by leaf column."""
    leaves: dict[str, list[int]]
    """The leaf columns under each top-level column."""


def trailer(footer: bytes) -> bytes:
    """The bytes that end a file."""
    return footer + struct.pack("<I", len(footer)) + MAGIC


def footer_size(last_bytes: bytes, file_size: int) -> int:
    """The footer's length, from a file's last eight bytes."""
    if len(last_bytes) < 8 or last_bytes[-4:] != MAGIC:
        raise ValueError("it does not end as a Parquet file does")
    size = int.from_bytes(last_bytes[-8:-4], "little")
    if size > min(MOST_FOOTER_BYTES, file_size - 12):
        raise ValueError(f"its footer claims {size:,} bytes")
    return size


def parse_footer(data: bytes, file_size: int) -> Footer:
    """Raises `ValueError` if the footer is malformed or points outside the file."""
    root = thrift.decode(data)
    try:
        groups = _items(root, 4)
        end = file_size - len(data) - 8
        chunks = [[_chunk(chunk[3][1], end) for chunk in _items(group, 1)] for group in groups]
        footer = Footer([_number(group, 3) for group in groups], chunks, leaves_of(_items(root, 2)))
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError("its footer lacks a required field") from error
    if any(len(group) != sum(map(len, footer.leaves.values())) for group in chunks):
        raise ValueError("a row group's columns are not the schema's")
    return footer


def _items(parent: thrift.Struct, field: int) -> list[Any]:
    inner, items = parent[field][1]
    if items and inner != thrift.STRUCT:
        raise TypeError
    return list(items)


def _number(parent: thrift.Struct, field: int) -> int:
    number = parent[field][1]
    if not isinstance(number, int) or not 0 <= number < 1 << 62:
        raise ValueError("its footer holds an impossible number")
    return number


def _chunk(metadata: thrift.Struct, end: int) -> Chunk:
    dictionary = _number(metadata, 11) if 11 in metadata else 0
    start = dictionary or _number(metadata, 9)
    size = _number(metadata, 7)
    if start < len(MAGIC) or start + size > end:
        raise ValueError("a column chunk lies outside the file")
    direct = not dictionary and 13 in metadata and _number(metadata, 4) == UNCOMPRESSED
    if direct:
        pages = [[_number(stats, n) for n in (1, 2, 3)] for stats in _items(metadata, 13)]
        direct = pages in ([[DATA_PAGE, PLAIN, 1]], [[DATA_PAGE_V2, PLAIN, 1]])
    return Chunk(start, size, _number(metadata, 5), _number(metadata, 1), direct)


def leaves_of(elements: list[thrift.Struct]) -> dict[str, list[int]]:
    """The leaf columns under each top-level column. The schema tree is stored depth first."""
    leaves: dict[str, list[int]] = {}
    at = 1
    leaf = 0
    while at < len(elements):
        found = leaves[elements[at][4][1].decode()] = []
        unvisited = 1
        while unvisited:
            children = _number(elements[at], 5) if 5 in elements[at] else 0
            if not children:
                found.append(leaf)
                leaf += 1
            unvisited += children - 1
            at += 1
    return leaves
