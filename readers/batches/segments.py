"""How a plan's examples fall into segments: runs within which any examples may share a step.

A segment is one stage, or one bucket of a stage. The layout is the same in every epoch and on every rank.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, count
from featcache.format.manifests.plan_file import reference_columns
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Ints, bounds_of, codes_of, ints_of, runs_of
from featcache.format.scalars import is_list
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.selection import Selection

MOST_IN_A_STEP = 1 << 60
SHORTEST_SHARE = 0.9
"""A length bucket goes down to this share of its longest example, and on to the end of a step."""


class Budget(NamedTuple):
    """On each of `ranks` ranks, a batch's rows times its greatest value of `column` stay within `total`."""

    column: str
    total: int
    ranks: int


@dataclass(frozen=True, slots=True)
class Segments:
    """Segment i is `members[bounds[i]:bounds[i + 1]]`, and gives `batch[i]` examples to a global step."""

    bounds: Ints
    batch: Ints
    stage: Ints
    longest: Ints
    """Under a budget, each segment's greatest length."""
    members: MappedTable | None
    """Positions in the plan; None where they are 0, 1, 2 and so on."""

    def positions(self, index: Ints) -> Ints:
        return index if self.members is None else self.members.ints("position")[index]


def lay_out(
    examples: PlanExamples,
    *,
    global_batch: int | None,
    bucket_by: tuple[str, ...],
    budget: Budget | None,
    by_address: bool,
) -> Segments:
    """Buckets and budgets sort the plan once. `by_address` puts each segment's members in storage order."""
    if (size := max(global_batch or 0, budget.total * budget.ranks if budget else 0)) > MOST_IN_A_STEP:
        raise PlanError(f"A step of {size:,} over all ranks is too large. Lower batch_size or the budget.")
    rows = np.array([stage.rows for stage in examples.header.stages])
    addresses = _addresses(examples) if by_address else None
    if not len(examples) or not (bucket_by or budget or addresses is not None):
        stages = np.flatnonzero(rows)
        return Segments(
            bounds_of(rows[stages]), np.full(len(stages), global_batch or 1), stages, stages * 0, None
        )
    stage = group = np.repeat(np.arange(len(rows)), rows)
    if bucket_by:
        columns = [pa.array(stage), *(_bucket_column(examples, name) for name in bucket_by)]
        group = codes_of(pa.table(columns, list(map(str, range(len(columns))))))
    if budget:
        group, batch, longest = _length_buckets(group, _lengths(examples, budget), global_batch, budget)
    members = np.argsort(group, kind="stable") if addresses is None else np.lexsort((addresses, group))
    sizes = np.bincount(group)
    bounds = bounds_of(sizes[sizes > 0])
    if not budget:
        batch, longest = np.full(len(bounds) - 1, global_batch), np.zeros(len(bounds) - 1, np.int64)
    return Segments(
        bounds, batch, stage[members[bounds[:-1]]], longest, MappedTable.of_arrays(position=members)
    )


def _addresses(examples: PlanExamples) -> Ints | None:
    """Where each example's first fetch lies, unless the plan is in that order already."""
    if isinstance(examples.table, Selection) and (np.diff(examples.table.runs.ints("address")) > 0).all():
        return None
    if any(spec.single for spec in examples.header.fetches.values()):
        return None
    for name, spec in examples.header.fetches.items():
        column = examples.column(reference_columns(name, spec)[0])
        if spec.listed and len(column):
            flat = np.append(ints_of(column.flatten(), null=-1), -1)
            return flat[bounds_of(ints_of(column.value_lengths()))[:-1]]
        return ints_of(column, null=-1)
    return None


def _bucket_column(examples: PlanExamples, name: str) -> pa.Array:
    column = examples.column(name)
    if is_list(column.type) or pa.types.is_struct(column.type):
        raise PlanError(f"bucket_by names {name!r}, which is {column.type}. Name columns of single values.")
    return column


def _lengths(examples: PlanExamples, budget: Budget) -> Ints:
    name, total, _ = budget
    column = examples.column(name)
    if not pa.types.is_integer(column.type):
        raise PlanError(f"budget names {name!r}, which is {column.type}. Name a column of whole numbers.")
    lengths = np.maximum(ints_of(column), 1)
    if (over := lengths > total).any():
        raise PlanError(
            f"The budget of {total:,} cannot hold {count(int(over.sum()), 'example')}: {name!r} goes up to "
            f"{lengths.max():,}. Raise the budget, or leave those examples out of the plan."
        )
    return lengths


def _length_buckets(group: Ints, lengths: Ints, cap: int | None, budget: Budget) -> tuple[Ints, Ints, Ints]:
    """Each example's bucket, and each bucket's global batch and greatest length.

    Buckets are cut from the longest example down, in whole steps, so only a group's last has a short step.
    """
    order = np.lexsort((-lengths, group))
    falling, bucket = -lengths[order], np.empty(len(order), np.int64)
    batches: list[int] = []
    longest: list[int] = []
    for start, stop in runs_of(group[order]):
        while start < stop:
            top = int(-falling[start])
            fitting = budget.total // top * budget.ranks
            batch = min(fitting, cap or fitting)
            near = int(np.searchsorted(falling[start:stop], -int(np.ceil(SHORTEST_SHARE * top)), "right"))
            end = min(stop, start + -(-near // batch) * batch)
            bucket[order[start:end]] = len(batches)
            batches.append(batch)
            longest.append(top)
            start = end
    return bucket, np.array(batches), np.array(longest)
