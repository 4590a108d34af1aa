"""One tensor column of a batch, from what the user gave to checked bytes and shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import SchemaError, brief
from featcache.format.memory.arrays import converted, first_not_finite, is_array, to_numpy
from featcache.format.memory.int8 import encoded
from featcache.format.memory.rows import Array, Flags, Ints, Values, bounds_of, ints_of, one_array
from featcache.format.scalars import is_list
from featcache.format.tensor import DTYPES, MOST_VALUE_BYTES, Tensor, limited_bytes

Place = Callable[[int], str]
Flattened = tuple[Array, Ints, Flags, bool]
"""All values end to end, each row's shape, which rows are not null, and whether the values are borrowed."""


def tensor_column(tensor: Tensor, given: Any, place: Place) -> tuple[Values, Ints]:
    """The bytes to store, and each row's shape. This is the only place where numbers are rounded to int8."""
    flat, shapes, valid, borrowed = checked_numbers(tensor, given, place)
    if tensor.encoding == "int8":
        return encoded(flat, shapes, valid), shapes
    sizes = shapes.prod(axis=1) * valid * flat.itemsize
    return Values.packed(flat.view(np.uint8), sizes, valid, borrowed=borrowed), shapes


def checked_numbers(tensor: Tensor, given: Any, place: Place) -> Flattened:
    """`given` is a batched array, a sequence of arrays and None, or Arrow lists. `place` names a row."""
    if isinstance(given, pa.Array | pa.ChunkedArray):
        flat, shapes, valid, borrowed = _from_arrow(tensor, one_array(given), place)
    elif is_array(given) and given.dtype != object:
        flat, shapes, valid, borrowed = _from_batch(tensor, given, place)
    else:
        flat, shapes, valid, borrowed = _from_rows(tensor, given, place)
    if not tensor.nullable and not valid.all():
        raise SchemaError(
            f"{place(int(valid.argmin()))} is None. Give it a value, or declare the tensor with nullable=True."
        )
    if tensor.finite and (at := first_not_finite(flat)) is not None:
        row = int(np.searchsorted(bounds_of(shapes.prod(axis=1) * valid), at, "right")) - 1
        remedy = 'finite=False, and without encoding="int8"' if tensor.encoding == "int8" else "finite=False"
        raise SchemaError(
            f"{place(row)} holds {flat[at]}. Look for an overflow of {tensor.dtype} or a bad input; "
            f"to store such values, declare the tensor with {remedy}."
        )
    return flat, shapes, valid, borrowed


def _from_batch(tensor: Tensor, given: Any, place: Place) -> Flattened:
    _check_shape(tensor, tuple(given.shape[1:]), place, 0)
    array = _typed(tensor, _array(given, place, 0), place, 0)
    shapes = np.empty((len(array), array.ndim - 1), np.int64)
    shapes[:] = array.shape[1:]
    return np.ascontiguousarray(array).reshape(-1), shapes, np.ones(len(array), bool), True


def _from_rows(tensor: Tensor, given: Any, place: Place) -> Flattened:
    shapes = np.zeros((len(given), len(tensor.shape)), np.int64)
    valid = np.zeros(len(given), bool)
    arrays = []
    for row, value in enumerate(given):
        if value is None:
            continue
        array = _array(value, place, row)
        python = not is_array(value)
        if python and array.shape == (0,) and tensor.shape and isinstance(tensor.shape[0], str):
            array = array.reshape([0 if isinstance(axis, str) else axis for axis in tensor.shape])
        _check_shape(tensor, array.shape, place, row)
        arrays.append(_typed(tensor, array, place, row, by_value=python).ravel())
        shapes[row] = array.shape
        valid[row] = True
    if len(arrays) == 1:
        return arrays[0], shapes, valid, True
    # Arrow's allocator uses freed pages again. With malloc's fresh ones, the faults cost more than the copy.
    memory = np.frombuffer(pa.allocate_buffer(sum(array.nbytes for array in arrays)), np.uint8)
    flat = memory.view(DTYPES[tensor.dtype])
    if arrays:
        np.concatenate(arrays, out=flat)
    return flat, shapes, valid, False


def _from_arrow(tensor: Tensor, given: pa.Array, place: Place) -> Flattened:
    """Lists nested as deep as the shape, or flat ones where at most one axis is named."""
    valid = given.is_valid().to_numpy(zero_copy_only=False)
    if not valid.any():
        return _from_rows(tensor, [None] * len(given), place)
    values = given.drop_null()
    counts = valid.astype(np.int64)
    axes = []
    while is_list(values.type) and not values.null_count:
        lengths = ints_of(pc.list_value_length(values))
        owners = np.repeat(np.arange(len(given)), counts)
        size = np.zeros(len(given), np.int64)
        size[owners] = lengths
        if (uneven := size[owners] != lengths).any():
            raise SchemaError(
                f"{place(int(owners[uneven.argmax()]))} holds lists of different lengths. Pad them to one."
            )
        axes.append((size, counts > 0))
        values = values.flatten()
        counts = counts * size
    if values.null_count:
        first = int(values.is_null().to_numpy(zero_copy_only=False).argmax())
        row = int(np.searchsorted(bounds_of(counts), first, "right")) - 1
        raise SchemaError(f"{place(row)} has a null among its values. Fill it in.")
    declared = np.array([axis if isinstance(axis, int) else 0 for axis in tensor.shape], np.int64)
    shapes = np.tile(declared, (len(given), 1))
    if len(axes) == len(declared):
        for at, (size, known) in enumerate(axes):
            shapes[known, at] = size[known]
    elif len(axes) == 1 and (declared == 0).sum() <= 1:
        shapes[:, declared == 0] = (counts // declared[declared > 0].prod())[:, None]
    if (wrong := valid & (shapes.prod(axis=1) != counts)).any():
        row = int(wrong.argmax())
        raise _misshapen(tensor, tuple(int(size[row]) for size, _ in axes), place, row)
    odd = valid & ((declared > 0) & (shapes != declared)).any(axis=1)
    for row in (int(odd.argmax() if odd.any() else valid.argmax()), int(counts.argmax())):
        if valid[row]:
            _check_shape(tensor, tuple(shapes[row].tolist()), place, row)
    flat = values.to_numpy(zero_copy_only=False) if len(values) else np.empty(0, DTYPES[tensor.dtype])
    # A table made from Python's numbers has 64-bit types whatever they were meant as.
    return _typed(tensor, flat, place, 0, by_value=flat.itemsize == 8), shapes, valid, True


def _array(value: Any, place: Place, row: int) -> Array:
    try:
        if isinstance(value, str | bytes | Mapping):
            raise TypeError(f"it is {brief(value)}")
        return to_numpy(value)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise SchemaError(
            f"{place(row)} is not an array of numbers: {str(error)[:200].rstrip('.')}. "
            "Give a dense NumPy array or torch tensor."
        ) from None


def _typed(tensor: Tensor, array: Array, place: Place, row: int, *, by_value: bool = False) -> Array:
    result = converted(array, DTYPES[tensor.dtype], by_value=by_value)
    if result is None:
        raise SchemaError(
            f"{place(row)} is {array.dtype.name}, but is declared as {tensor.dtype}, which cannot hold all its "
            f"values. If the loss is meant, cast it yourself: .astype({tensor.dtype!r}) or "
            f".to(torch.{tensor.dtype})."
        )
    return result


def _check_shape(tensor: Tensor, shape: tuple[int, ...], place: Place, row: int) -> None:
    if len(shape) != len(tensor.shape) or any(
        size != axis for size, axis in zip(shape, tensor.shape, strict=True) if isinstance(axis, int)
    ):
        raise _misshapen(tensor, shape, place, row)
    if (size := limited_bytes(tensor, shape)) > MOST_VALUE_BYTES:
        raise SchemaError(
            f"{place(row)} takes {size:,} bytes, over the limit of {MOST_VALUE_BYTES:,} for one value. "
            "Split it over several rows or columns."
        )


def _misshapen(tensor: Tensor, shape: tuple[int, ...], place: Place, row: int) -> SchemaError:
    return SchemaError(
        f"{place(row)} has shape {list(shape)}, but is declared as {list(tensor.shape)}. "
        "Reshape it, or declare the axis that varies by a name."
    )
