"""Keyed permutations that are computed for any few indexes, never stored. SPEC.md defines them."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from featcache.format.memory import kernel
from featcache.format.memory.rows import Ints

Words = npt.NDArray[np.uint64]
GOLDEN = 0x9E3779B97F4A7C15
FIRST = 0xBF58476D1CE4E5B9
SECOND = 0x94D049BB133111EB
ROUNDS = 8


def key_of(*values: int | npt.NDArray[Any]) -> Words:
    """One 64-bit key from several numbers, of which any may be an array."""
    key = np.zeros(1, np.uint64)
    for value in values:
        key = (key + GOLDEN) ^ np.asarray(value).astype(np.uint64)
        key = (key ^ (key >> 30)) * FIRST
        key = (key ^ (key >> 27)) * SECOND
        key ^= key >> 31
    return key


def permute(index: Ints, size: int | Ints, key: Words) -> Ints:
    """Where each index below `size` goes. `size` and `key` are one for all, or one for each index.

    A Feistel network permutes a rectangle just large enough; what lands outside `size` goes round again.
    """
    sizes = np.atleast_1d(size).astype(np.uint64)
    width = np.sqrt(sizes - 1).astype(np.uint64) + 1
    if kernel.compiled and len(sizes) == len(key) == 1 and len(index):
        places = np.empty(len(index), np.int64)
        kernel.compiled.permute(
            places, np.ascontiguousarray(index, np.int64), int(sizes[0]), int(width[0]), int(key[0])
        )
        return places
    height = (sizes + width - 1) // width
    result = _once(index.astype(np.uint64), width, height, key)
    outside = np.flatnonzero(result >= sizes)
    while len(outside):
        *own, limit = (part if len(part) == 1 else part[outside] for part in (width, height, key, sizes))
        result[outside] = again = _once(result[outside], *own)
        outside = outside[again >= limit]
    return result.view(np.int64)


def _once(values: Words, width: Words, height: Words, key: Words) -> Words:
    high = values // width
    low = values - high * width
    for number in range(ROUNDS):
        target, source, modulus = (low, high, width) if number % 2 == 0 else (high, low, height)
        mixed = source + (key + (number * GOLDEN & (1 << 64) - 1))
        mixed *= FIRST
        mixed ^= mixed >> 32
        mixed *= SECOND
        mixed >>= 32
        mixed *= modulus
        mixed >>= 32
        target += mixed
        # Unsigned, so the difference is the smaller only where the sum has passed the modulus.
        np.minimum(target, target - modulus, out=target)
    return high * width + low
