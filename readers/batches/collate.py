"""Examples that a transform returned, as one batch of the usual form."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, brief, some
from featcache.format.manifests.plan_file import FetchSpec, PlanHeader
from featcache.format.memory.arrays import is_array, to_numpy
from featcache.format.scalars import dtype_of
from featcache.format.tensor import EXTENDED_DTYPES
from featcache.readers.snapshot.gather import padded


def collated(examples: Sequence[Any], header: PlanHeader) -> dict[str, Any]:
    """Numbers become an array and arrays are padded, with `<name>_shape`; anything else stays a list."""
    for example in examples:
        if not isinstance(example, Mapping):
            raise PlanError(f"transform returned {brief(example)}. Return a dict, or also pass collate=.")
        if example.keys() != examples[0].keys():
            odd = sorted(example.keys() ^ examples[0].keys(), key=str)
            raise PlanError(f"transform returned {some(odd)} for only some examples. Give the others None.")
    batch: dict[str, Any] = {}
    kinds = {field.name: field.type for field in header.scalars}
    for name in examples[0]:
        values = [example[name] for example in examples]
        present = [value for value in values if value is not None]
        if all(map(_is_number, values)):
            batch[name] = _numbers(values, kinds.get(name))
        elif present and all(is_array(value) and not isinstance(value, np.generic) for value in present):
            batch = _stacked(name, values, header.fetches.get(name)) | batch
        else:
            batch[name] = values
    return batch


def _is_number(value: Any) -> bool:
    if isinstance(value, int | float | np.number | np.bool_):
        return True
    return isinstance(value, np.generic) and value.dtype.name in EXTENDED_DTYPES


def _numbers(values: Sequence[Any], stored: pa.DataType | None) -> Any:
    """A column of the plan that is still Python numbers of its kind gets the dtype that it has without a transform."""
    kinds = set(map(type, values))
    if stored is not None and kinds == {float} and pa.types.is_floating(stored):
        return np.array(values, dtype_of(stored))
    if stored is not None and kinds == {int} and pa.types.is_integer(stored):
        with contextlib.suppress(OverflowError):
            return np.array(values, dtype_of(stored))
    return np.array(values)


def _stacked(name: str, values: Sequence[Any], spec: FetchSpec | None) -> dict[str, Any]:
    arrays = [None if value is None else to_numpy(value) for value in values]
    kinds = {(array.dtype, array.ndim) for array in arrays if array is not None}
    if len(kinds) > 1:
        found = " and ".join(sorted(f"{dtype} with {axes} axes" for dtype, axes in kinds))
        raise PlanError(f"transform returned {name!r} as {found}. Return one kind, or also pass collate=.")
    dtype, axes = kinds.pop()
    shapes = np.array([(0,) * axes if array is None else array.shape for array in arrays], np.int64)
    stacked = padded(arrays, shapes.max(axis=0).tolist(), dtype, spec.pad if spec else 0)
    if not axes:
        shapes = np.array([[array is not None] for array in arrays], np.int64)
    fixed = (not spec.ragged if spec else not axes) and (shapes == shapes[0]).all()
    return {name: stacked} if fixed else {name: stacked, f"{name}_shape": shapes}
