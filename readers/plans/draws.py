"""Which examples a mixture draws from each of its plans, and when."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import xxhash

from featcache.format.manifests.plan_file import MixProgress
from featcache.format.memory.rows import Array, Ints
from featcache.readers.permutation import key_of, permute

MOST_AT_ONCE = 65_536


@dataclass(frozen=True, slots=True)
class Share:
    """The first `count` draws from a plan, whose sizes add up to `size`."""

    count: int
    size: float


@dataclass(frozen=True, slots=True)
class Draws:
    """The endless line of one plan's examples, from where an earlier mixture stopped."""

    name: str
    length: int
    start: MixProgress
    sizes: Array | None
    """The size of each example of the plan. None where each example counts as 1."""

    def mean(self) -> float:
        return 1 if self.sizes is None or not self.length else float(self.sizes.mean())

    def pieces(self, at_once: int) -> Iterator[tuple[Ints, Array]]:
        """Indexes, and the running total of sizes before each of them and after the last."""
        first = self.start.rows
        total = 0.0
        while True:
            # Each lap through a plan has an order of its own, and so has each name.
            lap, index = np.divmod(np.arange(first, first := first + at_once), self.length)
            key = key_of(self.start.seed, xxhash.xxh3_64_intdigest(self.name.encode()), lap)
            indexes = permute(index, self.length, key)
            sizes = np.ones(at_once) if self.sizes is None else self.sizes[indexes]
            totals = np.cumsum(np.append(total, sizes))
            yield indexes, totals
            total = totals[-1]

    def around(self, size: Fraction) -> tuple[Share, Share]:
        """The most draws that stay within `size`, and one more."""
        if self.sizes is None:
            return Share(int(size), int(size)), Share(int(size) + 1, int(size) + 1)
        count = 0
        pieces = self.pieces(min(MOST_AT_ONCE, 16 + int(size / self.mean())))
        while (totals := next(pieces)[1])[-1] <= float(size):
            count += len(totals) - 1
        within = int(np.searchsorted(totals, float(size), "right")) - 1
        return Share(count + within, totals[within]), Share(count + within + 1, totals[within + 1])

    def by_interval(self, share: Share, intervals: int) -> Iterator[tuple[Ints, Array]]:
        """For each of some equal parts of the time from 0 to 1, the indexes that are due in it, and when.

        A draw is due when the middle of its size is reached, so the plans keep their shares all along the way.
        """
        indexes = np.empty(0, np.int64)
        times = np.empty(0)
        left = share.count
        pieces = self.pieces(min(MOST_AT_ONCE, 1 + share.count // intervals))
        for end in [*(np.arange(1, intervals) / intervals), np.inf]:
            while left and not (len(times) and times[-1] >= end):
                more, totals = next(pieces)
                due = (totals[:-1] + totals[1:]) / 2 / (share.size or 1)
                indexes = np.append(indexes, more[:left])
                times = np.append(times, due[:left])
                left -= min(left, len(more))
            cut = np.searchsorted(times, end)
            yield indexes[:cut], times[:cut]
            indexes = indexes[cut:]
            times = times[cut:]


def shares_of(lines: Sequence[Draws], weights: Sequence[Fraction], total: Fraction) -> list[Share]:
    """Each share is rounded down to whole examples. While `total` has room, those nearest to one more get it."""
    whole = sum(weights)
    shares = []
    offers = []
    for at, (line, weight) in enumerate(zip(lines, weights, strict=True)):
        exact = weight * total / whole
        below, above = line.around(exact) if exact else (Share(0, 0), Share(0, 0))
        shares.append(below)
        if short := exact - Fraction(below.size):
            cost = Fraction(above.size) - Fraction(below.size)
            offers.append((-short / cost, at, cost, above))
    room = total - sum(Fraction(share.size) for share in shares)
    for _, at, cost, above in sorted(offers):
        if cost <= room:
            shares[at] = above
            room = room - cost
    return shares
