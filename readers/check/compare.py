"""Whether examples and batches hold, bit for bit, what a second reading gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from featcache.format.errors import CorruptError
from featcache.format.manifests.plan_file import FetchSpec
from featcache.format.memory.arrays import is_array, to_numpy
from featcache.format.memory.rows import Array
from featcache.format.tensor import DTYPES
from featcache.readers.check.reference import reference_examples
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.packing import Packing, varying_axes


class ReferenceCheck:
    """Raises `CorruptError` at the first difference, and counts what it has compared."""

    def __init__(self, examples: PlanExamples, packing: Packing) -> None:
        self._examples = examples
        self._packing = packing
        self.counts = Counter({"examples": 0, "batches": 0, "batch_rows": 0})
        self._slots: Counter[str] = Counter()
        self._filled: Counter[str] = Counter()

    def padding(self) -> dict[str, float]:
        """For each tensor, the share of the compared batches that is padding."""
        return {name: 1 - self._filled[name] / slots for name, slots in self._slots.items() if slots}

    def example_by_example(self, indices: Sequence[int], found: Sequence[Mapping[str, Any]]) -> None:
        reference = reference_examples(self._examples, indices)
        for index, example, expected in zip(indices, found, reference, strict=True):
            for name, value in expected.items():
                if not _same(example[name], value):
                    raise _difference(f"{name!r} of example {index:,}")
        self.counts["examples"] += len(indices)

    def batch(self, step: int, indices: Sequence[int], batch: Mapping[str, Any]) -> None:
        """`batch`, of arrays or tensors, must hold the examples at `indices`."""
        header = self._examples.header
        expected = reference_examples(self._examples, indices)
        scalars = {name: [example[name] for example in expected] for name in header.scalars.names}
        for name, values in ({"_position": list(indices)} | scalars).items():
            if not _same(batch[name].tolist() if is_array(batch[name]) else batch[name], values):
                raise _difference(f"{name!r} in the batch of step {step:,}")
        where = f"in the batch of step {step:,}"
        for name, fetch in header.fetches.items():
            varying = varying_axes(fetch, self._examples.sources)
            rows = _rows(batch, name, fetch, varying, len(indices), self._packing)
            if rows is None:
                raise _difference(f"The packing of {name!r} {where}")
            for index, example, row in zip(indices, expected, rows, strict=True):
                if not _holds_all(row, example, name, fetch, varying):
                    raise _difference(f"{name!r} of example {index:,}, {where},")
                self._filled[name] += sum(item.size for item in _items(example[name]) if item is not None)
            self._slots[name] += to_numpy(batch[name]).size
        self.counts.update(batches=1, batch_rows=len(indices))


def _difference(what: str) -> CorruptError:
    return CorruptError(
        f"{what} is not what pyarrow reads from the cache. Run `featcache verify --deep` on the cache; if it is "
        "sound, this is a fault in featcache, so please report it."
    )


def _same(found: Any, expected: Any) -> bool:
    if isinstance(expected, np.ndarray):
        return (
            isinstance(found, np.ndarray)
            and (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())
            and (found.shape == expected.shape or expected.shape == found.shape[:1] == (0,))
        )
    if isinstance(expected, list):
        return isinstance(found, list) and len(found) == len(expected) and all(map(_same, found, expected))
    # Scalars are compared as text, so that NaN equals NaN.
    return repr(found) == repr(expected)


def _items(value: Any) -> list[Array | None]:
    return value if isinstance(value, list) else [value]


def _rows(
    batch: Mapping[str, Any], name: str, fetch: FetchSpec, varying: Sequence[int], count: int, packing: Packing
) -> list[dict[str, Array]] | None:
    """Each example's part of a fetch's entries, by their suffixes. None if the batch is not packed as was asked."""
    flat = packing.flat and bool(varying)
    asked = {
        "": True,
        "_valid": fetch.edge,
        "_offsets": flat,
        "_mask": packing.masks and (fetch.ragged or fetch.listed),
    }
    asked |= {"_shape": fetch.ragged or fetch.listed, "_lengths": fetch.listed}
    if any(name + suffix not in batch for suffix, wanted in asked.items() if wanted):
        return None
    found = {suffix: to_numpy(batch[name + suffix]) for suffix, wanted in asked.items() if wanted}
    if any(found[""].shape[axis if flat else axis + 1] % packing.pad_to for axis in varying):
        return None
    if not flat:
        return [{suffix: values[row, ...] for suffix, values in found.items()} for row in range(count)]
    offsets = found.pop("_offsets")
    axes = {"": varying[0], "_valid": 0, "_mask": 0}
    if (offsets.dtype.name, offsets.shape, offsets[0]) != ("int32", (count + 1,), 0):
        return None
    parts = {s: np.split(v, offsets[1:], axes[s]) if s in axes else [*v, v[:0]] for s, v in found.items()}
    rests = {suffix: pieces[-1] for suffix, pieces in parts.items()}
    rest = rests.pop("")
    if rest.shape[axes[""]] >= packing.pad_to or not _same(rest, np.full_like(rest, fetch.pad)):
        return None
    if any(other.any() for other in rests.values()) or (np.diff(offsets) != found["_shape"][:, axes[""]]).any():
        return None
    return [{suffix: pieces[row] for suffix, pieces in parts.items()} for row in range(count)]


def _holds_all(
    row: Mapping[str, Array], example: Mapping[str, Any], name: str, fetch: FetchSpec, varying: Sequence[int]
) -> bool:
    """Whether one example's `row` of a batch has the right values, mask, lengths and `_valid` flags."""
    value = example[name]
    flags = replace(fetch, dtype="bool", pad=0)
    if "_mask" in row:
        # A mask has the axes that vary. A list's own axis is the first of those, and its items lack that axis.
        axes = [axis - 1 for axis in varying[1:]] if isinstance(value, list) else varying
        ones = [
            None if item is None else np.ones([item.shape[at] for at in axes], bool)
            for item in _items(value if not fetch.concat or value is None or len(value) else None)
        ]
        if not _holds(row["_mask"], None, ones if isinstance(value, list) else ones[0], flags):
            return False
    return (
        _holds(row[""], row.get("_shape"), value, fetch)
        and _has_lengths(row.get("_lengths"), example, name)
        and (not fetch.edge or _holds(row["_valid"], None, example[f"{name}_valid"], flags))
    )


def _holds(slot: Array, shape: Array | None, value: Any, fetch: FetchSpec) -> bool:
    """Whether one example's slot of a batch has `value` in its corner, padding elsewhere, and the right shape."""
    expected = np.full(slot.shape, fetch.pad, DTYPES[fetch.dtype])
    sizes = np.zeros(slot.ndim, np.int64)
    for at, item in enumerate(_items(value)):
        piece = item[None] if item is not None and isinstance(value, list) else item
        if piece is None or (fetch.concat and not len(piece)):
            continue
        corner: list[Any] = [*map(slice, piece.shape), ...]
        if isinstance(value, list):
            corner[0] = slice(at, at + 1)
        if piece.ndim != slot.ndim or expected[tuple(corner)].shape != piece.shape:
            return False
        expected[tuple(corner)] = piece
        sizes = np.maximum(sizes, piece.shape)
    if isinstance(value, list):
        sizes[0] = len(value)
    if not slot.ndim:
        sizes = np.array([value is not None], np.int64)
    # Joining no items gives a length of 0, and no sizes for the other axes.
    axes = 1 if fetch.concat and not sizes[0] else None
    return _same(slot, expected) and (shape is None or shape[:axes].tolist() == sizes[:axes].tolist())


def _has_lengths(lengths: Array | None, example: Mapping[str, Any], name: str) -> bool:
    if lengths is None or (f"{name}_lengths" not in example and not isinstance(example[name], list)):
        return True
    expected = example.get(f"{name}_lengths")
    if expected is None:
        expected = [0 if item is None else len(item) if item.ndim else 1 for item in example[name]]
    return bool(lengths.tolist() == [*expected, *[0] * (len(lengths) - len(expected))])
