"""Which rows of the work list go into one call of the encoder."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from featcache.format.errors import SchemaError, some_rows
from featcache.format.memory.rows import Array, Flags, Ints
from featcache.format.scalars import sort_of
from featcache.format.schema import as_names
from featcache.writers.encode.loading import Loading
from featcache.writers.encode.options import Settings
from featcache.writers.intake.work_list import WorkList, check_column

SORTED_ROWS = 16_384
"""Rows are sorted within stretches of this many, so that the stored order stays near that of the work list."""
LEAST_FILL = 0.86
"""Under a budget, at least this share of each batch is not padding."""
FIRST_PATIENCE = 256


@dataclass(frozen=True, slots=True)
class WorkBatch:
    """Whole groups, or a part of one that is larger than a batch. A key outside any group is a group of its own."""

    ordinals: Ints
    groups: Ints
    items: Loading
    ends_group: bool = True
    fresh: bool = True
    """Whether the batch's keys have not failed before."""


class BatchSizes:
    """Cuts rows into batches by count, budget and bucket, and by what has been seen to fit in memory."""

    def __init__(self, work: WorkList, settings: Settings) -> None:
        self._most_rows = settings.batch_size
        budget = settings.budget
        self._lengths: Array | None = _lengths(work, budget[0]) if budget else None
        self._total = budget[1] if budget else math.inf
        self._buckets = _buckets(work, as_names(settings.bucket_by))
        self.sorts = budget is not None or self._buckets is not None
        self.fits = math.inf
        """The largest cost that is tried, since the encoder ran out of memory at twice that."""
        self._calls = 0
        self._patience = FIRST_PATIENCE

    @property
    def usual_rows(self) -> int:
        usual = 0 if self._lengths is None else float(np.median(self._lengths))
        return max(1, int(min(self._most_rows, self._total / usual))) if usual else self._most_rows

    def arranged(self, work: WorkList) -> WorkList:
        """`work` with like rows side by side. The longest go first, so a lack of memory shows early."""
        if not self.sorts:
            return work
        lengths = [] if self._lengths is None else [-self._lengths]
        buckets = [] if self._buckets is None else [self._buckets]
        order = np.lexsort([*lengths, *buckets, np.arange(len(work)) // SORTED_ROWS])
        stamps = None if work.stamps is None else work.stamps.take(order)
        by_key = np.argsort(order)[work.ordinals(np.arange(len(work)))]
        return replace(work, table=work.table.take(order), by_key=by_key, stamps=stamps)

    def spans(self, ordinals: Ints, groups: Ints) -> Iterator[tuple[int, int]]:
        """As many whole groups as fit in a batch. A larger group is cut up, and shares no span with another."""
        if 0 < len(ordinals) <= min(self._most_rows, self.fits) and not self.sorts:
            yield 0, len(ordinals)
            return
        edges = np.append(np.flatnonzero(groups[1:] != groups[:-1]) + 1, len(groups))
        start = 0
        while start < len(ordinals):
            stop = start + self._leading(ordinals[start : start + self._most_rows])
            first, last = np.searchsorted(edges, [start, stop], "right")
            if last > first:
                goes_on = start and groups[start - 1] == groups[start]
                stop = int(edges[first if goes_on else last - 1])
            yield start, stop
            start = stop

    def halve(self, ordinals: Ints) -> None:
        """Halve the batches, since these rows together did not fit in memory."""
        longest = 1 if self._lengths is None else self._lengths[ordinals].max()
        self.fits = len(ordinals) * longest / 2
        self._calls = 0

    def count_success(self) -> None:
        """Larger batches are tried again, ever less often, so that one huge item does not slow all the rest."""
        self._calls += 1
        if self._calls >= self._patience and self.fits < math.inf:
            self.fits = 2 * self.fits
            self._calls = 0
            self._patience = 2 * self._patience

    def _leading(self, ordinals: Ints) -> int:
        """How many of these rows, from the first, make a batch. One row always does."""
        if not self.sorts:
            return max(1, int(min(len(ordinals), self.fits)))
        lengths = np.ones(len(ordinals)) if self._lengths is None else self._lengths[ordinals]
        padded = np.maximum.accumulate(lengths) * np.arange(1, len(ordinals) + 1)
        fit = (padded <= min(self._total, self.fits)) & (lengths.cumsum() >= LEAST_FILL * padded)
        if self._buckets is not None:
            fit &= self._buckets[ordinals] == self._buckets[ordinals[0]]
        # Rows of no length cost nothing by the budget, but must still be halved.
        return 1 if not self.fits else len(ordinals) if fit.all() else max(1, int(fit.argmin()))


def batches_of(
    work: WorkList,
    units: Iterable[tuple[int, Ints, Flags]],
    fresh: int,
    sizes: BatchSizes,
    start_loading: Callable[[Ints], Loading],
) -> Generator[WorkBatch, None, None]:
    """Cut a round's units into batches, and start loading each. The first `fresh` rows have not failed before."""

    def batch(rows: Ints, ends_group: bool = True) -> WorkBatch:
        ordinals, groups, numbers = rows
        items = start_loading(ordinals)
        return WorkBatch(ordinals, groups, items, ends_group, bool(numbers[0] < fresh))

    rest = np.empty((3, 0), np.int64)
    for first, ranks, begins in units:
        unit = [work.ordinals(ranks), first + np.cumsum(begins), first + np.arange(len(ranks))]
        rows = np.concatenate([rest, unit], axis=1)
        rest = rest[:, :0]
        for start, stop in sizes.spans(rows[0], rows[1]):
            if stop < rows.shape[1]:
                yield batch(rows[:, start:stop], rows[1, stop - 1] != rows[1, stop])
            elif sizes.sorts:
                # Units do not end where batches do, so the next unit may fill this one up.
                rest = rows[:, start:]
            else:
                yield batch(rows[:, start:])
    if rest.size:
        yield batch(rest)


def _lengths(work: WorkList, name: str) -> Array:
    check_column(work, "budget", name)
    column = work.table[name]
    if sort_of(column.type) != "number":
        raise SchemaError(f"budget names {name!r}, which holds {column.type}. Name a column of lengths.")
    lengths: Array = column.cast(pa.float64(), safe=False).to_numpy()
    if (wrong := ~((lengths >= 0) & np.isfinite(lengths))).any():
        raise SchemaError(
            f"budget names {name!r}, which is null, negative or not finite for the keys "
            f"{some_rows(work.keys(np.flatnonzero(wrong)))}. Give each a length, or an estimate of it."
        )
    return lengths


def _buckets(work: WorkList, names: tuple[str, ...]) -> Ints | None:
    for name in names:
        check_column(work, "bucket_by", name)
    return work.codes(names) if names else None
