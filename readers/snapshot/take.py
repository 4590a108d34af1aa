"""`get` and `take`: a few rows by address, through the same gather as batches."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, brief
from featcache.format.manifests.plan_file import PlanHeader, reference_array
from featcache.format.memory.rows import Ints
from featcache.format.schema import Names
from featcache.readers.snapshot.fetches import chosen_columns
from featcache.readers.snapshot.located import Batch, LocatedExamples
from featcache.readers.snapshot.padding import with_padding
from featcache.readers.snapshot.reader import SnapshotReader


def take_batch(source: SnapshotReader, addresses: Ints, columns: Names) -> Batch:
    """The rows, padded as a plan's batches are."""
    header, table = _described(source, addresses, columns, None, None)
    return LocatedExamples(with_padding(header), [source], table, "once").batch(0, len(addresses))


def take_rows(
    source: SnapshotReader,
    addresses: Ints,
    columns: Names,
    span: Any = None,
    rows: Any = None,
    *,
    checksums: bool = True,
) -> LocatedExamples:
    """`span` or `rows` is for one address. It cuts the tensors whose first axis is named, or else all.

    Rows that have matched their digests need no `checksums`, which would also fail for a damaged neighbour.
    """
    header, table = _described(source, addresses, columns, span, rows)
    return LocatedExamples(header, [source], table, "once", checksums)


def _described(
    source: SnapshotReader, addresses: Ints, columns: Names, span: Any, rows: Any
) -> tuple[PlanHeader, pa.Table]:
    """The rows as the examples of a plan."""
    scalars, fetches = chosen_columns(source, columns)
    table = source.scalars(scalars.names).take(addresses) if len(scalars) else None
    found = {name: table[name] for name in scalars.names} if table is not None else {}
    found |= {f"_row:{name}": pa.array(addresses) for name in fetches}
    if span is not None or rows is not None:
        starts, stops = _steps(span, rows)
        for name in cut_tensors(source, list(fetches)):
            present = source.column(name).shapes(addresses)[1]
            fetches[name] = replace(fetches[name], spanned=True, listed=True, concat=True)
            for role, flat in (("row", np.repeat(addresses, len(starts))), ("start", starts), ("stop", stops)):
                found[f"_{role}:{name}"] = reference_array(flat, np.array([0, len(starts)]), pa.array(~present))
    return PlanHeader(scalars, fetches, []), pa.table(found)


def cut_tensors(source: SnapshotReader, names: list[str]) -> list[str]:
    """The tensors that a span cuts: `get(key, span=...)` cuts a clip's frames, and leaves its pooled vector whole."""
    firsts = {name: shape[0] for name in names if (shape := source.header.schema.tensors[name].shape)}
    named = [name for name, axis in firsts.items() if isinstance(axis, str)]
    axes = {firsts[name] for name in named or firsts}
    if len(axes) != 1:
        raise PlanError(
            f"span and rows need tensors that share their first axis, but these have "
            f"{sorted(map(str, axes)) or 'none'}. Choose some with columns=."
        )
    return named or list(firsts)


def _steps(span: Any, rows: Any) -> tuple[Ints, Ints]:
    try:
        if rows is None:
            starts, stops = (np.array([operator.index(edge)]) for edge in span)
        elif span is None:
            if any(isinstance(row, bool) or "bool" in str(getattr(row, "dtype", "")) for row in rows):
                raise PlanError(
                    "rows holds true and false. To choose steps by a mask, give np.flatnonzero(mask)."
                )
            starts = np.array([operator.index(row) for row in rows] or [0], np.int64)
            stops = starts + bool(len(rows))
        else:
            raise PlanError("span and rows both choose from the first axis. Give one of them.")
        if min(starts.min(), stops.min()) >= 0 and stops.dtype == starts.dtype == np.int64:
            return starts, stops
    except (OverflowError, TypeError, ValueError):
        pass
    given = (
        f"span is {brief(span)}. Give (start, stop)" if rows is None else f"rows is {brief(rows)}. Give a list"
    )
    raise PlanError(f"{given} of whole numbers, counted from 0.")
