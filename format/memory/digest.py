"""Row digests, which are the XXH3-128 of a row's declared values and shapes, and the same hash of JSON values."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from featcache.format.memory import kernel
from featcache.format.memory.rows import (
    Array,
    Buffer,
    Flags,
    Ints,
    Rows,
    Values,
    bounds_of,
    ints_of,
    one_array,
    shapes_of,
)
from featcache.format.scalars import is_binary, is_list, is_text
from featcache.format.schema import Schema

RECORD = pa.large_binary()
# Not by `pa.scalar`, which imports pandas.
NOTHING, NULL = pa.Array.from_buffers(RECORD, 2, [None, pa.py_buffer(np.array([0, 0, 1])), pa.py_buffer(b"\0")])


def digests(schema: Schema, parts: Sequence[Rows]) -> pa.Array:
    """The `_digest` of every row of `parts`. Tensors are hashed where they lie."""
    tensors = {name: _hashed([part.tensors[name] for part in parts]) for name in schema.tensors}
    return digests_of_hashed(schema, pa.concat_tables([part.scalars for part in parts]), tensors)


def digests_of_hashed(
    schema: Schema, scalars: pa.Table, tensors: Mapping[str, tuple[Buffer, Flags]]
) -> pa.Array:
    """`digests`, given for each tensor the hashes of its values and which values are not null."""
    fields: list[pa.Array | list[Array]] = []
    for name in schema.columns:
        if name in schema.tensors:
            hashes, valid = tensors[name]
            payload = [shapes_of(schema.tensors[name], scalars).view(np.uint8), hashes]
            fields.append(payload if valid.all() else pc.if_else(valid, _present(np.hstack(payload)), NULL))
        else:
            array = one_array(scalars[name])
            plain = len(array) and pa.types.is_primitive(array.type) and not array.null_count
            fields.append([fixed_bytes_of(array)] if plain else records(array))
    # Neighbours of a fixed width are laid side by side, which is several times quicker than joining them.
    joined: list[pa.Array] = []
    for fixed, group in itertools.groupby(fields, lambda field: isinstance(field, list)):
        some = list(group)
        joined += [_fixed_records(some)] if fixed else some
    rows = _join(joined) if len(joined) > 1 else joined[0]
    edges = np.frombuffer(rows.buffers()[1], np.int64, len(rows) + 1, 8 * rows.offset)
    hashed = kernel.hashes([rows.buffers()[2]], np.zeros(len(rows), np.int64), edges[:-1], np.diff(edges))
    return pa.Array.from_buffers(pa.binary(16), len(rows), [None, pa.py_buffer(hashed)])


def _hashed(parts: Sequence[Values]) -> tuple[Buffer, Flags]:
    which = np.repeat(np.arange(len(parts)), [len(part.sizes) for part in parts])
    starts, sizes, valid = (
        np.concatenate([getattr(one, name) for one in parts]) for name in ("starts", "sizes", "valid")
    )
    return kernel.hashes([part.data for part in parts], which, starts, sizes), valid


def records(array: pa.Array) -> pa.Array:
    """Each value's canonical bytes, which do not depend on how Arrow happens to hold it."""
    kind = array.type
    if not len(array) or pa.types.is_null(kind):
        return pa.repeat(NULL, len(array))
    if is_text(kind) or is_binary(kind):
        data = array.cast(RECORD).fill_null(NOTHING)
        present = _join([_present(ints_of(pc.binary_length(data))), data])
    elif is_list(kind):
        lengths = ints_of(pc.list_value_length(array))
        items = pa.LargeListArray.from_arrays(bounds_of(lengths), records(array.flatten()))
        present = _join([_present(lengths), pc.binary_join(items, NOTHING)])
    elif pa.types.is_struct(kind):
        present = _join([_present(np.empty((len(array), 0), np.uint8)), *map(records, array.flatten())])
    else:
        present = _present(fixed_bytes_of(array))
    return pc.if_else(array.is_valid(), present, NULL) if array.null_count else present


def fixed_bytes_of(array: pa.Array) -> Array:
    """A fixed-width array as a matrix of bytes, one row per value. A null's bytes are arbitrary."""
    array = array.cast(pa.uint8()) if pa.types.is_boolean(array.type) else array
    width = array.type.byte_width
    data = np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)
    return data.reshape(len(array), width)


def _present(values: Array | Ints) -> pa.Array:
    """The byte 1, then the bytes of each row of `values`."""
    return _fixed_records(
        [[np.ascontiguousarray(values).reshape(len(values), values.size // len(values)).view(np.uint8)]]
    )


def _fixed_records(fields: Sequence[Sequence[Array]]) -> pa.Array:
    """For each field the byte 1, then a row of each of its matrices of bytes."""
    parts: list[Array | bytes] = []
    for field in fields:
        parts += [b"\1", *field]
    data = side_by_side(parts, len(fields[0][0]))
    offsets = np.arange(len(data) + 1) * data.shape[1]
    return pa.Array.from_buffers(RECORD, len(data), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def side_by_side(parts: Sequence[Buffer | bytes], rows: int) -> Buffer:
    """One matrix of bytes from several, and from constants that every row gets."""
    matrices = [np.frombuffer(part, np.uint8) if isinstance(part, bytes) else part for part in parts]
    joined = np.empty((rows, sum(matrix.shape[-1] for matrix in matrices)), np.uint8)
    start = 0
    for matrix in matrices:
        # NumPy copies a row as one value several times sooner than as its bytes.
        if width := matrix.shape[-1]:
            joined[:, start : start + width].view(f"V{width}")[:] = matrix.view(f"V{width}")
        start += width
    return joined


def _join(fields: Iterable[pa.Array]) -> pa.Array:
    return pc.binary_join_element_wise(*fields, NOTHING)


def record_bytes(columns: Sequence[pa.Array]) -> memoryview:
    """The canonical bytes of all rows, end to end: hashed as a stream, the same wherever batches are cut."""
    joined = _join(map(records, columns))
    size = np.frombuffer(joined.buffers()[1], np.int64, 1, 8 * len(joined))[0]
    return memoryview(joined.buffers()[2])[:size]


def hashed(*values: Any) -> str:
    """A name for some JSON values. Stored fingerprints rest on it, so it can never change."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())
