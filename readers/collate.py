"""Examples that a transform returned, as one batch of the usual form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from featcache.format.arrays import is_array, to_numpy
from featcache.format.errors import PlanError, brief, some
from featcache.format.plan_file import Reading
from featcache.readers.gather import padded

NUMBERS = (int, float, np.number, np.bool_)


def collated(examples: Sequence[Any], readings: Mapping[str, Reading]) -> dict[str, Any]:
    """Numbers become an array and arrays are padded, with `<name>_shape`; anything else stays a list."""
    for example in examples:
        if not isinstance(example, Mapping):
            raise PlanError(f"transform returned {brief(example)}. Return a dict, or also pass collate=.")
        if example.keys() != examples[0].keys():
            odd = sorted(example.keys() ^ examples[0].keys(), key=str)
            raise PlanError(f"transform returned {some(odd)} for only some examples. Give the others None.")
    batch: dict[str, Any] = {}
    for name in examples[0]:
        values, reading = [example[name] for example in examples], readings.get(name)
        present = [value for value in values if value is not None]
        if all(isinstance(value, NUMBERS) for value in values):
            batch[name] = np.array(values)
        elif present and all(is_array(value) and not isinstance(value, np.generic) for value in present):
            batch = _stacked(name, values, reading) | batch
        else:
            batch[name] = values
    return batch


def _stacked(name: str, values: Sequence[Any], reading: Reading | None) -> dict[str, Any]:
    arrays = [None if value is None else to_numpy(value) for value in values]
    kinds = {(array.dtype, array.ndim) for array in arrays if array is not None}
    if len(kinds) > 1:
        found = " and ".join(sorted(f"{dtype} with {axes} axes" for dtype, axes in kinds))
        raise PlanError(f"transform returned {name!r} as {found}. Return one kind, or also pass collate=.")
    dtype, axes = kinds.pop()
    shapes = np.array([(0,) * axes if array is None else array.shape for array in arrays], np.int64)
    stacked = padded(arrays, shapes.max(axis=0).tolist(), dtype, reading.pad if reading else 0)
    fixed = not axes or (reading is not None and not reading.ragged and (shapes == shapes[0]).all())
    return {name: stacked} if fixed else {name: stacked, f"{name}_shape": shapes}
