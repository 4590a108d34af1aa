"""The int8 encoding: a byte for each value, and a bfloat16 scale for each block of 32 along the last axis.

A *line* is one stretch of the last axis. It is stored as blocks, each a scale and then up to 32 signed bytes.
The functions here take *runs* of whole lines: run i has `counts[i]` values, in lines of `widths[i]`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from featcache.format.memory import kernel, numpy_int8
from featcache.format.memory.numpy_int8 import run_bytes
from featcache.format.memory.rows import Array, Buffer, Flags, Ints, Values
from featcache.format.tensor import DTYPES, INT8_DTYPES, Tensor


def encoded(flat: Array, shapes: Ints, valid: Flags) -> Values:
    """The stored form of finite values that lie end to end in `flat`."""
    widths = shapes[:, -1]
    counts = shapes.prod(axis=1) * valid
    return Values.packed(encode(flat, widths, counts), run_bytes(widths, counts), valid)


def numbers_of(tensor: Tensor, values: Values, shapes: Ints) -> Array:
    """The numbers of stored values of any encoding, end to end in the declared dtype. It may be a view."""
    runs = values.runs()
    dtype = DTYPES[tensor.dtype]
    data = runs[0] if len(runs) == 1 else np.concatenate(runs)
    if tensor.encoding != "int8":
        return data.view(dtype)
    return decode(data, shapes[:, -1], shapes.prod(axis=1) * values.valid, dtype)


def encode(flat: Array, widths: Ints, counts: Ints) -> Buffer:
    if kernel.compiled is None:
        return numpy_int8.encode(flat, widths, counts)
    data = np.empty(int(run_bytes(widths, counts).sum()), np.uint8)
    _recode(flat, data, widths, counts, decoding=False)
    return data


def decode(data: Buffer, widths: Ints, counts: Ints, dtype: np.dtype[Any]) -> Array:
    if kernel.compiled is None:
        return numpy_int8.decode(data, widths, counts, dtype)
    flat = np.empty(int(counts.sum()), dtype)
    _recode(flat, data, widths, counts, decoding=True)
    return flat


def _recode(flat: Array, data: Buffer, widths: Ints, counts: Ints, *, decoding: bool) -> None:
    runs = np.stack([counts // np.maximum(widths, 1), widths], axis=1, dtype=np.int64)
    out, given = (flat.view(np.uint8), data) if decoding else (data, flat.view(np.uint8))
    kernel.compiled.recode_int8(out, given, runs, INT8_DTYPES.index(flat.dtype.name), decoding)
