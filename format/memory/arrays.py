"""Arrays as people hand them over: from any library, and converted only where no value changes."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from featcache.format.memory.rows import Array
from featcache.format.tensor import DTYPES, EXTENDED_DTYPES, is_float, widens

# The least bit pattern, without the sign, that is not a finite number.
NOT_FINITE = {"float8_e4m3fn": 0x7F, "float8_e5m2": 0x7C, "float16": 0x7C00, "bfloat16": 0x7F80}
NOT_FINITE |= {"float32": 0x7F80 << 16, "float64": 0x7FF0 << 48}
SCAN_VALUES = 1 << 18


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def row_values(column: Any) -> Any:
    """A column's value for each row: Arrow as a list, any other array as NumPy's, and the rest as it is."""
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    return to_numpy(column) if is_array(column) else column


def to_numpy(value: Any) -> Array:
    """A NumPy or torch array on any device, or a list of those, as a NumPy array. It shares memory where it can."""
    if type(value) is np.ndarray:
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        name = str(value.dtype).removeprefix("torch.")
        if name not in EXTENDED_DTYPES:
            return np.asarray(value.numpy(force=True))
        bits = torch.int16 if name == "bfloat16" else torch.uint8
        return np.asarray(value.detach().resolve_neg().view(bits).numpy(force=True)).view(DTYPES[name])
    if torch is not None and isinstance(value, list | tuple) and _holds_tensors(value, torch.Tensor):
        # NumPy cannot itself read a tensor that is on a GPU, needs gradients or has a dtype that NumPy lacks.
        return np.stack([to_numpy(part) for part in value])
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("it has masked values")
    return np.asarray(value)


def _holds_tensors(value: Any, tensor: type) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, tensor)


def converted(array: Array, dtype: np.dtype[Any], *, by_value: bool = False) -> Array | None:
    """`array` as `dtype`, or None if that could lose something.

    Floats are judged by their dtype, so that a cast does not pass or fail by the luck of a batch. Integers
    are judged by their values, and so is everything with `by_value`, which suits Python's own numbers.
    """
    if array.dtype == dtype:
        return array
    source = array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else array.dtype
    if source.name not in DTYPES:
        return None
    if widens(source, dtype) or (by_value and not array.size):
        return array.astype(dtype)
    if source.kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        fits = not array.size or (limits.min <= int(array.min()) and int(array.max()) <= limits.max)
        return array.astype(dtype) if fits else None
    if not by_value:
        return None
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        back = result.astype(source)
        same_sign = ((result.astype(np.float64) < 0) == (array < 0)).all()
    return result if same_sign and np.array_equal(back, array, equal_nan=True) else None


def first_not_finite(flat: Array) -> int | None:
    """The index of the first NaN or infinity. Comparing bits as integers is many times faster."""
    if not (name := _float_name(flat.dtype)):
        return None
    width = flat.dtype.itemsize
    least = NOT_FINITE.get(name)
    for start in range(0, len(flat), SCAN_VALUES):
        part = flat[start : start + SCAN_VALUES]
        signed = part.view(f"i{width}")
        unsigned = part.view(f"u{width}")
        if least is None:
            found = signed.min() == -128
        else:
            found = signed.max() >= least or unsigned.max() >= least + (1 << 8 * width - 1)
        if found:
            return start + int(np.argmin(np.isfinite(part)))
    return None


@functools.lru_cache(64)
def _float_name(dtype: np.dtype[Any]) -> str | None:
    """NumPy works out a dtype's name anew each time, which takes longer than scanning a small batch."""
    return dtype.name if is_float(dtype) else None
