"""Values whose shapes and bytes have been found, but not yet read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featcache.format.memory.rows import Flags, Ints, bounds_of, counting
from featcache.readers.tensors.copier import ByteSource, Jobs, Lines, Ranges
from featcache.readers.tensors.ranges import InFiles


@dataclass(frozen=True, slots=True)
class LocatedValues:
    """Value i has `shapes[i]` (zeros if it is null), and is ranges `bounds[i]` to `bounds[i + 1]`."""

    shapes: Ints
    valid: Flags
    bounds: Ints
    ranges: Ranges | InFiles
    inside: Ints | None = None
    """With an `edge`: the first and the end of each value's steps that lie in its row."""
    lines: Lines | None = None
    """If the ranges are of an int8 tensor, and must be decoded as they are copied."""

    def ready(self) -> Ranges:
        """The ranges as the kernel takes them. Those that only their store can read are read now."""
        return self.ranges.staged() if isinstance(self.ranges, InFiles) else self.ranges

    def plain(self, own: np.dtype[Any], wanted: np.dtype[Any]) -> LocatedValues:
        """The same values, whose dtype is `own`, as ranges that hold the bytes of `wanted`."""
        ranges = self.ready()
        if self.lines or own != wanted:
            sizes = self.lines.decoded_sizes(ranges.sizes) if self.lines else ranges.sizes
            data = ranges.read(self.lines).view(own).astype(wanted, copy=False).view(np.uint8)
            ranges = Ranges.end_to_end(data, sizes // own.itemsize * wanted.itemsize)
        return replace(self, ranges=ranges, lines=None)


def combined(parts: Sequence[tuple[Ints | slice, LocatedValues]], length: int, axes: int) -> LocatedValues:
    """`length` values, of which each of the `plain` parts gives some. The others are null."""
    shapes = np.zeros((length, axes), np.int64)
    counts = np.ones(length, np.int64)
    valid = np.zeros(length, bool)
    inside = np.zeros((length, 2), np.int64)
    for at, located in parts:
        shapes[at] = located.shapes
        valid[at] = located.valid
        counts[at] = np.diff(located.bounds)
        if located.inside is not None:
            inside[at] = located.inside
    bounds = bounds_of(counts)
    which, offsets, sizes = np.zeros((3, bounds[-1]), np.int64)
    sources: list[ByteSource] = []
    filling: Jobs = []
    cold = 0
    checked = False
    for at, located in parts:
        ranges = located.ready()
        places = np.repeat(bounds[:-1][at], counts[at]) + counting(counts[at])
        which[places] = ranges.which + len(sources)
        offsets[places] = ranges.offsets
        sizes[places] = ranges.sizes
        sources += ranges.sources
        filling += ranges.filling
        cold = max(cold, ranges.cold)
        checked |= ranges.checked
    ranges = Ranges(sources, which, offsets, sizes, cold, filling, checked)
    return LocatedValues(shapes, valid, bounds, ranges, inside)
