"""Some examples whose tensors have been located, and the batches that are cut from them."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from featcache.format.manifests.plan_file import PlanHeader
from featcache.format.memory.rows import Array, Flags, Ints, counting, numpy_of, one_array
from featcache.readers.snapshot.gather import LocatedFetch
from featcache.readers.snapshot.packing import PADDED, Packing, flat_entries, mask_of, packed, rounded
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.column import Access
from featcache.readers.tensors.copier import Jobs, finish

Batch = dict[str, Any]
TOGETHER_BYTES = 2 << 20
"""Small batches are copied together, up to this size, since starting a copy costs as much as making a small one."""
TOGETHER_BATCHES = 32
MAPPED_AHEAD_BYTES = 32 << 20
"""This much is started early, which keeps the kernel's threads busy while the next run is located."""
READ_AHEAD_BYTES = 8 << 20
"""Reads are quicker while their outputs stay in the processor's cache, so fewer are started early."""
MOST_AHEAD = 32
SLOW_LISTS = int(pa.__version__.partition(".")[0]) < 27
"""Older versions of pyarrow make a list of texts far sooner by way of NumPy, for which they import pandas."""


class Started(NamedTuple):
    """Some batches whose copies have begun."""

    batches: list[Any]
    jobs: Jobs
    """The kernel's jobs that still fill the batches."""
    room: int
    """How many groups of batches of this size may be started ahead of the one that is in use."""


class LocatedExamples:
    """Some examples whose tensors have been located, ready to be cut into batches."""

    def __init__(
        self,
        header: PlanHeader,
        sources: list[SnapshotReader],
        table: pa.Table,
        access: Access,
        checksums: bool = True,
    ) -> None:
        self._scalars = {name: one_array(table[name]) for name in header.scalars.names}
        self._cutters = {name: _cutter(column) for name, column in self._scalars.items()}
        self._fetches = [
            LocatedFetch(*item, sources, table, access, checksums) for item in header.fetches.items()
        ]
        self.scalar_bytes: int = table.nbytes
        self.size = self.scalar_bytes + sum(fetch.size for fetch in self._fetches)
        self.mapped = all(fetch.mapped for fetch in self._fetches)
        self._ahead_bytes = MAPPED_AHEAD_BYTES if access == "warm" else READ_AHEAD_BYTES

    def room_for(self, size: int) -> int:
        """How many copies of `size` bytes may be started ahead of the one that is in use."""
        return max(1, self._ahead_bytes // max(1, size))

    @property
    def has_nulls(self) -> bool:
        """Whether a tensor of some example is null."""
        return not all(fetch.values.valid.all() for fetch in self._fetches)

    def fetch(self) -> None:
        for gathered in self._fetches:
            gathered.fetch()

    def batch(self, start: int, stop: int, packing: Packing = PADDED) -> Batch:
        batch: Batch = next(finished(self.started([start, stop], packing, {})))
        return batch

    def started(self, bounds: Sequence[int], packing: Packing, marks: Mapping[str, Array]) -> Iterator[Started]:
        """The batches between `bounds`, a few at a time. Each batch also gets its slice of the `marks`."""
        together = 1
        if not packing.flat and all(fetch.alike for fetch in self._fetches):
            together = max(1, min(TOGETHER_BATCHES, TOGETHER_BYTES * (len(bounds) - 1) // (self.size + 1)))
        for first in range(0, len(bounds) - 1, together):
            edges = bounds[first : first + together + 1]
            entries: dict[str, Array] = {}
            jobs: Jobs = []
            for fetch in self._fetches:
                entries |= batch_entries(fetch, edges[0], edges[-1], packing, jobs)
            # These loops run in C, since a small batch would spend more time in Python's than in being copied.
            cuts = list(map(slice, edges, edges[1:]))
            own_cuts = [slice(cut.start - edges[0], cut.stop - edges[0]) for cut in cuts]
            columns: dict[str, Iterable[Any]] = {
                name: map(cutter, cuts) for name, cutter in self._cutters.items()
            }
            for name, whole in entries.items():
                columns[name] = map(whole.__getitem__, own_cuts) if together > 1 else [whole]
            for name, values in marks.items():
                columns[name] = map(values.__getitem__, cuts)
            batches = dicts_of(columns, len(cuts))
            scalar_bytes = self.scalar_bytes * (edges[-1] - edges[0]) // max(1, bounds[-1])
            size = scalar_bytes + sum([whole.nbytes for whole in entries.values()])
            yield Started(batches, jobs, self.room_for(size))

    def examples(self, start: int, stop: int, jobs: Jobs | None = None) -> list[Batch]:
        """If `jobs` is given, copies may only be started, and are added there."""
        columns = {name: column[start:stop].to_pylist() for name, column in self._scalars.items()}
        for fetch in self._fetches:
            columns |= example_entries(fetch, start, stop, jobs)
        return dicts_of(columns, stop - start)


def finished(started: Iterator[Started]) -> Iterator[Any]:
    """Each batch once its jobs have finished. The first is not held up by others, and a failure waits its turn."""
    waiting: deque[Started] = deque()
    failure: Exception | None = None
    handed_out = depth = 0
    while True:
        # Many are started in one burst, since waking a thread costs as much as starting a batch.
        if len(waiting) <= (depth + 1) // 2:
            try:
                for entry in started:
                    waiting.append(entry)
                    depth = min(entry.room, MOST_AHEAD, 2 * handed_out) if entry.jobs else 0
                    if len(waiting) > depth:
                        break
            except Exception as error:
                failure = error
        if not waiting:
            break
        batches, jobs, _ = waiting.popleft()
        finish(jobs)
        handed_out += 1
        yield from batches
    if failure is not None:
        raise failure


def dicts_of(columns: Mapping[str, Iterable[Any]], count: int) -> list[Batch]:
    """A dict for each of `count` rows."""
    if not columns:
        return [{} for _ in range(count)]
    return list(map(dict, map(zip, itertools.repeat(list(columns)), zip(*columns.values(), strict=True))))


def batch_entries(fetch: LocatedFetch, start: int, stop: int, packing: Packing, jobs: Jobs) -> dict[str, Array]:
    """Examples `start` to `stop`. Copies that nothing here must wait for are only started, and added to `jobs`."""
    name = fetch.name
    spec = fetch.spec
    varying = fetch.varying
    if not (spec.ragged or spec.listed or spec.edge):
        return {name: fetch.padded(start, stop, 1, jobs)}
    if spec.listed and not spec.concat:
        return _lists(fetch, start, stop, packing)
    shapes = fetch.values.shapes[start:stop]
    # A single number has no axis by which a null could show, so it gets the count 1 or 0.
    shown = (shapes if shapes.shape[1] else fetch.values.valid[start:stop, None]).astype(np.int64)
    if packing.flat and varying == (0,):
        extras = flat_entries(name, shapes[:, 0], packing)
        batch = {
            name: fetch.joined(start, stop, packing.rounded(int(extras[f"{name}_offsets"][-1])), jobs)
        } | extras
    elif varying in ((), (0,)):
        values = fetch.padded(start, stop, packing.pad_to if varying else 1, jobs)
        batch = packed(name, values, shown, varying, spec.pad, packing)
    else:
        # Here `packed` may move the values, so they must have arrived.
        batch = packed(name, fetch.padded(start, stop, 1, None), shown, varying, spec.pad, packing)
    if spec.ragged or spec.listed:
        batch[f"{name}_shape"] = shown
    if spec.listed:
        batch[f"{name}_lengths"] = _item_lengths(fetch, start, stop)
    if spec.edge and packing.flat:
        batch[f"{name}_valid"] = rounded(fetch.inside(start, stop), [0], False, packing)
    elif spec.edge:
        batch[f"{name}_valid"] = _valid(fetch, start, stop, packing)
    return batch


def example_entries(
    fetch: LocatedFetch, start: int, stop: int, jobs: Jobs | None = None
) -> dict[str, list[Any]]:
    """Examples `start` to `stop`, each an array, a list of arrays or None."""

    def valid_arrays(first: int, last: int) -> list[Any]:
        rows = zip(_valid(fetch, first, last, PADDED), fetch.values.shapes[first:last, 0], strict=True)
        return [
            row[:length] if fetch.values.valid[at] else None for at, (row, length) in enumerate(rows, first)
        ]

    name = fetch.name
    spec = fetch.spec
    entries: dict[str, Callable[[int, int], list[Any]]] = {name: functools.partial(fetch.arrays, jobs=jobs)}
    if spec.edge:
        entries[f"{name}_valid"] = valid_arrays
    spans = list(itertools.pairwise(fetch.first_items[start : stop + 1].tolist())) if spec.listed else []
    if spec.listed and not spec.concat:
        present = list(zip(spans, fetch.has_list[start:stop], strict=True))
        return {
            entry: [arrays(*span) if there else None for span, there in present]
            for entry, arrays in entries.items()
        }
    found = {entry: arrays(start, stop) for entry, arrays in entries.items()}
    if spec.concat:
        found[f"{name}_lengths"] = [fetch.items.shapes[a:b, 0].copy() for a, b in spans]
    return found


def _lists(fetch: LocatedFetch, start: int, stop: int, packing: Packing) -> dict[str, Array]:
    """A batch whose examples are lists: its axes are the batch, the list, and those of an item."""
    name = fetch.name
    spec = fetch.spec
    first, last = fetch.first_items[[start, stop]].tolist()
    counts = np.diff(fetch.first_items[start : stop + 1])
    shapes = fetch.items.shapes[first:last]
    owners = np.repeat(np.arange(stop - start), counts)
    slots = counting(counts)

    def listed(items: Array, pad: Any) -> Array:
        values = np.full((stop - start, counts.max(initial=0), *items.shape[1:]), pad, items.dtype)
        values[owners, slots] = items
        return values

    sizes = np.zeros((stop - start, 1 + shapes.shape[1]), np.int64)
    sizes[:, 0] = counts
    np.maximum.at(sizes[:, 1:], owners, shapes)
    items = fetch.padded(first, last, 1, None)
    present = fetch.items.valid[first:last]
    batch = packed(name, listed(items, spec.pad), sizes, fetch.varying, spec.pad, packing)
    # Each item has a shape of its own, and may be null, so the example's shape does not give the mask.
    if packing.masks and packing.flat:
        batch[f"{name}_mask"] = rounded(present, [0], False, packing).copy()
    elif packing.masks:
        axes = [axis - 1 for axis in fetch.varying[1:]]
        mask = listed(mask_of(shapes, axes, items.shape) if axes else present, False)
        batch[f"{name}_mask"] = rounded(mask, range(1, mask.ndim), False, packing)
    if spec.edge:
        batch[f"{name}_valid"] = rounded(
            listed(_valid(fetch, first, last, PADDED), False), [1, 2], False, packing
        )
    return batch | {f"{name}_shape": sizes, f"{name}_lengths": _item_lengths(fetch, start, stop)}


def _item_lengths(fetch: LocatedFetch, start: int, stop: int) -> Ints:
    first, last = fetch.first_items[start], fetch.first_items[stop]
    counts = np.diff(fetch.first_items[start : stop + 1])
    shapes = fetch.items.shapes[first:last]
    lengths = np.zeros((stop - start, counts.max(initial=0)), np.int64)
    used = np.arange(lengths.shape[1]) < counts[:, None]
    lengths[used] = shapes[:, 0] if shapes.shape[1] else fetch.items.valid[first:last]
    return lengths


def _valid(fetch: LocatedFetch, start: int, stop: int, packing: Packing) -> Flags:
    """Which steps lie in their row, with one padded row for each value."""
    lengths = fetch.values.shapes[start:stop, 0]
    valid = np.arange(packing.rounded(int(lengths.max(initial=0)))) < lengths[:, None]
    valid[valid] = fetch.inside(start, stop)
    return valid


def batch_column(column: pa.Array) -> Any:
    """A scalar column as a batch holds it."""
    return _cutter(column)(slice(None))


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _cutter(column: pa.Array) -> Callable[[slice], Any]:
    """Numbers become an array; everything else, and numbers among which there is a null, a list."""
    kind = column.type
    if is_numeric(kind):
        if column.null_count:
            return lambda cut: column[cut].to_pylist() if column[cut].null_count else np.array(column[cut])
        return numpy_of(column).copy().__getitem__
    if SLOW_LISTS and kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return lambda cut: column[cut].to_numpy(zero_copy_only=False).tolist()
    return lambda cut: column[cut].to_pylist()
