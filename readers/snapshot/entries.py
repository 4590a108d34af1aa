"""What one fetch adds to a batch or an example: its values, and their shapes, lengths, masks and offsets."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from featcache.format.memory.rows import Array, Flags, Ints, counting
from featcache.readers.snapshot.gather import LocatedFetch
from featcache.readers.snapshot.packing import PADDED, Packing, flat_entries, mask_of, packed, rounded
from featcache.readers.tensors.copier import Jobs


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
