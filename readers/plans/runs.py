"""A long sequence of whole numbers, kept as its runs of consecutive ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from featcache.format.memory.mapped_table import CHUNK_ROWS, MappedTable
from featcache.format.memory.rows import Flags, Ints, arrow_of

RUNS = pa.schema([("position", pa.int64()), ("address", pa.int64())])
"""Run i starts at `position[i]` of the sequence, with the number `address[i]`."""


def runs_from(pieces: Iterable[Ints]) -> tuple[MappedTable, int]:
    """The runs of some numbers, and how many numbers there are. Neither depends on how the pieces are cut."""
    length = 0
    last = -2

    def runs() -> Iterator[pa.Table]:
        nonlocal length, last
        for piece in filter(len, pieces):
            starts = np.flatnonzero(np.diff(piece, prepend=last) != 1)
            yield pa.table([starts + length, piece[starts]], schema=RUNS)
            length = length + len(piece)
            last = int(piece[-1])

    return MappedTable.of(RUNS, runs()), length


def one_run(first: int, length: int) -> tuple[MappedTable, int]:
    return MappedTable.of(
        RUNS, [pa.table([arrow_of([0]), arrow_of([first])], schema=RUNS)] if length else []
    ), length


def numbers_at(runs: MappedTable, index: Ints) -> Ints:
    indexes = runs.ints("position")
    addresses = runs.ints("address")
    run = 0 if len(indexes) == 1 else np.searchsorted(indexes, index, "right") - 1
    numbers: Ints = index + (addresses[run] - indexes[run])
    return numbers


def touched(runs: MappedTable, length: int, bounds: Ints) -> Flags:
    """Which of the ranges `bounds[i]` to `bounds[i + 1]` hold a number of the sequence."""
    starts = runs.ints("address")
    stops = starts + np.diff(runs.ints("position"), append=length)
    begun = np.bincount(np.searchsorted(bounds, starts, "right") - 1, minlength=len(bounds))
    ended = np.bincount(np.searchsorted(bounds, stops), minlength=len(bounds))
    return np.cumsum(begun - ended)[:-1] > 0


def chunks(length: int) -> Iterator[Ints]:
    """0 to `length`, in pieces of bounded size."""
    return (np.arange(at, min(at + CHUNK_ROWS, length)) for at in range(0, length, CHUNK_ROWS))
