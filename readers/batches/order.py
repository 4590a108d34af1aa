"""Which examples are in which step: a pure function of the layout, the seed and the epoch."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from featcache.format.memory.rows import Flags, Ints, bounds_of, counting
from featcache.readers.batches.segments import Segments
from featcache.readers.permutation import Words, key_of, permute

SHUFFLES = ("none", "blocks", "full")
# Saved positions rest on every number and rule here. Changing one changes the batches that they resume with.
ROWS, BLOCKS, ROTATION, LANES, TURNS = range(5)
"""Each use of the shuffle's random keys has a number, so that no two uses share a key."""
MIXED_BLOCKS = 64
"""A window mixes at least this many blocks."""
WINDOW_BYTES = 128 << 20
SMALLEST_BLOCK_BYTES = 512 << 10
STRANDS = 8
PLACES = np.array([0, 4, 2, 6, 1, 5, 3, 7]) ^ np.arange(STRANDS)[:, None]
"""`PLACES[flip, strand]` is the place in a block of the rows that every eighth step reads, which are a *strand*.

The places are the strands' numbers with their bits reversed, so strands that are 4, then 2 steps apart lie together.
"""
LONGER_BEFORE = (PLACES[:, None, :] < PLACES[:, :, None]) @ np.triu(np.ones((STRANDS, STRANDS), np.int64), 1)
"""`LONGER_BEFORE[flip, strand, n]` counts those of the first n strands, each a row longer, that lie before `strand`."""


Earlier = tuple[tuple[int, int], ...]
"""The other global batches that an epoch has had, each with the step at which it was given up."""


def block_rows(row_bytes: int, global_batch: int) -> int:
    """The rows of a block: as many as let a window fit `WINDOW_BYTES`, unless that would make reads too small."""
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
class RankSteps:
    """One rank's share of some steps. Step i has the examples at `indexes[bounds[i]:bounds[i + 1]]`."""

    indexes: Ints
    bounds: Ints
    repeats: Flags
    """By step: whether the rank had no example of its own, and repeats another's."""


@dataclass(frozen=True)
class Order:
    layout: Segments
    shuffle: str
    keep: bool
    block: int
    seed: int
    epoch: int
    first: int = field(default=0, kw_only=True)
    """The step at which the epoch changed to this global batch. Earlier steps cannot be dealt."""
    taken: Ints | None = field(default=None, kw_only=True)
    """How many of each segment's slots those earlier steps took."""

    def with_batch(self, global_batch: int) -> Order:
        """Without a budget, the segments and their shuffles are the same for any global batch."""
        return replace(self, layout=replace(self.layout, batch=np.full_like(self.layout.batch, global_batch)))

    def after(self, earlier: Earlier) -> Order:
        """The order of what is left, once the epoch has had some steps of other sizes."""
        order = self
        for global_batch, step in earlier:
            order = replace(self, first=step, taken=order.with_batch(global_batch)._taken_by(step))
        return order

    def _taken_by(self, step: int) -> Ints:
        """The slots of each segment that are taken before `step`. A finished stage counts whole, dropped rows too."""
        done = step - self.first
        counts = np.diff(self._steps)
        if self._turns is None:
            counts = np.clip(done - self._steps[:-1], 0, counts)
        else:
            counts = np.bincount(
                np.searchsorted(self._steps, self._turns[:done], "right") - 1, None, len(counts)
            )
        over = self._steps[np.searchsorted(self.layout.stage, self.layout.stage, "right")] <= done
        return np.where(over, self._sizes, np.minimum(self._sizes, self._taken + counts * self.layout.batch))

    @cached_property
    def _taken(self) -> Ints:
        return np.zeros_like(self._sizes) if self.taken is None else self.taken

    @cached_property
    def _sizes(self) -> Ints:
        return np.diff(self.layout.bounds)

    @cached_property
    def _steps(self) -> Ints:
        """The bounds of each segment's steps, were the segments taken one after the other."""
        batch = self.layout.batch
        left = self._sizes - self._taken
        return bounds_of(-(-left // batch) if self.keep else left // batch)

    def __len__(self) -> int:
        return self.first + int(self._steps[-1])

    def steps_through(self, stage: int) -> int:
        """The steps of this stage and of those before it."""
        return self.first + int(self._steps[np.searchsorted(self.layout.stage, stage, "right")])

    def dropped(self) -> int:
        return 0 if self.keep else int(((self._sizes - self._taken) % self.layout.batch).sum())

    def repeated(self, ranks: int) -> int:
        """How many examples fill up short steps. Under a budget for fewer ranks, whole steps can be short too."""
        whole, last = np.divmod(self._sizes - self._taken, self.layout.batch)
        in_whole = whole * np.maximum(ranks - self.layout.batch, 0)
        in_last = np.maximum(ranks - last[last > 0], 0).sum() if self.keep else 0
        return int(in_whole.sum() + in_last)

    def window(self) -> int:
        """For how many steps the same blocks are read."""
        return int(self._window(self.layout.batch, self._sizes)[1].max(initial=1))

    def deal(self, steps: Ints, rank: int, ranks: int) -> RankSteps:
        """A segment's steps take its slots in turn, each rank gets a run of those, and the shuffle fills them."""
        steps = steps - self.first if self._turns is None else self._turns[steps - self.first]
        segments = np.searchsorted(self._steps, steps, "right") - 1
        batch = self.layout.batch[segments]
        first = self._taken[segments] + (steps - self._steps[segments]) * batch
        rows = np.minimum(batch, self._sizes[segments] - first)

        offset, counts, repeats = self._run_of(rows, rank, ranks)
        slots = np.repeat(first + offset, counts) + counting(counts)

        return RankSteps(self._filling(slots, segments, counts), bounds_of(counts), repeats)

    def line(self, slots: Ints) -> Ints:
        """The plan's indexes that fill these slots, which are counted through all segments."""
        segments = np.searchsorted(self.layout.bounds, slots, "right") - 1
        return self._filling(slots - self.layout.bounds[segments], segments, 1)

    def fullest(self, ranks: int) -> int:
        """The most that a batch takes of the budget, on this many ranks."""
        rows = np.minimum(self.layout.batch, self._sizes)
        return int((-(-rows // ranks) * self.layout.longest).max(initial=0))

    @staticmethod
    def _run_of(rows: Ints, rank: int | Ints, ranks: int | Ints) -> tuple[Ints, Ints, Flags]:
        """Where a rank's run of so many rows starts, its length, and whether it only repeats another's row."""
        share, extra = np.divmod(rows, ranks)
        counts = share + (rank < extra)
        repeats = counts == 0
        return np.where(repeats, rank % rows, rank * share + np.minimum(rank, extra)), counts + repeats, repeats

    def _filling(self, slots: Ints, segments: Ints, counts: int | Ints) -> Ints:
        # One segment stands for all slots where it can, so that its key is worked out once.
        segments = segments[:1] if (segments == segments[:1]).all() else np.repeat(segments, counts)
        return self.layout.indexes(self.layout.bounds[segments] + self._shuffled(slots, segments))

    def _first_indexes(self, segments: Ints, within: Ints) -> Ints:
        slots = self._taken[segments] + within * self.layout.batch[segments]
        return self.layout.indexes(self.layout.bounds[segments] + slots)

    @cached_property
    def _turns(self) -> Ints | None:
        """Where a stage has several segments, the order of all steps. Each segment's steps stay in sequence."""
        stage = self.layout.stage
        counts = np.diff(self._steps)
        if not (stage[1:] == stage[:-1]).any():
            return None
        segments = np.repeat(np.arange(len(counts)), counts)
        within = counting(counts)
        if self.shuffle == "none":
            return np.argsort(self._first_indexes(segments, within), kind="stable")
        # Each segment's steps are spread evenly over the stage, at a random point of their own share of it.
        jitter = (self._key(TURNS, segments, within) >> 11) / float(1 << 53)
        return np.lexsort(((within + jitter) / counts[segments], stage[segments]))

    def _key(self, *values: int | Ints) -> Words:
        return key_of(self.seed, self.epoch, *values)

    def _shuffled(self, slots: Ints, segments: Ints) -> Ints:
        """Which member of its segment fills each slot."""
        if self.shuffle == "none" or not len(slots):
            return slots
        if self.shuffle == "full":
            return permute(slots, self._sizes[segments], self._key(ROWS, segments))
        return self._in_shuffled_blocks(self._in_lanes(slots, segments), segments)

    def _in_lanes(self, slots: Ints, segments: Ints) -> Ints:
        """Where each slot reads in the line of shuffled blocks.

        Each place in the global batch is a lane. For a window of steps a lane reads a stretch of that line of its
        own, in a random order, so ranks never read each other's blocks. A short last step reads the line's end.
        """
        batch = self.layout.batch[segments]
        sizes = self._sizes[segments]
        window = self._window(batch, sizes)[1]
        whole_steps = sizes // batch
        step, lane = np.divmod(slots, batch)
        first = step // window * window
        stretch = np.clip(whole_steps - first, 1, window)
        within = _in_strands((step - first) % stretch, stretch, self._key(LANES, segments, first, lane))
        return np.where(step < whole_steps, first * batch + lane * stretch + within, slots)

    def _in_shuffled_blocks(self, places: Ints, segments: Ints) -> Ints:
        """The members at these places of the line: whole blocks in a random order, then what is left over.

        The segment is first rotated by a random amount, so that blocks and leftovers differ between epochs.
        """
        sizes = self._sizes[segments]
        block = self._window(self.layout.batch[segments], sizes)[0]
        blocks = sizes // block
        number, offset = np.divmod(places, block)
        moved = permute(np.minimum(number, blocks - 1), blocks, self._key(BLOCKS, segments))
        rotation = (self._key(ROTATION, segments) >> 1).view(np.int64) % sizes
        members: Ints = (np.where(number < blocks, moved, number) * block + offset + rotation) % sizes
        return members

    def _window(self, batch: Ints, sizes: Ints) -> tuple[Ints, Ints]:
        """The rows of a block and the steps of a window. A small segment gets small blocks."""
        block = np.clip(sizes // (2 * np.maximum(batch, MIXED_BLOCKS)), 1, self.block)
        return block, block * -(-MIXED_BLOCKS // batch)
