"""The order under a flat budget: an epoch's shuffled examples are packed into bins, one for each rank and step."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Array, Ints, bounds_of, counting
from featcache.readers.batches.best_fit import WINDOW, bins_of
from featcache.readers.batches.columns import compact, counted_indexes, pieces_of_range, sizes_of, viewed
from featcache.readers.batches.order import Order, RankSteps

FULL_SHARE = 0.98
"""A segment's last step is short, and so may be dropped, unless its last bin is filled this far."""
LINE_ROWS = 16_384
"""A shuffle is worked out for so many slots at once, which stay in the CPU's cache."""


@dataclass(frozen=True, slots=True)
class Bins:
    """Bin i has the `members` from `starts[i]` to `starts[i + 1]`. Segment s has the bins from `firsts[s]` on."""

    members: MappedTable
    starts: MappedTable
    firsts: Ints
    steps: Ints
    """How many steps each segment has."""
    ranks: int
    """How many bins make a step."""
    capped: bool
    """Whether `batch_size` limits a bin."""

    @staticmethod
    def of(order: Order, ranks: int, global_batch: int | None) -> Bins:
        layout = order.layout
        total = int(layout.bounds[-1])
        most = global_batch // ranks if global_batch else total + 1
        line = np.empty(total, np.min_scalar_type(total))
        for piece in pieces_of_range(total, LINE_ROWS):
            line[piece] = order.line(np.arange(piece.start, piece.stop))
        lengths = _lengths(order)[line]
        window = 0 if order.shuffle == "none" else WINDOW
        sizes = []
        steps = []
        for start, stop in itertools.pairwise(layout.bounds.tolist()):
            found = bins_of(lengths[start:stop], layout.room, most, window)
            bins = int(found.max()) + 1
            last = lengths[start:stop][found == bins - 1]
            full = len(last) == most or last.sum() >= FULL_SHARE * layout.room
            full_bins = bins if full else bins - 1
            steps.append(-(-bins // ranks) if order.keep else full_bins // ranks)
            if order.shuffle == "blocks":
                found = _a_stretch_for_each_rank(bins, ranks)[found]
            sizes.append(sizes_of(found))
            line[start:stop] = counted_indexes(found, line[start:stop])
            del found
        starts = MappedTable.of_arrays(start=bounds_of(np.concatenate(sizes)))
        firsts = bounds_of([len(own) for own in sizes])
        members = MappedTable.of_arrays(index=line)
        return Bins(members, starts, firsts, np.array(steps), ranks, global_batch is not None)

    def indexes(self, slots: Ints) -> Ints:
        return viewed(self.members)[slots].astype(np.int64)


@dataclass(frozen=True)
class BinOrder(Order):
    bins: Bins

    @cached_property
    def _steps(self) -> Ints:
        return bounds_of(self.bins.steps)

    def dropped(self) -> int:
        bins = self.bins
        starts = viewed(bins.starts)
        used = np.minimum(bins.firsts[:-1] + bins.steps * bins.ranks, bins.firsts[1:])
        return int((starts[bins.firsts[1:]] - starts[used]).sum())

    def repeated(self, ranks: int) -> int:
        # With no more ranks than it was packed for, only a segment's last step can lack bins.
        steps = np.arange(len(self)) if ranks > self.bins.ranks else self._steps[1:][self.bins.steps > 0] - 1
        return sum(int(self._share(steps, rank, ranks)[2].sum()) for rank in range(ranks))

    def fullest(self, ranks: int) -> int:
        ends = bounds_of(_lengths(self)[viewed(self.bins.members)])
        shares = (self._share(np.arange(len(self)), rank, ranks) for rank in range(ranks))
        return max(int((ends[first + counts] - ends[first]).max(initial=0)) for first, counts, _ in shares)

    def deal(self, steps: Ints, rank: int, ranks: int) -> RankSteps:
        first, counts, repeats = self._share(steps if self._turns is None else self._turns[steps], rank, ranks)
        return RankSteps(
            self.bins.indexes(np.repeat(first, counts) + counting(counts)), bounds_of(counts), repeats
        )

    def _share(self, steps: Ints, rank: int, ranks: int) -> tuple[Ints, Ints, Array]:
        """Where a rank's examples start, how many they are, and whether they only repeat another's.

        A rank takes whole bins. In a step with fewer bins than ranks, neighbouring ranks divide one. Where bins
        do not go evenly into ranks, that could exceed `batch_size`, so the step's examples are then divided by count.
        """
        starts = viewed(self.bins.starts)
        segments = np.searchsorted(self._steps, steps, "right") - 1
        first = self.bins.firsts[segments] + (steps - self._steps[segments]) * self.bins.ranks
        bins = np.minimum(self.bins.ranks, self.bins.firsts[segments + 1] - first)
        if self.bins.capped and ranks % self.bins.ranks and self.bins.ranks % ranks:
            offset, counts, repeats = self._run_of(starts[first + bins] - starts[first], rank, ranks)
            return starts[first] + offset, counts, repeats
        own = rank * bins // ranks
        start = starts[first + own]
        rows = starts[first + np.maximum((rank + 1) * bins // ranks, own + 1)] - start
        leader = np.where(bins < ranks, -(-own * ranks // bins), rank)
        sharing = np.where(bins < ranks, -(-(own + 1) * ranks // bins) - leader, 1)
        offset, counts, repeats = self._run_of(rows, rank - leader, sharing)
        return start + offset, counts, repeats

    def _first_indexes(self, segments: Ints, within: Ints) -> Ints:
        return self.bins.indexes(
            viewed(self.bins.starts)[self.bins.firsts[segments] + within * self.bins.ranks]
        )


def _a_stretch_for_each_rank(bins: int, ranks: int) -> Array:
    """New numbers for bins, under which each rank reads its own part of the line, and so its own blocks."""
    numbers = np.arange(bins)
    steps = (bins - 1) // ranks
    numbers[: steps * ranks] = numbers[: steps * ranks].reshape(steps, ranks).T.ravel()
    return compact(numbers)


def _lengths(order: Order) -> Array:
    assert order.layout.lengths is not None
    return viewed(order.layout.lengths)
