"""Which examples are in which step: a pure function of the layout, the seed and the epoch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from featcache.format.rows import Flags, Ints, bounds_of, counting
from featcache.readers.layout import Layout
from featcache.readers.permutation import Words, key_of, permute

SHUFFLES = ("none", "blocks", "full")
ROWS, BLOCKS, ROTATION, LANES, TURNS = range(5)
MIXED_BLOCKS = 64
"""A window mixes at least this many blocks."""
WINDOW_BYTES = 128 << 20
SMALLEST_BLOCK_BYTES = 512 << 10
STRANDS = 8
PLACES = np.array([0, 4, 2, 6, 1, 5, 3, 7]) ^ np.arange(STRANDS)[:, None]
"""By flip and strand: with its bits reversed, a strand lies next to those that are 4, then 2 steps away."""
LONGER_BEFORE = (PLACES[:, None, :] < PLACES[:, :, None]) @ np.triu(np.ones((STRANDS, STRANDS), np.int64), 1)
"""By flip, strand and n: how many of the first n strands, which have one more row, lie before it."""


def block_rows(row_bytes: int, global_batch: int) -> int:
    return max(1, max(SMALLEST_BLOCK_BYTES, WINDOW_BYTES // max(MIXED_BLOCKS, global_batch)) // row_bytes)


def _in_strands(steps: Ints, lengths: Ints, keys: Words) -> Ints:
    """A keyed permutation under which every second, fourth or eighth step falls in one stretch.

    Loader workers take steps in turn, so 2, 4 or 8 of them each read a stretch of a block, and not all of it.
    """
    turn, strand = np.divmod(steps, STRANDS)
    rows, longer = np.divmod(lengths, STRANDS)
    flip = (keys % STRANDS).view(np.int64)
    start = PLACES[flip, strand] * rows + LONGER_BEFORE[flip, strand, longer]
    within: Ints = start + permute(turn, rows + (strand < longer), key_of(keys.view(np.int64), strand))
    return within


@dataclass(frozen=True, slots=True)
class Dealt:
    """One rank's share of some steps. Step i has `positions[bounds[i]:bounds[i + 1]]`."""

    positions: Ints
    bounds: Ints
    repeats: Flags
    """By step: whether the rank had no example of its own, and repeats another's."""


@dataclass(frozen=True)
class Order:
    layout: Layout
    shuffle: str
    keep: bool
    block: int
    seed: int
    epoch: int

    @cached_property
    def _sizes(self) -> Ints:
        return np.diff(self.layout.bounds)

    @cached_property
    def _steps(self) -> Ints:
        """The bounds of each segment's steps, were the segments taken one after the other."""
        batch = self.layout.batch
        return bounds_of((self._sizes + (batch - 1) * self.keep) // batch)

    def __len__(self) -> int:
        return int(self._steps[-1])

    def dropped(self) -> int:
        return 0 if self.keep else int((self._sizes % self.layout.batch).sum())

    def repeated(self, ranks: int) -> int:
        last = self._sizes % self.layout.batch if self.keep else np.zeros(1, np.int64)
        return int(np.maximum(ranks - last[last > 0], 0).sum())

    def window(self) -> int:
        """For how many steps the same blocks are read."""
        return int(self._window(self.layout.batch, self._sizes)[1].max(initial=1))

    def deal(self, steps: Ints, rank: int, ranks: int) -> Dealt:
        steps = steps if self._turns is None else self._turns[steps]
        segments = np.searchsorted(self._steps, steps, "right") - 1
        batch = self.layout.batch[segments]
        first = (steps - self._steps[segments]) * batch
        rows = np.minimum(batch, self._sizes[segments] - first)
        share, extra = np.divmod(rows, ranks)
        counts = share + (rank < extra)
        repeats = counts == 0
        first += np.where(repeats, rank % rows, rank * share + np.minimum(rank, extra))
        counts += repeats
        slots = np.repeat(first, counts) + counting(counts)
        segments = segments[:1] if (segments == segments[:1]).all() else np.repeat(segments, counts)
        index = self.layout.bounds[segments] + self._shuffled(slots, segments)
        return Dealt(self.layout.positions(index), bounds_of(counts), repeats)

    @cached_property
    def _turns(self) -> Ints | None:
        """Where a stage has several segments, the order of all steps. Each segment's stay in sequence."""
        stage, counts = self.layout.stage, np.diff(self._steps)
        if not (stage[1:] == stage[:-1]).any():
            return None
        segments, within = np.repeat(np.arange(len(counts)), counts), counting(counts)
        if self.shuffle == "none":
            first = self.layout.bounds[segments] + within * self.layout.batch[segments]
            return np.argsort(self.layout.positions(first), kind="stable")
        jitter = (self._key(TURNS, segments, within) >> 11) / float(1 << 53)
        return np.lexsort(((within + jitter) / counts[segments], stage[segments]))

    def _key(self, *values: int | Ints) -> Words:
        return key_of(self.seed, self.epoch, *values)

    def _shuffled(self, slots: Ints, segments: Ints) -> Ints:
        sizes = self._sizes[segments]
        if self.shuffle == "none" or not len(slots):
            return slots
        if self.shuffle == "full":
            return permute(slots, sizes, self._key(ROWS, segments))
        # The segment is cut into blocks, in a random order. Each place in the global batch is a lane that reads
        # blocks of its own for a window of steps, so ranks never read each other's.
        batch = self.layout.batch[segments]
        block, window = self._window(batch, sizes)
        step, lane = np.divmod(slots, batch)
        first = step // window * window
        length = np.clip(sizes // batch - first, 1, window)
        within = _in_strands((step - first) % length, length, self._key(LANES, segments, first, lane))
        place = np.where(step < sizes // batch, first * batch + lane * length + within, slots)
        blocks = sizes // block
        number, offset = np.divmod(place, block)
        moved = permute(np.minimum(number, blocks - 1), blocks, self._key(BLOCKS, segments))
        rotation = (self._key(ROTATION, segments) >> 1).view(np.int64) % sizes
        rows: Ints = (np.where(number < blocks, moved, number) * block + offset + rotation) % sizes
        return rows

    def _window(self, batch: Ints, sizes: Ints) -> tuple[Ints, Ints]:
        """The rows of a block and the steps of a window. A small segment gets small blocks."""
        block = np.clip(sizes // (2 * np.maximum(batch, MIXED_BLOCKS)), 1, self.block)
        return block, block * -(-MIXED_BLOCKS // batch)
