"""The plan of another's examples: those at some indexes, as `Plan.select` gives them, or all in another order."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, brief, count
from featcache.format.manifests.plan_file import Stage
from featcache.format.memory.arrays import to_numpy
from featcache.format.memory.mapped_table import CHUNK_ROWS, MappedTable
from featcache.format.memory.rows import Array, Flags, bounds_of, codes_of
from featcache.format.schema import VIEW
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.fingerprints import pick_fingerprint, selection_fingerprint
from featcache.readers.plans.runs import chunks, numbers_at, one_run, runs_from
from featcache.readers.plans.selection import Selection, picked
from featcache.readers.snapshot.lookup import index_addresses


def selected(plan: PlanExamples, indexes: Any) -> PlanExamples:
    """The examples of `plan` at some indexes. The result has one stage and is no mixture, whatever `plan` was."""
    runs, length = _runs(indexes, len(plan))
    stage = Stage(None, length, pick_fingerprint(plan.header.fingerprint, runs, length))
    header = replace(plan.header, stages=[stage], drawn={})
    return replace(plan, header=header, table=picked(plan.table, runs, length))


def one_view_of(plan: PlanExamples, epoch: int, *, keeping_order: bool) -> PlanExamples:
    """A plan with one view of each item, chosen by `epoch`.

    With `keeping_order` the chosen views stay in the plan's order, and otherwise they come in the order of their
    items.
    """
    header = plan.sources[0].header
    if VIEW not in header.schema.key or len(header.schema.key) < 2:
        raise PlanError(f"{header.url} has no views. Make it with fc.cached(..., views=4), or use plan().")
    plan = in_key_order(plan)
    items = codes_of(pa.table({name: plan.column(name) for name in header.schema.key if name != VIEW}))
    by_item = np.lexsort([plan.column(VIEW).to_numpy(), items])
    counts = np.bincount(items)
    indexes = by_item[bounds_of(counts)[:-1] + epoch % counts]
    return selected(plan, np.sort(indexes) if keeping_order else indexes)


def in_key_order(plan: PlanExamples) -> PlanExamples:
    """Give a plan that asks for no order the order of its keys, which no edit changes. Other plans stay as they are."""
    table = plan.table
    if not (isinstance(table, Selection) and table.order == "storage"):
        return plan
    chosen = _chosen(table)
    pieces = (index_addresses(table.source, index) for index in table.source.index.scan())
    runs, length = runs_from(addresses[chosen[addresses]] for addresses in pieces)
    stage = Stage(None, length, pick_fingerprint(plan.header.fingerprint, runs, length))
    ordered = Selection(table.source, table.schema, runs, length)
    return replace(plan, header=replace(plan.header, stages=[stage]), table=ordered)


def in_storage_order(plan: PlanExamples) -> PlanExamples:
    """Put a plan that has a cached dataset's order into the order of its files. Other plans stay as they are."""
    table = plan.table
    if not (isinstance(table, Selection) and table.order == "dataset"):
        return plan
    ordered = Selection.of(table.source, table.schema, [np.flatnonzero(_chosen(table))], "storage")
    stage = Stage(None, len(ordered), selection_fingerprint(ordered, by_key=False))
    return replace(plan, header=replace(plan.header, stages=[stage]), table=ordered)


def _chosen(table: Selection) -> Flags:
    """Which addresses of its snapshot a selection has."""
    chosen = np.zeros(table.source.files.rows, bool)
    for index in chunks(len(table)):
        chosen[numbers_at(table.runs, index)] = True
    return chosen


def _runs(indexes: Any, examples: int) -> tuple[MappedTable, int]:
    if isinstance(indexes, range):
        # A range is never spelled out whole, so that one of a billion steps costs no memory.
        _checked([*indexes[:1], *indexes[-1:]], examples)
        if indexes.step == 1 or len(indexes) < 2:
            return one_run(indexes.start, len(indexes))
        return runs_from(indexes.start + indexes.step * index for index in chunks(len(indexes)))
    given = _checked(indexes, examples)
    return runs_from(given[at : at + CHUNK_ROWS].astype(np.int64) for at in range(0, len(given), CHUNK_ROWS))


def _checked(positions: Any, examples: int) -> Array:
    """The argument of `Plan.select`, as an array of indexes."""
    refusal = f"positions is {brief(positions)}. Give a list, range or one-dimensional array of whole numbers"
    # An iterator has no length, and may never end.
    sized = hasattr(positions, "__len__") or hasattr(positions, "__array__")
    if not sized or isinstance(positions, str | bytes | Mapping | Set):
        raise PlanError(f"{refusal}; list() or sorted() makes one.")
    try:
        found = to_numpy(positions if hasattr(positions, "__array__") else list(positions))
    except (TypeError, ValueError):
        raise PlanError(f"{refusal}.") from None
    if found.dtype == bool:
        raise PlanError("positions holds true and false. To select by a mask, give np.flatnonzero(mask).")
    if found.ndim != 1 or (len(found) and found.dtype.kind not in "iu"):
        raise PlanError(f"{refusal}, not {found.dtype} of shape {list(found.shape)}.")
    if len(found) and not 0 <= int(found.min()) <= int(found.max()) < examples:
        raise PlanError(
            f"positions holds {found.min() if found.min() < 0 else found.max()}, but the plan has "
            f"{count(examples, 'example')}. Give positions from 0, and below that number."
        )
    return found
