"""Single examples, such as a transform returns, as one batch of the usual form."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, brief, some
from featcache.format.memory.arrays import is_array, to_numpy
from featcache.format.memory.rows import Array, Ints
from featcache.format.scalars import dtype_of
from featcache.format.tensor import EXTENDED_DTYPES
from featcache.readers.batches.options import StreamOptions
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.fetches import can_pad
from featcache.readers.snapshot.packing import PADDED, Packing, packed, padded, varying_axes
from featcache.readers.snapshot.padding import LABELS, padding_of


class PaddedExamples(list[Any]):
    """What a user's `collate` gets from a plan that pads with other values than 0. `featcache.torch.collate` asks."""

    pads: dict[str, Any]


def pads_of(plan: PlanExamples) -> dict[str, Any]:
    return {name: spec.pad for name, spec in plan.header.fetches.items() if spec.pad}


def with_pads(examples: list[Any], plan: PlanExamples) -> list[Any]:
    if pads := pads_of(plan):
        examples = PaddedExamples(examples)
        examples.pads = pads
    return examples


def checked_pad(name: str, pad: Any, dtype: np.dtype[Any], needed: Any) -> Any:
    """A fetch's pad for values that the user has given another dtype."""
    if pad and needed and dtype.kind in "biu" and not can_pad(pad, dtype):
        raise PlanError(
            f"{name!r} was made {dtype}, which cannot hold its pad of {pad}. Give it a wider dtype, or change the "
            "pad of its Fetch."
        )
    return pad if needed else 0


def custom_batch(
    examples: list[Any],
    marks: dict[str, Array],
    generators: Iterator[np.random.Generator],
    plan: PlanExamples,
    options: StreamOptions,
) -> Any:
    """A batch by way of the user's `transform` or `collate`. A transform takes one of `generators` for each example."""
    repeat = bool(marks["_repeat"][0])
    for example, index in zip(examples, marks["_position"].tolist(), strict=True):
        example["_position"] = index
        example["_repeat"] = repeat
    if (transform := options.transform) is not None:
        examples = [transform(example, rng) for example, rng in zip(examples, generators, strict=False)]
    if options.collate is not None:
        return options.collate(with_pads(examples, plan))
    return collated(examples, plan, options.packing) | marks


def collated(examples: Sequence[Any], plan: PlanExamples, packing: Packing) -> dict[str, Any]:
    """Numbers become an array and arrays are padded or joined, with `<name>_shape`; anything else stays a list."""
    batch: dict[str, Any] = {}
    kinds = {field.name: field.type for field in plan.header.scalars}
    for name, values in columns_of(examples, "transform").items():
        types = set(map(type, values))
        if types <= {int, float, bool} or all(map(is_number, values)):
            batch[name] = _numbers(values, kinds.get(name))
        elif types == {np.ndarray} or holds_arrays(values):
            batch = _stacked(name, values, plan, packing) | batch
        else:
            batch[name] = values
    return batch


def columns_of(examples: Sequence[Any], giver: str) -> dict[str, list[Any]]:
    """Each name's values. `giver` is what a message blames."""
    if examples and set(map(type, examples)) == {dict} and len(set(map(len, examples))) == 1:
        with contextlib.suppress(KeyError):
            return {name: [example[name] for example in examples] for name in examples[0]}
    for example in examples:
        if not isinstance(example, Mapping):
            raise PlanError(f"{giver} returned {brief(example)}. Return a dict, or use a collate of your own.")
        if example.keys() != examples[0].keys():
            odd = sorted(example.keys() ^ examples[0].keys(), key=str)
            raise PlanError(f"{giver} returned {some(odd)} for only some examples. Give the others None.")
    return {name: [example[name] for example in examples] for name in (examples[0] if examples else ())}


def is_number(value: Any) -> bool:
    if isinstance(value, int | float | np.number | np.bool_):
        return True
    return isinstance(value, np.generic) and value.dtype.name in EXTENDED_DTYPES


def holds_arrays(values: Sequence[Any]) -> bool:
    present = [value for value in values if value is not None]
    return bool(present) and all(is_array(value) and not isinstance(value, np.generic) for value in present)


def arrays_of(name: str, values: Sequence[Any], giver: str) -> tuple[list[Array | None], Ints, np.dtype[Any]]:
    """The values in NumPy, their shapes, which are 0 for a None, and the dtype that they must share."""
    arrays = [None if value is None else to_numpy(value) for value in values]
    kinds = {(array.dtype, array.ndim) for array in arrays if array is not None}
    if len(kinds) > 1:
        found = " and ".join(sorted(f"{dtype} with {axes} axes" for dtype, axes in kinds))
        raise PlanError(f"{giver} returned {name!r} as {found}. Return one kind, or use a collate of your own.")
    dtype, axes = kinds.pop()
    return arrays, np.array([(0,) * axes if one is None else one.shape for one in arrays], np.int64), dtype


def with_masks(plan: PlanExamples, examples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each example with a true `<name>_mask` over the varying axes of its tensors, which padding then extends."""
    for name, spec in plan.header.fetches.items():
        if spec.concat or (spec.ragged and not spec.listed):
            axes = varying_axes(spec, plan.sources)
            for example in examples:
                value = example[name]
                shape = [0 if value is None else value.shape[at] for at in axes]
                example[f"{name}_mask"] = np.full(shape, value is not None)
    return examples


def _numbers(values: Sequence[Any], stored: pa.DataType | None) -> Any:
    """A column of the plan that is still Python numbers of its kind gets the dtype that it has without a transform."""
    kinds = set(map(type, values))
    if stored is not None and kinds == {float} and pa.types.is_floating(stored):
        return np.array(values, dtype_of(stored))
    if stored is not None and kinds == {int} and pa.types.is_integer(stored):
        with contextlib.suppress(OverflowError):
            return np.array(values, dtype_of(stored))
    return np.array(values)


def _alike(values: Sequence[Any]) -> bool:
    """Whether these are NumPy arrays of one dtype and shape, as crops are, which need no padding."""
    if set(map(type, values)) != {np.ndarray}:
        return False
    shape = values[0].shape
    dtype = values[0].dtype
    return bool(shape) and all(value.shape == shape and value.dtype is dtype for value in values)


def _stacked(name: str, values: Sequence[Any], plan: PlanExamples, packing: Packing) -> dict[str, Any]:
    spec = plan.header.fetches.get(name)
    if packing == PADDED and name not in LABELS and _alike(values):
        stacked = np.array(values)
        if spec and not spec.ragged:
            return {name: stacked}
        return {
            name: stacked,
            f"{name}_shape": np.full((len(values), stacked.ndim - 1), stacked.shape[1:], np.int64),
        }
    arrays, shapes, dtype = arrays_of(name, values, "transform")
    axes = shapes.shape[1]
    uneven = (shapes != shapes[0]).any()
    pad = spec.pad if spec else 0
    if uneven or (spec.ragged if spec else axes):
        dtype, pad = padding_of(name, dtype, pad)
    pad = checked_pad(name, pad, dtype, packing.pad_to > 1 or uneven)
    stacked = padded(arrays, shapes.max(axis=0).tolist(), dtype, pad)
    present = np.array([array is not None for array in arrays])
    if not axes:
        shapes = present[:, None].astype(np.int64)
    if (not spec.ragged if spec else not axes) and (shapes == shapes[0]).all():
        return {name: stacked}
    varying: list[int] = []
    if axes and packing != PADDED:
        # The axes that the plan lets vary, or the first of a new array; and those that vary in this batch.
        declared = varying_axes(spec, plan.sources) if spec else (0,)
        differs = (shapes[present] != shapes[present][0]).any(axis=0)
        varying = [at for at in range(axes) if at in declared or differs[at]]
    return packed(name, stacked, shapes, varying, pad, packing) | {f"{name}_shape": shapes}
