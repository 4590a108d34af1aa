"""Deciding how an output is fetched, and refusing what could not be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, SchemaError, brief, choices
from featcache.format.manifests.plan_file import FetchColumn, FetchSpec
from featcache.format.memory.arrays import converted
from featcache.format.schema import Names, as_names
from featcache.format.tensor import DTYPES, dtype_name, is_float, named_axes, widens
from featcache.readers.snapshot.reader import SnapshotReader


def whole_fetch(source: SnapshotReader, number: int, column: str) -> FetchSpec:
    """The tensor as it is stored."""
    tensor = source.header.schema.tensors[column]
    return FetchSpec(
        (FetchColumn(number, column),), tensor.dtype, ragged=bool(named_axes(tensor)) or tensor.nullable
    )


def chosen_columns(source: SnapshotReader, columns: Names) -> tuple[pa.Schema, dict[str, FetchSpec]]:
    """The scalars and tensors that `columns=` names: by default all that are declared."""
    schema = source.header.schema
    names = as_names(columns) if columns is not None else schema.columns
    known = [*schema.columns, *schema.axes]
    for name in names:
        if name not in known:
            raise SchemaError(f"{source.header.url} has no column {brief(name)}. {choices(name, known)}")
    if not names:
        raise SchemaError("columns= is empty. Name at least one column, or leave it out to get all.")
    scalars = pa.schema([schema.plain.field(name) for name in names if name not in schema.tensors])
    fetches = {name: whole_fetch(source, 0, name) for name in names if name in schema.tensors}
    return scalars, fetches


def with_dtype(name: str, spec: FetchSpec, dtype: Any, pad: Any) -> FetchSpec:
    stored = spec.dtype
    try:
        wanted = stored if dtype is None else dtype_name(dtype)
    except SchemaError as error:
        raise PlanError(
            f"The fetch {name!r}: {error}", cause=f"the fetch {name!r} has no valid dtype"
        ) from None
    if not widens(DTYPES[stored], DTYPES[wanted]):
        raise _refusal(
            f"The fetch {name!r} asks for {wanted}, which cannot hold every {stored} value that is stored",
            "Ask for a wider dtype; if the loss is meant, cast the batch yourself.",
        )
    number = pad.item() if isinstance(pad, np.generic) else pad
    if not isinstance(number, int | float):
        raise _refusal(f"The fetch {name!r} has pad={brief(pad)}", "Give a number.")
    if not can_pad(number, DTYPES[wanted]):
        raise _refusal(
            f"The fetch {name!r} has pad={brief(number)}, which {wanted} cannot hold", "Give a wider dtype=."
        )
    return replace(spec, dtype=wanted, pad=float(number) if is_float(DTYPES[wanted]) else int(number))


def can_pad(number: int | float, dtype: np.dtype[Any]) -> bool:
    """A float dtype may round the number, but not to infinity or NaN."""
    if isinstance(number, int) and abs(number) >= 1 << 64:
        return False
    if converted(np.array([number]), dtype, by_value=True) is not None:
        return True
    with np.errstate(all="ignore"):
        return is_float(dtype) and math.isfinite(number) and bool(np.isfinite(np.float64(number).astype(dtype)))


def check_names(scalars: Sequence[str], fetches: dict[str, FetchSpec]) -> None:
    """Every entry of a batch must have a name of its own."""
    seen = dict.fromkeys(("_position", "_repeat"), "featcache's own column")
    entries = [(name, f"the column {name!r}") for name in scalars]
    for name, spec in fetches.items():
        entries += [(name, f"the fetch {name!r}")]
        entries += [(f"{name}_shape", f"the shapes of {name!r}")] if spec.ragged else []
        entries += [(f"{name}_lengths", f"the lengths of {name!r}")] if spec.listed else []
        entries += [(f"{name}_valid", f"the valid steps of {name!r}")] if spec.edge else []
    for name, meaning in entries:
        if name in seen or name.startswith(("_row:", "_start:", "_stop:")):
            raise _refusal(
                f"A batch would hold both {seen.get(name, 'a reference')} and {meaning} as {name!r}",
                "Leave one out, or rename it with AS.",
            )
        seen[name] = meaning


def _refusal(cause: str, remedy: str) -> PlanError:
    return PlanError(f"{cause}. {remedy}", cause=cause)
