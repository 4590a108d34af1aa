"""Row digests: XXH3-128 of a row's declared values and shapes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from featcache.format.memory.rows import Array, Ints, Rows, Values, bounds_of, ints_of, one_array, shapes_of
from featcache.format.scalars import is_binary, is_list, is_text
from featcache.format.schema import Schema

RECORD = pa.large_binary()
NOTHING = pa.scalar(b"", RECORD)
NULL = pa.scalar(b"\0", RECORD)


def digests(schema: Schema, parts: Sequence[Rows]) -> pa.Array:
    """The `_digest` of every row of `parts`. Tensors are hashed where they lie."""
    scalars = pa.concat_tables([part.scalars for part in parts])
    fields = []
    for name in schema.columns:
        if name in schema.scalars:
            fields.append(records(one_array(scalars[name])))
            continue
        values = [part.tensors[name] for part in parts]
        hashes = np.frombuffer(b"".join(map(_hashes, values)), np.uint8).reshape(len(scalars), 16)
        present = _present(np.hstack([shapes_of(schema.tensors[name], scalars).view(np.uint8), hashes]))
        valid = np.concatenate([part.valid for part in values])
        fields.append(present if valid.all() else pc.if_else(valid, present, NULL))
    hashed = b"".join(map(xxh3_128_digest, _join(fields).to_numpy(zero_copy_only=False)))
    return pa.Array.from_buffers(pa.binary(16), len(scalars), [None, pa.py_buffer(hashed)])


def _hashes(values: Values) -> bytes:
    matrix = values.matrix()
    rows = values.views() if matrix is None else matrix.view(f"V{matrix.shape[1]}").ravel().tolist()
    return b"".join(map(xxh3_128_digest, rows))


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
    rows = len(values)
    payload = np.ascontiguousarray(values).reshape(rows, values.size // rows).view(np.uint8)
    data = np.ones((rows, 1 + payload.shape[1]), np.uint8)
    data[:, 1:] = payload
    offsets = np.arange(rows + 1) * data.shape[1]
    return pa.Array.from_buffers(RECORD, rows, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _join(fields: Iterable[pa.Array]) -> pa.Array:
    return pc.binary_join_element_wise(*fields, NOTHING)


def record_bytes(columns: Sequence[pa.Array]) -> memoryview:
    """The canonical bytes of all rows, end to end: hashed as a stream, the same wherever batches are cut."""
    joined = _join(map(records, columns))
    size = np.frombuffer(joined.buffers()[1], np.int64, 1, 8 * len(joined))[0]
    return memoryview(joined.buffers()[2])[:size]
