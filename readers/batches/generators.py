"""The random generators that a transform gets, made many at a time.

Each gives the numbers of `np.random.default_rng(entropy_of(seed, epoch, index))`. That call takes longer than most
transforms, nearly all of it in `SeedSequence`, whose hash is therefore worked out here for all indexes at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from featcache.format.memory.rows import Array, Ints

POOL_WORDS = 4
MIX_LEFT = 0xCA01F9DD
MIX_RIGHT = 0x4973F715
# Word i of a hash is combined with the i-th of these, and multiplied by the next.
INTO_POOL = np.array([0x43B0D7E5 * 0x931E8875**n % (1 << 32) for n in range(25)], np.uint32)
OUT_OF_POOL = np.array([0x8B51F9DD * 0x58F38DED**n % (1 << 32) for n in range(9)], np.uint32)


def entropy_of(*numbers: int) -> Array:
    """Two words each, so that no two different triples run together into the same entropy."""
    return np.array(numbers, "<u8").view("<u4")


def generators(seed: int, epoch: int, indexes: Ints) -> Iterator[np.random.Generator]:
    # The seed and the epoch fill the pool, which takes 16 hashes. The index's two words are then mixed into it.
    pool = np.random.SeedSequence(entropy_of(seed, epoch)).pool
    words = indexes.astype("<u8").view("<u4").reshape(-1, 2)
    for word, first in (0, 16), (1, 20):
        hashed = _hashed(words[:, word, None], INTO_POOL[first : first + POOL_WORDS + 1])
        pool = _folded(pool * np.uint32(MIX_LEFT) - hashed * np.uint32(MIX_RIGHT))
    states = _hashed(np.tile(pool, 2), OUT_OF_POOL).astype("<u4").view("<u8").astype(np.uint64)
    for index, state in zip(indexes.tolist(), states, strict=True):
        yield np.random.Generator(np.random.PCG64(_Seed((seed, epoch, index), state)))  # type: ignore[arg-type]


def _hashed(words: Array, constants: Array) -> Array:
    return _folded((words ^ constants[:-1]) * constants[1:])


def _folded(words: Array) -> Array:
    folded: Array = words ^ (words >> 16)
    return folded


class _Seed(ISpawnableSeedSequence):
    """A `SeedSequence` that knows the state of its PCG64 already."""

    def __init__(self, numbers: tuple[int, int, int], state: Array) -> None:
        self._numbers = numbers
        self._state = state

    @cached_property
    def _whole(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(entropy_of(*self._numbers))

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        if n_words == POOL_WORDS and dtype is np.uint64:
            return self._state
        return self._whole.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> list[Any]:
        return self._whole.spawn(n_children)
