"""What an encoder written for a DataLoader returns, as the columns that a build takes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import SchemaError, brief
from featcache.format.memory.arrays import is_array, to_numpy
from featcache.format.memory.device import finish_device_work
from featcache.format.memory.rows import Flags
from featcache.writers.cached.unpad import INVERTED, Unpadded, mask_digest
from featcache.writers.encode.calls import ColumnMismatch
from featcache.writers.encode.options import Encode
from featcache.writers.event_loop import awaited
from featcache.writers.identity.as_json import is_a
from featcache.writers.tables.read import read_table

FEATURES = "features"


def encoded(encode: Encode, batch: Any, declared: Collection[str] = ()) -> Any:
    """Call `encode` without gradients. Gives a dict of columns, a list of row dicts or a table.

    A NaN that `encode` made in a single number is refused, except in the `declared` columns.
    """
    torch = sys.modules.get("torch")
    given = _shallow_copy(batch)
    with torch.no_grad() if torch else contextlib.nullcontext():
        result = _as_columns(awaited(encode(batch)))
    _check_masks(given, result)
    _check_numbers(given, result, declared)
    return result


def _as_columns(result: Any) -> Any:
    if isinstance(result, Mapping):
        return {name: _column(name, values) for name, values in result.items()}
    if isinstance(result, list) and all(isinstance(row, Mapping) for row in result):
        return [{name: _value(value) for name, value in row.items()} for row in result]
    if hasattr(result, "__arrow_c_stream__"):
        return read_table(result, what="What encode returned")
    if is_array(result) or isinstance(result, list):
        return {FEATURES: _column(FEATURES, result)}
    raise ColumnMismatch(
        f"encode returned {brief(result)}, of type {type(result).__name__}. Return a tensor, or a dict that names each "
        'column, such as {"x": features, "labels": labels}.'
    )


def _check_masks(batch: Any, result: Any) -> None:
    """`fc.unpad` cannot always tell that a mask is inverted, but the batch's own mask shows it."""
    if not (isinstance(batch, dict) and is_array(batch.get("attention_mask")) and isinstance(result, dict)):
        return
    masks = {name: rows.mask for name, rows in result.items() if isinstance(rows, Unpadded) and rows.mask}
    for name, mask in masks.items():
        if (inverse := to_numpy(batch["attention_mask"]) == 0).size and mask == mask_digest(inverse):
            raise ColumnMismatch(
                f"The column {brief(name)} was cut by the inverse of attention_mask. {INVERTED}"
            )


def as_rows(items: Any) -> Any:
    """The encoder that stores the items themselves."""
    return [_row(item) for item in items] if isinstance(items, list) else items


def _row(item: Any) -> Mapping[str, Any]:
    if isinstance(item, tuple):
        names = getattr(item, "_fields", None) or [f"item_{at}" for at in range(len(item))]
        return dict(zip(names, item, strict=True))
    if isinstance(item, Mapping):
        return item
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return {FEATURES: item}


def _column(name: str, values: Any) -> Any:
    if isinstance(values, Mapping) or is_a(values, "transformers", "Cache"):
        raise ColumnMismatch(
            f"encode returned a {type(values).__name__} as the column {brief(name)}. Return only tensors, arrays "
            'and lists with one value for each item, as in {"x": output.last_hidden_state}.'
        )
    if getattr(values, "is_nested", False):
        return Unpadded(values.unbind())
    return [_value(value) for value in values] if type(values) in (list, tuple) else values


def _value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not is_a(value, "PIL.Image", "Image"):
        return value
    # The pixels of a palette image are only numbers of colours.
    return np.asarray(value.convert() if value.mode == "P" else value)


def _shallow_copy(batch: Any) -> Any:
    """The batch as it is now, since encoders often pop its fields."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, list):
        return [dict(item) if type(item) is dict else item for item in batch]
    return batch


def _check_numbers(batch: Any, result: Any, declared: Collection[str]) -> None:
    """Refuse a NaN that the encoder made in a single number. One that an item holds, as for no label, is data."""
    for name, values in _number_columns(result):
        if name in declared or not (found := _nans(values)).any():
            continue
        if (made := found & ~_nans_given(batch, len(found))).any():
            raise SchemaError(
                f"encode returned NaN in the column {brief(name)}, for item {int(made.argmax())} of the batch. Look "
                f"for a division by zero or an overflow. To store such values, declare columns={{{name!r}: float}}."
            )


def _number_columns(result: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(result, dict):
        return result.items()
    if isinstance(result, list):
        names = dict.fromkeys(name for row in result for name in row)
        return [(name, [row.get(name) for row in result]) for name in names]
    return zip(result.column_names, result.columns, strict=True)


def _nans(values: Any) -> Flags:
    """For each row of a column, whether it is a single NaN. Empty for a column of anything but single floats."""
    if isinstance(values, list | tuple):
        return np.array([_is_nan(value) for value in values], bool)
    if isinstance(values, pa.Array | pa.ChunkedArray) and pa.types.is_floating(values.type):
        return np.asarray(pc.is_nan(values).fill_null(False))
    if is_array(values) and len(values.shape) == 1 and "float" in str(values.dtype):
        finish_device_work()
        return np.isnan(to_numpy(values))
    return np.empty(0, bool)


def _is_nan(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    if getattr(value, "shape", None) != () or "float" not in str(getattr(value, "dtype", "")):
        return False
    finish_device_work()
    return math.isnan(value)


def _nans_given(batch: Any, rows: int) -> Flags:
    """Which items of a batch hold a NaN as a single number. The batch may be collated, or a list of items."""
    found = np.zeros(rows, bool)
    if is_array(batch):
        # A column of single numbers may have been collated to the shape [rows, 1].
        if math.prod(batch.shape) == rows and len(single := _nans(to_numpy(batch).reshape(-1))):
            return single
        return found
    if isinstance(batch, list | tuple) and len(batch) == rows:
        found |= [_holds_nan(item) for item in batch]
    for field in _fields(batch):
        found |= _nans_given(field, rows)
    return found


def _holds_nan(item: Any) -> bool:
    return _is_nan(item) or any(map(_holds_nan, _fields(item)))


def _fields(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return value if isinstance(value, list | tuple) else ()
