"""The declaration of a tensor column."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from featcache.format.errors import SchemaError, brief, choices

Size = TypeVar("Size", int, npt.NDArray[Any])
MOST_VALUE_BYTES = 2_000_000_000
MOST_AXES = 16

LIST_DTYPES = ("float16", "float32", "float64", "int32", "int64", "uint32", "uint64")
EXTENDED_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
NUMPY_DTYPES = (*LIST_DTYPES, "int8", "int16", "uint8", "uint16", "bool")
ENCODINGS = ("list", "bytes", "zstd", "int8")
INT8_DTYPES = ("float32", "float16", "bfloat16")
BLOCK_VALUES = 32
"""In the int8 encoding, this many values along the last axis share a scale."""
SCALE_BYTES = 2


def _defining(name: str) -> Any:
    """The module that defines a dtype. Importing ml_dtypes takes a second, so it waits until it is needed."""
    return np if name in NUMPY_DTYPES else importlib.import_module("ml_dtypes")


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """The NumPy dtype of each name. A dtype is looked up on first use, so that ml_dtypes is imported only then."""

    def __init__(self) -> None:
        self._found: dict[str, np.dtype[Any] | None] = dict.fromkeys([*NUMPY_DTYPES, *EXTENDED_DTYPES])

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if (dtype := self._found[name]) is None:
            dtype = self._found[name] = np.dtype(
                name if name in NUMPY_DTYPES else getattr(_defining(name), name)
            )
        return dtype

    def __contains__(self, name: object) -> bool:
        return name in self._found

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)


DTYPES = _Dtypes()


def dtype_name(dtype: Any) -> str:
    """The format's name for a dtype given as text, or as NumPy or torch has it."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES and not isinstance(dtype, str | None):
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = str(dtype)
    if name not in DTYPES:
        raise SchemaError(f"{brief(dtype)} is not a tensor dtype. {choices(name, DTYPES)}")
    # Loaded now, so that forked workers do not each load it.
    return DTYPES[name].name


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def _limits(dtype: np.dtype[Any]) -> Any:
    return _defining(dtype.name).finfo(dtype)


def widens(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether every value of `source` is a value of `target`."""
    if source == target or source.kind == "b":
        return True
    if is_float(source):
        if not is_float(target):
            return False
        narrow, wide = _limits(source), _limits(target)
        return target.itemsize > source.itemsize and narrow.nmant <= wide.nmant and narrow.nexp <= wide.nexp
    if is_float(target):
        return bool(np.iinfo(source).max <= 2 ** (_limits(target).nmant + 1))
    return bool(np.can_cast(source, target))


@dataclass(frozen=True, slots=True, init=False)
class Tensor:
    """Declares a column that holds an array in each row, such as `Tensor("float16", ["T", 768])`.

    Args:
        dtype: The type of the numbers, as a name such as `"bfloat16"`, or as a NumPy or torch dtype.
        shape: The axes. Each is a size, or a name such as `"T"` if the size varies from row to row. The cache
            stores a named axis as an integer column of that name, which SQL can filter and sort by.
        nullable: Whether a row may hold `None` in place of an array.
        finite: Whether writing refuses NaN and infinity.
        encoding: How the numbers are stored. `"list"` shows them as numbers to every Parquet engine, and is
            the default where Parquet has the dtype. `"bytes"` is the default for the other dtypes. `"zstd"`
            compresses each array, which must then be read whole. `"int8"` rounds float32, float16 or
            bfloat16 numbers to 8 bits, with one scale for each 32 along the last axis. That takes 0.53 of the
            space of 16-bit numbers, and changes them by about 1%. You still write and read `dtype`.
    """

    dtype: str
    shape: tuple[int | str, ...]
    nullable: bool
    finite: bool
    encoding: str

    def __init__(
        self,
        dtype: Any,
        shape: Sequence[int | str],
        *,
        nullable: bool = False,
        finite: bool = True,
        encoding: str | None = None,
    ) -> None:
        name = dtype_name(dtype)
        encoding = encoding or ("list" if name in LIST_DTYPES else "bytes")
        if encoding not in ENCODINGS:
            raise SchemaError(f"{brief(encoding)} is not an encoding. {choices(encoding, ENCODINGS)}")
        if encoding == "list" and name not in LIST_DTYPES:
            raise SchemaError(f'Parquet has no list of {name}. Use encoding="bytes" or "zstd".')
        if isinstance(shape, str) or not isinstance(shape, Sequence) or len(shape) > MOST_AXES:
            raise SchemaError(
                f'A shape is a list of at most {MOST_AXES} axes, like ["T", 64], not {brief(shape)}.'
            )
        if encoding == "int8":
            _check_int8(name, shape, finite)
        values = (name, tuple(map(_axis, shape)), bool(nullable), bool(finite), encoding)
        for field, value in zip(("dtype", "shape", "nullable", "finite", "encoding"), values, strict=True):
            object.__setattr__(self, field, value)
        if limited_bytes(self, _least_shape(self)) > MOST_VALUE_BYTES:
            raise SchemaError(
                f"A {name} tensor of shape {list(shape)} is over the limit of {MOST_VALUE_BYTES:,} bytes. "
                "Split it over several rows or columns."
            )


def _check_int8(dtype: str, shape: Sequence[int | str], finite: bool) -> None:
    if dtype not in INT8_DTYPES:
        raise SchemaError(
            f'encoding="int8" is for float32, float16 and bfloat16, not {dtype}. '
            "Declare one of those, or leave the encoding out."
        )
    if not shape:
        raise SchemaError(
            'encoding="int8" needs a shape with at least one axis, since it would make a single number larger. '
            "Leave the encoding out."
        )
    if not finite:
        raise SchemaError(
            'encoding="int8" cannot store NaN or infinity. Leave out finite=False, or leave the encoding out.'
        )


def _axis(axis: Any) -> int | str:
    if isinstance(axis, str):
        return axis
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or operator.index(axis) < 1:
        raise SchemaError(
            f'An axis is a size of 1 or more, or a name such as "T" if it varies, not {brief(axis)}.'
        )
    return operator.index(axis)


def named_axes(tensor: Tensor) -> list[str]:
    return list(dict.fromkeys(axis for axis in tensor.shape if isinstance(axis, str)))


def _least_shape(tensor: Tensor) -> list[int]:
    return [axis if isinstance(axis, int) else 1 for axis in tensor.shape]


def line_bytes(width: Size) -> Size:
    """What the int8 encoding stores for `width` values along the last axis: a byte for each, and their scales."""
    size: Size = width + (width + BLOCK_VALUES - 1) // BLOCK_VALUES * SCALE_BYTES
    return size


def value_bytes(tensor: Tensor, shape: Sequence[int]) -> int:
    """The bytes stored for a value of this shape, before any compression."""
    if tensor.encoding == "int8":
        return math.prod(shape[:-1]) * line_bytes(shape[-1])
    return math.prod(shape) * DTYPES[tensor.dtype].itemsize


def stored_bytes(tensor: Tensor, shapes: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """`value_bytes` for each row of `shapes`."""
    sizes: npt.NDArray[Any] = (
        shapes[:, :-1].prod(axis=1) * line_bytes(shapes[:, -1])
        if tensor.encoding == "int8"
        else shapes.prod(axis=1) * DTYPES[tensor.dtype].itemsize
    )
    return sizes


def fixed_bytes(tensor: Tensor) -> int:
    """`value_bytes` where the named axes are all 1."""
    return value_bytes(tensor, _least_shape(tensor))


def limited_bytes(tensor: Tensor, shape: Sequence[int]) -> int:
    """What `MOST_VALUE_BYTES` limits: the size of a value in memory or as stored, whichever is larger."""
    return max(math.prod(shape) * DTYPES[tensor.dtype].itemsize, value_bytes(tensor, shape))


def has_size_column(tensor: Tensor) -> bool:
    """Whether the tensor needs a `_size_` column, because its axes do not tell how many bytes a row stores."""
    return tensor.nullable or tensor.encoding == "zstd"


def is_regular(tensor: Tensor) -> bool:
    """Whether every row stores the same number of bytes."""
    return not named_axes(tensor) and not has_size_column(tensor)


def prefix_bytes(tensor: Tensor) -> int:
    """The bytes before each value in a page: Parquet puts a length before each BYTE_ARRAY."""
    return 0 if tensor.encoding == "list" else 4


def arrow_field(name: str, tensor: Tensor) -> pa.Field:
    """The tensor's column as engines see it."""
    if tensor.encoding != "list":
        return pa.field(name, pa.binary(), tensor.nullable)
    element = pa.field("element", pa.from_numpy_dtype(DTYPES[tensor.dtype]), nullable=False)
    length = fixed_bytes(tensor) // DTYPES[tensor.dtype].itemsize if is_regular(tensor) else -1
    return pa.field(name, pa.list_(element, length), tensor.nullable)
