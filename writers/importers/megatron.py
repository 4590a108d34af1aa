"""Megatron's indexed datasets: tokens end to end in a .bin file, and their sequences in an .idx file."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError, SchemaError
from featcache.format.memory.rows import Array, bounds_of
from featcache.writers.importers.interface import BATCH_BYTES, BATCH_ROWS, Format, Request, SourceBatch
from featcache.writers.importers.npy import RAW_REMEDY, check_size, fill
from featcache.writers.tables.inputs import Input, beside

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


def partner(file: Input) -> Input:
    """The .bin of an .idx, or the .idx of a .bin."""
    base = file.base[:-4] + (".bin" if file.base.lower().endswith(".idx") else ".idx")
    try:
        return beside(file, base)
    except FileNotFoundError:
        raise CacheError(
            f"{file.location} needs {base} beside it. Put both files in one folder. {RAW_REMEDY}"
        ) from None


def _part(file: IO[bytes], offset: int, dtype: Any, start: int, stop: int) -> Array:
    file.seek(offset + start * np.dtype(dtype).itemsize)
    return fill(file, np.empty(stop - start, dtype))


def _read(source: Input, request: Request) -> Iterator[SourceBatch]:
    tokens = partner(source)
    with source.open() as index, tokens.open() as data:
        magic, version, code, rows, marks = _HEADER.unpack(index.read(_HEADER.size).ljust(_HEADER.size))
        if magic != MAGIC or version != 1 or code not in _DTYPES:
            raise SchemaError(
                f"{source.location} is not a Megatron index of version 1. If it is an array of offsets, import "
                f'{tokens.base} with its dtype and those offsets: dtype="uint16", offsets=".idx". {RAW_REMEDY}'
            )
        dtype = np.dtype(_DTYPES[code])
        at_offsets = _HEADER.size + 4 * rows
        at_documents = _HEADER.size + 12 * rows
        at_modes = at_documents + 8 * marks
        if source.size not in (at_modes, at_modes + rows):
            raise ValueError(f"it has {source.size:,} bytes, but its header describes {at_modes:,}")
        documents = _part(index, at_documents, "<i8", 0, marks)
        if (np.diff(documents) < 0).any() or (marks and not 0 == documents[0] <= documents[-1] <= rows):
            raise ValueError("its document boundaries are out of order")
        start = end = 0
        while start < rows:
            lengths = _part(index, _HEADER.size, "<i4", start, min(rows, start + BATCH_ROWS))
            bounds = bounds_of(lengths)
            taken = max(1, int(np.searchsorted(bounds[1:], BATCH_BYTES // dtype.itemsize)))
            stop = start + taken
            bounds = bounds[: taken + 1]
            offsets = _part(index, at_offsets, "<i8", start, stop)
            if (lengths < 0).any() or (offsets != end + bounds[:-1] * dtype.itemsize).any():
                raise ValueError("its sequences do not follow one another")
            size = int(bounds[-1]) * dtype.itemsize
            check_size(size, f"Sequence {start:,} of {tokens.location}")
            if end + size > tokens.size:
                raise ValueError(f"{tokens.base} is cut short: it has only {tokens.size:,} bytes")
            if not request.skips(start, taken):
                total = int(bounds[-1])
                values = np.empty(total, dtype) if request.wanted is None else _part(data, end, dtype, 0, total)
                fields = {
                    "document": np.searchsorted(documents[1:], np.arange(start, stop), "right"),
                    "tokens": pa.LargeListArray.from_arrays(bounds, values),
                }
                if source.size > at_modes:
                    fields["mode"] = _part(index, at_modes, "i1", start, stop)
                yield SourceBatch(start, taken, fields)
            start = stop
            end = end + size
        if end != tokens.size:
            raise ValueError(f"it describes {end:,} of the {tokens.size:,} bytes of {tokens.base}")


MEGATRON = Format((".idx",), _read, companions=lambda file: [partner(file)])
