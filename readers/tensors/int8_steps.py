"""Runs of steps of int8 tensors: which stored bytes hold them, and their values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from featcache.format.memory.int8 import decode
from featcache.format.memory.numpy_int8 import run_bytes
from featcache.format.memory.rows import Buffer, Ints, bounds_of
from featcache.format.tensor import BLOCK_VALUES, DTYPES, Tensor, line_bytes


@dataclass(frozen=True, slots=True)
class Int8Steps:
    """Run i lies in `sizes[i]` stored bytes, which begin `skips[i]` bytes into its value."""

    skips: Ints
    sizes: Ints
    _dtype: str
    _widths: Ints
    _counts: Ints
    _unwanted: Ints
    """How many numbers come before each run in its first block."""

    @staticmethod
    def of(tensor: Tensor, shapes: Ints, firsts: Ints, steps: Ints) -> Int8Steps:
        """Run i is `steps[i]` steps of the first axis, from `firsts[i]`, of a value of shape `shapes[i]`."""
        if len(tensor.shape) == 1:
            # A step is one number, so a run can begin inside a block. It is read from that block's scale on.
            before = firsts % BLOCK_VALUES
            skips, unwanted = line_bytes(firsts - before), before * (steps > 0)
            widths = counts = unwanted + steps
        else:
            widths, lines, unwanted = shapes[:, -1], shapes[:, 1:-1].prod(axis=1), np.zeros_like(steps)
            skips, counts = firsts * lines * line_bytes(widths), steps * lines * widths
        return Int8Steps(skips, run_bytes(widths, counts), tensor.dtype, widths, counts, unwanted)

    def decoded(self, stored: Buffer) -> tuple[Buffer, Ints, Ints]:
        """From the runs' stored bytes, end to end: bytes of the declared dtype, and each run's start and size."""
        flat = decode(stored, self._widths, self._counts, DTYPES[self._dtype])
        starts, counts = bounds_of(self._counts)[:-1] + self._unwanted, self._counts - self._unwanted
        return flat.view(np.uint8), starts * flat.itemsize, counts * flat.itemsize
