"""An item's *mark*: a hash of its record, and of the sizes and times of its files. No item is read or decoded.

Equal marks mean equal items, so a mark stands in for a stamp that has been taken once. Marks are never stored in
rows, and how they are computed may change: that costs one more read of the items.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from featcache.format.memory import kernel
from featcache.format.memory.digest import fixed_bytes_of
from featcache.format.memory.rows import Buffer, Ints, bounds_of, ints_of, one_array
from featcache.format.scalars import is_binary, is_list, is_text
from featcache.writers.identity.as_json import is_a
from featcache.writers.intake.stamps import hashes_of
from featcache.writers.sources.item_hash import LONGEST_PATH, by_status, item_hash, names_here
from featcache.writers.sources.records import Files, RecordDataset

PIECE_BYTES = 64 << 20
PIECE_ROWS = 65_536


def marks_of(records: RecordDataset) -> Buffer | None:
    """16 bytes for each item. None if a record is of a type that cannot be marked."""
    marks = np.empty((len(records), 16), np.uint8)
    try:
        for number, part in enumerate(records.parts):
            # Two parts may make different items of the same record, each with code of its own.
            layout = ascii(
                [number if part.code else 0, *((name, _kind(each)) for name, each in part.columns.items())]
            )
            salt = np.frombuffer(xxhash.xxh3_128_digest(layout.encode()), np.uint8)
            columns = [_column(column, part.rows) for column in part.columns.values()]
            marks[part.indexes] = _hashed(np.hstack([np.broadcast_to(salt, (len(part.rows), 16)), *columns]))
    except Exception:
        # The items are then read, which says what is wrong with them, and which of them.
        return None
    return marks if records.seeds is None else _hashed(np.hstack([marks, records.seeds]))


def _kind(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        return str(column.type)
    return (str(column.dtype), tuple(column.shape[1:])) if hasattr(column, "dtype") else None


def _column(column: Any, rows: Ints) -> Buffer:
    """For each of these rows, some bytes that change when its value does."""
    if isinstance(column, pa.ChunkedArray):
        return _of_chunks(column, rows)
    if is_a(column, "torch", "Tensor") or (isinstance(column, np.ndarray) and column.dtype.kind not in "OSTU"):
        return np.concatenate(list(_of_array(column, rows)))
    values = _taken(column.paths if isinstance(column, Files) else column, rows)
    if isinstance(column, Files):
        return np.hstack([hashes_of(pa.array(map(os.fsencode, values), size=len(values))), _statuses(values)])
    if set(map(type, values)) in ({str}, {int}, {float}):
        with contextlib.suppress(OverflowError, UnicodeError):
            array = one_array(pa.array(values))
            return np.hstack([_of_arrow(array), np.full((len(values), 1), array.type.id, np.uint8)])
    return np.frombuffer(b"".join(item_hash(value, by_status) for value in values), np.uint8).reshape(-1, 32)


def _taken(values: Any, rows: Ints) -> Sequence[Any]:
    whole = isinstance(values, list) and np.array_equal(rows, np.arange(len(values)))
    return values if whole else [values[row] for row in rows.tolist()]


def _of_array(array: Any, rows: Ints) -> Iterator[Buffer]:
    step = max(1, PIECE_BYTES // max(1, array[0].nbytes))
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        piece = array[some[0] : some[-1] + 1] if (np.diff(some) == 1).all() else array[some]
        if not isinstance(piece, np.ndarray):
            piece = piece.detach().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8).numpy()
        yield _hashed(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).reshape(len(some), -1))


def _of_chunks(column: pa.ChunkedArray, rows: Ints) -> Buffer:
    """Small chunks are joined first. Only the rows that are asked for are looked at."""
    order = np.argsort(rows, kind="stable")
    ascending = rows[order]
    found = np.empty((len(rows), 16), np.uint8)
    step = max(1, min(PIECE_ROWS, PIECE_BYTES * len(column) // max(1, column.nbytes)))
    for start in np.unique(ascending // step * step).tolist():
        low, high = np.searchsorted(ascending, [start, start + step])
        piece = one_array(column.slice(start, step))
        some = ascending[low:high] - start
        whole = np.array_equal(some, np.arange(len(piece)))
        found[order[low:high]] = _hashed(_of_arrow(piece if whole else piece.take(some)))
    return found


def _of_arrow(array: pa.Array, *, files: bool = False) -> Buffer:
    """With `files`, every text is looked up as a file."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _of_arrow(array.storage)
    if pa.types.is_dictionary(kind):
        return _of_arrow(array.dictionary_decode(), files=files)
    if pa.types.is_null(kind) or not len(array):
        return np.zeros((len(array), 1), np.uint8)
    if is_text(kind) or is_binary(kind):
        found = hashes_of(array) ^ _of_files(array.cast(pa.large_binary()), files)
    elif is_list(kind):
        items = np.ascontiguousarray(_of_arrow(array.flatten()))
        edges = bounds_of(ints_of(pc.list_value_length(array)))
        found = _ranges(items, edges[:-1] * items.shape[1], np.diff(edges) * items.shape[1])
    elif pa.types.is_struct(kind):
        # Hugging Face keeps a file as a struct of `bytes` and `path`.
        fields = zip(kind, array.flatten(), strict=True)
        found = np.hstack([_of_arrow(child, files=field.name == "path") for field, child in fields])
    else:
        found = fixed_bytes_of(array)
    if array.null_count:
        return np.hstack([found, np.asarray(array.is_null(), np.uint8)[:, None]])
    return found


def _of_files(texts: pa.Array, every: bool) -> Buffer:
    """Zeros for a text that names no file."""
    found = np.zeros((len(texts), 16), np.uint8)
    # A character takes up to four bytes.
    places = np.flatnonzero(ints_of(pc.binary_length(texts), null=1 << 62) <= 4 * LONGEST_PATH)
    if not every:
        short = texts if len(places) == len(texts) else texts.take(places)
        names = pa.array(map(os.fsencode, names_here()), texts.type)
        places = places[np.asarray(pc.or_(pc.match_substring(short, "/"), pc.is_in(short, names)))]
    if len(places):
        if every and pc.any(pc.match_substring(texts.take(places), "::")).as_py():
            raise ValueError("a file inside an archive has no size and time of its own")
        statuses = _statuses(texts.take(places).to_pylist())
        found[places] = _hashed(statuses) * statuses.any(axis=1, keepdims=True)
    return found


def _statuses(paths: Sequence[Any]) -> Buffer:
    """What `by_status` takes of each file, a hash for a folder, and zeros where there is none."""
    numbers: list[int] = []
    for path in paths:
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            numbers += (0, 0, 0)
            continue
        if stat.S_ISREG(found.st_mode):
            numbers += (found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        else:
            numbers += (0, 0, int(item_hash(path, by_status)[:15], 16))
    return np.array(numbers, np.int64).reshape(-1, 3).view(np.uint8)


def _hashed(matrix: Buffer) -> Buffer:
    rows, width = matrix.shape
    return _ranges(np.ascontiguousarray(matrix), np.arange(rows) * width, np.full(rows, width))


def _ranges(data: Buffer, starts: Ints, sizes: Ints) -> Buffer:
    return kernel.hashes([data.reshape(-1)], np.zeros(len(starts), np.int64), starts, sizes)
