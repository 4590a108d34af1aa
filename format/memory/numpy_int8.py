"""The int8 encoding in NumPy. int8.py describes it, and kernel/int8.c gives the same bits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from featcache.format.memory.rows import Array, Buffer, Ints, bounds_of
from featcache.format.tensor import BLOCK_VALUES, SCALE_BYTES, line_bytes

BLOCK_BYTES = SCALE_BYTES + BLOCK_VALUES
LEAST_SCALE = 0x0100
"""The bits of 2^-125. Subnormal float32 numbers then round to 0 and never come out, so the result is the same
whether or not a library has set the processor to flush them."""
GREATEST_SCALE = {"float32": 0x7C01, "bfloat16": 0x7C00, "float16": 0x4400}
"""The bits of the greatest scale of which 127 times is finite in each dtype."""
PIECE_BLOCKS = 4096


def run_bytes(widths: Ints, counts: Ints) -> Ints:
    """The bytes stored for each run."""
    sizes: Ints = counts // np.maximum(widths, 1) * line_bytes(widths)
    return sizes


def encode(flat: Array, widths: Ints, counts: Ints) -> Buffer:
    data = np.empty(int(run_bytes(widths, counts).sum()), np.uint8)
    for numbers, stored, lengths in _pieces(flat, data, widths, counts):
        blocks = _spread(numbers, lengths, BLOCK_VALUES).astype(np.float32)
        bits = (np.abs(blocks).max(axis=1) / np.float32(127)).view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        scales = nearest.clip(LEAST_SCALE, GREATEST_SCALE[flat.dtype.name]).astype("<u2")[:, None]
        out = np.empty((len(blocks), BLOCK_BYTES), np.uint8)
        out[:, :SCALE_BYTES] = scales.view(np.uint8)
        with np.errstate(under="ignore"):
            out[:, SCALE_BYTES:].view(np.int8)[:] = np.rint(blocks / _as_float32(scales)).clip(-127, 127)
        stored[:] = _packed(out, lengths + SCALE_BYTES)
    return data


def decode(data: Buffer, widths: Ints, counts: Ints, dtype: np.dtype[Any]) -> Array:
    flat = np.empty(int(counts.sum()), dtype)
    for numbers, stored, lengths in _pieces(flat, data, widths, counts):
        blocks = _spread(stored, lengths + SCALE_BYTES, BLOCK_BYTES)
        # 8 bits of scale and 7 of value make an exact float32, so the only rounding is the one to `dtype`.
        with np.errstate(all="ignore"):
            products = blocks[:, SCALE_BYTES:].view(np.int8) * _as_float32(blocks[:, :SCALE_BYTES].view("<u2"))
            numbers[:] = _packed(products, lengths)
    return flat


def _as_float32(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _pieces(flat: Array, data: Buffer, widths: Ints, counts: Ints) -> Iterator[tuple[Array, Buffer, Ints]]:
    """A few blocks at a time: their numbers, their stored bytes, and how many values each has."""
    line_widths = np.repeat(widths, counts // np.maximum(widths, 1))
    ends = bounds_of(-(-line_widths // BLOCK_VALUES))
    lengths = np.full(ends[-1], BLOCK_VALUES)
    lengths[ends[1:] - 1] = (line_widths - 1) % BLOCK_VALUES + 1
    start = 0
    for first in range(0, len(lengths), PIECE_BLOCKS):
        some = lengths[first : first + PIECE_BLOCKS]
        stop = start + int(some.sum())
        yield (
            flat[start:stop],
            data[start + first * SCALE_BYTES : stop + (first + len(some)) * SCALE_BYTES],
            some,
        )
        start = stop


def _spread(flat: Array, lengths: Ints, width: int) -> Array:
    """One row for each length, filled up with zeros."""
    if len(flat) == len(lengths) * width:
        return flat.reshape(-1, width)
    rows = np.zeros((len(lengths), width), flat.dtype)
    rows[np.arange(width) < lengths[:, None]] = flat
    return rows


def _packed(rows: Array, lengths: Ints) -> Array:
    """The inverse of `_spread`."""
    width = rows.shape[1]
    packed: Array = rows.reshape(-1) if lengths.min() == width else rows[np.arange(width) < lengths[:, None]]
    return packed
