"""Filling bins of one size from a line of lengths. Saved positions rest on every number and rule here."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import deque

import numpy as np

from featcache.format.memory import kernel
from featcache.format.memory.rows import Array

WINDOW = 256
"""How many examples wait to fill gaps."""
SLACK = 256
"""A bin that lacks no more than 1 / SLACK of its room is full."""
SWAPS = 8


def bins_of(lengths: Array, room: int, most: int, window: int) -> Array:
    """The bin of each length, where a bin holds at most `most` of them, and their sum is at most `room`.

    A bin takes the example that has waited longest, and then the next in line for as long as room for two of mean
    length is left. The longest waiting examples that fit close that gap. If some of it remains, the bin's last
    examples are traded for longer ones that wait, or for shorter ones that make room for one more. So most of a bin
    is as random as the line, at a cost for each bin and not for each example. With no `window`, nothing waits and
    the order is kept. kernel/best_fit.c is the compiled twin.
    """
    count = len(lengths)
    found = np.full(count, -1, np.min_scalar_type(-count - 1))
    total = int(lengths.sum())
    spare = 2 * total // count if window else 0
    if kernel.compiled and count:
        kernel.compiled.pack_bins(
            found, np.ascontiguousarray(lengths), count, room, min(most, count + 1), window, spare
        )
        return found
    sums = np.zeros(count + 1, np.min_scalar_type(total))
    sums[1:] = lengths
    np.cumsum(sums, dtype=sums.dtype, out=sums)
    # Single items of a memoryview are Python's own integers, and come several times faster than NumPy's.
    bin_of = found.data
    size = lengths.data
    ends = sums.data
    # An example waits as `length * count + index`, so that one list is sorted by length and still names each example.
    waiting: list[int] = []
    arrived: deque[int] = deque()
    at = number = 0

    def wait(index: int) -> None:
        insort(waiting, size[index] * count + index)
        arrived.append(index)
        bin_of[index] = -1

    def take(place: int) -> int:
        index = waiting.pop(place) % count
        bin_of[index] = number
        return index

    def longest_within(length: int) -> int:
        return bisect_left(waiting, (length + 1) * count) - 1

    while at < count or waiting:
        while len(waiting) < window and at < count:
            wait(at)
            at += 1
        gap = room
        members: list[int] = []
        # Once the line has ended, the order of arrival stands in for it.
        while arrived and len(members) < (1 if at < count else most):
            if bin_of[oldest := arrived[0]] < 0:
                if members and size[oldest] > gap - spare:
                    break
                members.append(take(bisect_left(waiting, size[oldest] * count + oldest)))
                gap -= size[oldest]
            arrived.popleft()

        stop = (
            bisect_right(ends, ends[at] + max(0, gap - spare), at, min(count, at + most - len(members)) + 1) - 1
        )
        found[at:stop] = number
        places = most - len(members) - (stop - at)
        gap -= ends[stop] - ends[at]
        members += range(max(at, stop - SWAPS), stop)
        at = stop

        while places and gap * SLACK > room and (place := longest_within(gap)) >= 0:
            members.append(take(place))
            places -= 1
            gap -= size[members[-1]]
        if places and gap * SLACK > room and waiting:
            traded = members[:0:-1][:SWAPS]
            # Trading only for longer examples would soon leave none of those waiting.
            if 1 < len(traded) < len(waiting) and 2 * gap > waiting[0] // count:
                least = sum(key // count for key in waiting[: len(traded) + 1])
                if least <= gap + sum(size[member] for member in traded):
                    gap -= size[take(0)]
            for member in traded:
                if 0 <= gap * SLACK <= room:
                    break
                place = max(0, longest_within(size[member] + gap))
                if 0 < (gain := waiting[place] // count - size[member]) <= gap or max(gain, gap) < 0:
                    take(place)
                    wait(member)
                    gap -= gain
        number += 1
    return found
