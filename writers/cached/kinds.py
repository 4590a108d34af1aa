"""The type of a column, from some of its values."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import pyarrow as pa

from featcache.format.errors import SchemaError, brief
from featcache.format.memory.arrays import is_array, row_values, to_numpy
from featcache.format.scalars import NAMES, PYTHON, SIMPLE, sort_of
from featcache.format.tensor import DTYPES, Tensor, dtype_name, widens
from featcache.writers.cached.unpad import Unpadded
from featcache.writers.tables.casts import widen

Kind: TypeAlias = pa.DataType | Tensor
NULL = pa.null()
EMPTY = pa.list_(NULL)
VARIES = "?"
"""An axis that has no name yet."""


def kinds_of(name: str, column: Any) -> list[Kind]:
    """The narrowest type for each row of a column."""
    rows = row_values(column)
    try:
        return [_kind_of(value, isinstance(column, Unpadded)) for value in rows]
    except (pa.ArrowException, OverflowError, TypeError, SchemaError) as error:
        raise SchemaError(
            f"The column {brief(name)} holds values that cannot be stored: {str(error)[:300].rstrip('.')}. "
            "Give numbers, text, bytes, lists or dicts of those, or arrays."
        ) from None


def _kind_of(value: Any, varies: bool) -> Kind:
    if isinstance(value, list | tuple) and value:
        with contextlib.suppress(ValueError):
            if (array := to_numpy(value)).dtype.name in DTYPES:
                value = array
    if is_array(value):
        array = to_numpy(value)
        if array.dtype.kind in "OSUM":
            value = array.tolist()
        elif array.ndim:
            axes = [VARIES if not size or (varies and not at) else size for at, size in enumerate(array.shape)]
            return Tensor(array.dtype, axes)
        else:
            return SIMPLE.get(dtype_name(array.dtype), pa.float32())
    return pa.array([value]).type


def joined(kinds: Sequence[Kind], first_decides: bool = False) -> Kind:
    """The narrowest type that holds the most common family of `kinds`. Kinds of other families come from bad items."""
    known = [kind for kind in kinds if isinstance(kind, Tensor) or kind not in (NULL, EMPTY)]
    others = [kind for kind in kinds if not isinstance(kind, Tensor)]
    if not known:
        return EMPTY if EMPTY in others else NULL
    family = _family(known[0]) if first_decides else Counter(map(_family, known)).most_common(1)[0][0]
    kind = functools.reduce(_both, [kind for kind in known if _family(kind) == family])
    if not isinstance(kind, Tensor):
        return kind
    shape = list(kind.shape)
    if EMPTY in others and shape and isinstance(shape[0], int):
        shape[0] = VARIES
    return dataclasses.replace(kind, shape=tuple(shape), nullable=kind.nullable or NULL in others)


def _family(kind: Kind) -> Any:
    return len(kind.shape) if isinstance(kind, Tensor) else sort_of(kind)


def _both(one: Kind, other: Kind) -> Kind:
    if not isinstance(one, Tensor):
        return widen(one, other) or one
    sizes = zip(one.shape, other.shape, strict=True)
    shape = tuple(a if a == b or isinstance(a, str) else VARIES for a, b in sizes)
    names = (one.dtype, other.dtype, "float32", "float64")
    wide = (n for n in names if widens(DTYPES[one.dtype], DTYPES[n]) and widens(DTYPES[other.dtype], DTYPES[n]))
    dtype = next(wide, "float64")
    encoding = one.encoding if dtype == one.dtype else None
    return Tensor(dtype, shape, nullable=one.nullable, finite=one.finite, encoding=encoding)


def with_names(name: str, kind: Kind, taken: Collection[str]) -> Kind:
    """Name the axes that vary: `x_length` if the column `x` has one, and else `x_size0`, `x_size1` and so on."""
    if not isinstance(kind, Tensor):
        return kind
    shape = list(kind.shape)
    alone = sum(isinstance(axis, str) for axis in kind.shape) == 1
    for at, axis in enumerate(shape):
        if axis == VARIES:
            axis = f"{name}_length" if alone else f"{name}_size{at}"
            while axis.lower() in {other.lower() for other in taken}:
                axis += "_"
            shape[at] = axis
    return dataclasses.replace(kind, shape=tuple(shape))


def as_code(name: str, kind: Kind) -> str:
    """The `columns=` that declares this column."""
    if isinstance(kind, Tensor):
        nullable = ", nullable=True" if kind.nullable else ""
        code = f'fc.Tensor("{kind.dtype}", {json.dumps(kind.shape)}{nullable})'
    else:
        code = _scalar_code(kind)
    return f"columns={{{json.dumps(name)}: {code}}}"


def _scalar_code(kind: pa.DataType) -> str:
    builtin = {name: python.__name__ for python, name in PYTHON.items() if python.__module__ == "builtins"}
    return builtin.get(NAMES.get(kind, "")) or _arrow_code(kind)


def _arrow_code(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"pa.list_({_arrow_code(kind.value_type)})"
    if pa.types.is_struct(kind):
        return (
            f"pa.struct({{{', '.join(f'{json.dumps(each.name)}: {_arrow_code(each.type)}' for each in kind)}}})"
        )
    if pa.types.is_timestamp(kind):
        return f"pa.timestamp({kind.unit!r}, {kind.tz!r})"
    return "pa.bool_()" if kind == pa.bool_() else f"pa.{NAMES.get(kind, 'string')}()"
