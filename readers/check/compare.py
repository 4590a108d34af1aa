"""Whether examples and batches hold, bit for bit, what a second reading gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from featcache.format.errors import CorruptError
from featcache.format.manifests.plan_file import FetchSpec
from featcache.format.memory.arrays import is_array, to_numpy
from featcache.format.memory.rows import Array
from featcache.format.tensor import DTYPES
from featcache.readers.check.reference import reference_examples
from featcache.readers.plans.examples import PlanExamples


class Comparison:
    """Raises `CorruptError` at the first difference, and counts what it has compared."""

    def __init__(self, examples: PlanExamples) -> None:
        self._examples = examples
        self.counts = Counter({"examples": 0, "batches": 0, "batch_rows": 0})
        self._slots: Counter[str] = Counter()
        self._filled: Counter[str] = Counter()

    def padding(self) -> dict[str, float]:
        """For each tensor, the share of the compared batches that is padding."""
        return {name: 1 - self._filled[name] / slots for name, slots in self._slots.items() if slots}

    def example_by_example(self, positions: Sequence[int], found: Sequence[Mapping[str, Any]]) -> None:
        for position, example, expected in zip(positions, found, self._expected(positions), strict=True):
            for name, value in expected.items():
                if not _same(example[name], value):
                    raise _difference(f"{name!r} of example {position:,}")
        self.counts["examples"] += len(positions)

    def batch(self, step: int, positions: Sequence[int], batch: Mapping[str, Any]) -> None:
        """`batch`, of arrays or tensors, must hold the examples at `positions`."""
        expected, header = self._expected(positions), self._examples.header
        scalars = {name: [example[name] for example in expected] for name in header.scalars.names}
        for name, values in ({"_position": list(positions)} | scalars).items():
            if not _same(batch[name].tolist() if is_array(batch[name]) else batch[name], values):
                raise _difference(f"{name!r} in the batch of step {step:,}")
        for name, fetch in header.fetches.items():
            for row, (position, example) in enumerate(zip(positions, expected, strict=True)):
                found = [batch.get(name + suffix) for suffix in ("", "_shape", "_lengths")]
                slot, shape, lengths = (None if part is None else to_numpy(part)[row, ...] for part in found)
                assert slot is not None
                if not _holds(slot, shape, example[name], fetch) or not _has_lengths(lengths, example, name):
                    raise _difference(f"{name!r} of example {position:,}, in the batch of step {step:,},")
                self._slots[name] += slot.size
                self._filled[name] += sum(item.size for item in _items(example[name]) if item is not None)
        self.counts.update(batches=1, batch_rows=len(positions))

    def _expected(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        # Both readings would agree on a flipped bit, which only the row's digest shows.
        self._examples.run(np.array(positions, np.int64), "once", checksums=True)
        return reference_examples(self._examples, positions)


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
    # As text, under which NaN equals itself.
    return repr(found) == repr(expected)


def _items(value: Any) -> list[Array | None]:
    return value if isinstance(value, list) else [value]


def _holds(slot: Array, shape: Array | None, value: Any, fetch: FetchSpec) -> bool:
    """Whether one example's slot of a batch has `value` in its corner, padding elsewhere, and the right shape."""
    expected, sizes = np.full(slot.shape, fetch.pad, DTYPES[fetch.dtype]), np.zeros(slot.ndim, np.int64)
    for at, item in enumerate(_items(value)):
        piece = item[None] if item is not None and isinstance(value, list) else item
        if piece is None or (fetch.concat and not len(piece)):
            continue
        corner: list[Any] = [*map(slice, piece.shape), ...]
        if isinstance(value, list):
            corner[0] = slice(at, at + 1)
        if piece.ndim != slot.ndim or expected[tuple(corner)].shape != piece.shape:
            return False
        expected[tuple(corner)], sizes = piece, np.maximum(sizes, piece.shape)
    if isinstance(value, list):
        sizes[0] = len(value)
    if not slot.ndim:
        sizes = np.array([value is not None], np.int64)
    # Nothing joined has no shape past its first axis.
    axes = 1 if fetch.concat and not sizes[0] else None
    return _same(slot, expected) and (shape is None or shape[:axes].tolist() == sizes[:axes].tolist())


def _has_lengths(lengths: Array | None, example: Mapping[str, Any], name: str) -> bool:
    if lengths is None or (f"{name}_lengths" not in example and not isinstance(example[name], list)):
        return True
    expected = example.get(f"{name}_lengths")
    if expected is None:
        expected = [0 if item is None else len(item) if item.ndim else 1 for item in example[name]]
    return bool(lengths.tolist() == [*expected, *[0] * (len(lengths) - len(expected))])
