"""Arrow's and Ray Data's extension types for tensors, as nested lists that have their shapes."""

from __future__ import annotations

import io
import json
import pickle
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import SchemaError, brief
from featcache.format.memory.rows import Array, bounds_of, ints_of, one_array
from featcache.writers.tables.casts import plain_column
from featcache.writers.tables.parquet import periods_as_text

_RAY_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_RAGGED = "ray.data.arrow_variable_shaped_tensor"
_FIXED = "arrow.fixed_shape_tensor"
_RAGGED = "arrow.variable_shape_tensor"


class _Numbers(pickle.Unpickler):
    """Ray 2.49 to 2.54 pickle a tuple of sizes. With no class or function to be had, a pickle can run nothing."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError


def plain(field: pa.Field, column: pa.Array, location: str) -> pa.Array:
    """`column` without extension types. One that holds tensors gets an axis of lists for each of theirs."""
    place = f"Column {brief(field.name)} of {location}"
    name, about = _extension(field)
    column = periods_as_text(field, column, place)
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if name in (_FIXED, _RAGGED) and (order := about.get("permutation")) and order != sorted(order):
        raise SchemaError(f"{place} holds tensors with permuted axes. Write them in C order.")
    if name in (_RAY_RAGGED, _RAGGED):
        present = column.drop_null()
        data = present.field("data")
        sizes = present.field("shape")
        rank = len(sizes[0]) if len(sizes) else 1
        shapes = ints_of(sizes.flatten().cast(pa.int64())).reshape(len(sizes), rank)
        if (shapes < 0).any() or (shapes.prod(axis=1) != ints_of(data.value_lengths().cast(pa.int64()))).any():
            raise ValueError(f"the shapes in {brief(field.name)} are not those of its values")
        column = _with_nulls(nested_lists(data.flatten(), shapes), column)
    elif name in (*_RAY_FIXED, _FIXED):
        shape = about["shape"] if name == _FIXED else about
        if not isinstance(shape, list | tuple):
            raise SchemaError(f"The shape of {place} cannot be read. Write it again with a newer Ray.")
        if len(shape) > 1 and 0 not in shape:
            values = column.drop_null().flatten()
            for size in reversed(shape):
                values = pa.FixedSizeListArray.from_arrays(values, size)
            column = _with_nulls(values, column)
    return one_array(plain_column(pa.chunked_array([column])))


def nested_lists(values: pa.Array, shapes: Array) -> pa.Array:
    """A row of nested lists for each of `shapes`, from the values of all rows end to end."""
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        values = pa.LargeListArray.from_arrays(bounds_of(lengths), values)
    return values


def spread(present: pa.Array, valid: Array) -> pa.Array:
    """The rows `present` at the places that are `valid`, and nulls between them."""
    return present if valid.all() else present.take(pa.array(valid.cumsum() - 1, mask=~valid))


def _with_nulls(present: pa.Array, column: pa.Array) -> pa.Array:
    return spread(present, column.is_valid().to_numpy(zero_copy_only=False))


def _extension(field: pa.Field) -> tuple[str, Any]:
    """The name and parameters of an extension type. Ray's are known to pyarrow only once Ray is imported."""
    kind = field.type
    metadata = field.metadata or {}
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name in _RAY_FIXED:
            return kind.extension_name, kind.shape
        return kind.extension_name, {name: getattr(kind, name, None) for name in ("shape", "permutation")}
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    about = metadata.get(b"ARROW:extension:metadata") or b"{}"
    try:
        pickled = name in _RAY_FIXED and about.startswith(b"\x80")
        return name, _Numbers(io.BytesIO(about)).load() if pickled else json.loads(about)
    except (ValueError, EOFError, pickle.UnpicklingError):
        return name, {}
