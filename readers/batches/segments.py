"""How a plan's examples fall into segments: runs within which any examples may share a step.

A segment is one stage, or one bucket of a stage. The layout is the same in every epoch and on every rank.
A stage's layout must not rest on later stages, since a position holds in a plan that has gained some.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError
from featcache.format.manifests.plan_file import reference_columns
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Array, Ints, bounds_of, ints_of
from featcache.readers.batches.columns import (
    MOST_IN_A_STEP,
    Budget,
    Lengths,
    compact,
    groups_of,
    lengths_of,
    sizes_of,
    sorted_indexes,
    viewed,
)
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.selection import Selection

SHORTEST_SHARE = 0.9
"""A length bucket goes down to this share of its longest example, and on to the end of a step."""


@dataclass(frozen=True, slots=True)
class Segments:
    """Segment i is `members[bounds[i]:bounds[i + 1]]`, and gives `batch[i]` examples to a global step.

    Under a flat budget, `batch[i]` is only about how many fill one rank's batch.
    """

    bounds: Ints
    batch: Ints
    stage: Ints
    longest: Ints
    """Under a padded budget, each segment's greatest length."""
    members: MappedTable | None
    """Indexes in the plan; None where they are 0, 1, 2 and so on."""
    lengths: MappedTable | None = None
    """Under a flat budget, the length at each index of the plan."""
    room: int = 0
    """The budget's total, in units."""
    unit: float = 1
    """How much of the budget's column a length of 1 stands for. Floats are counted in whole units."""

    def indexes(self, slots: Ints) -> Ints:
        """The plan's indexes at these slots of `members`."""
        return slots if self.members is None else viewed(self.members)[slots].astype(np.int64)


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
    addresses = _addresses(examples) if by_address else []
    if not len(examples) or not (bucket_by or budget or addresses):
        stages = np.flatnonzero(rows)
        return Segments(
            bounds_of(rows[stages]),
            np.full(len(stages), global_batch or 1),
            stages,
            np.zeros_like(stages),
            None,
        )
    group = groups_of(examples, bucket_by)
    lengths = lengths_of(examples, budget) if budget else Lengths(np.empty(0), 0, 1)
    batch = np.array([global_batch])
    longest = np.zeros(1, np.int64)
    kept = None
    if budget and budget.flat:
        kept = MappedTable.of_arrays(length=lengths.values)
    elif budget:
        group, batch, longest = _length_buckets(group, lengths, global_batch, budget.ranks)
    sizes = sizes_of(group)
    bounds = bounds_of(sizes[sizes > 0])
    firsts = bounds[:-1]
    mapped = None
    if len(firsts) > 1 or addresses:
        members = sorted_indexes(group, *addresses)
        firsts = members[firsts]
        mapped = MappedTable.of_arrays(index=members)
    stage = np.searchsorted(bounds_of(rows), firsts, "right") - 1
    if budget and budget.flat:
        batch = _typical_batches(lengths, rows, global_batch and global_batch // budget.ranks)[stage]
    batch = np.resize(batch, len(stage))
    longest = np.resize(longest, len(stage))
    return Segments(bounds, batch, stage, longest, mapped, kept, lengths.room, lengths.unit)


def _addresses(examples: PlanExamples) -> list[Array]:
    """The key that sorts examples by where their first fetch lies, unless the plan is in that order already."""
    table = examples.table
    unnested = any(spec.single for spec in examples.header.fetches.values())
    if unnested or (isinstance(table, Selection) and (np.diff(table.runs.ints("address")) > 0).all()):
        return []
    for name, spec in examples.header.fetches.items():
        pieces = examples.pieces(reference_columns(name, spec)[0])
        if spec.listed:
            return [_first_items(pieces)]
        return [np.concatenate([np.empty(0, np.uint8), *(compact(ints_of(p, null=-1) + 1) for p in pieces)])]
    return []


def _first_items(pieces: Iterable[pa.ChunkedArray]) -> Array:
    """The first address of each list, plus 1. An empty list takes the next one's, or 0 at the end of the plan."""
    firsts = []
    filled = [np.empty(0, bool)]
    for piece in pieces:
        lists = piece.combine_chunks()
        lengths = ints_of(lists.value_lengths())
        filled.append(lengths > 0)
        firsts.append(compact(ints_of(lists.flatten(), null=-1)[bounds_of(lengths)[:-1][filled[-1]]] + 1))
    return np.concatenate([*firsts, np.zeros(1, np.uint8)])[bounds_of(np.concatenate(filled))[:-1]]


def sorts_by_what_follows(examples: PlanExamples, index: int) -> bool:
    """Whether `by_address` places this example by the address of a later one."""
    for name, spec in examples.header.fetches.items():
        column = reference_columns(name, spec)[0]
        return spec.listed and not examples.table.take(np.array([index]))[column][0].as_py()
    return False


def _typical_batches(lengths: Lengths, rows: Ints, cap: int | None) -> Ints:
    """For each stage, about how many examples fill a flat batch."""
    stages = np.split(lengths.values, bounds_of(rows)[1:-1])
    typical = np.array([max(1, int(lengths.room / own.mean())) if len(own) else 1 for own in stages])
    return typical.clip(max=cap) if cap else typical


def _length_buckets(group: Array, lengths: Lengths, cap: int | None, ranks: int) -> tuple[Array, Ints, Ints]:
    """Each example's bucket, and each bucket's global batch and greatest length.

    Buckets are cut from the longest example down, in whole steps, so only a group's last has a short step.
    """
    most = lengths.values.max()
    order = sorted_indexes(group, most - lengths.values)
    shorter_by = most - lengths.values[order]
    ends: list[int] = []
    batches: list[int] = []
    longest: list[int] = []
    for start, stop in itertools.pairwise(bounds_of(sizes_of(group)).tolist()):
        while start < stop:
            top = int(most - shorter_by[start])
            fitting = lengths.room // top * ranks
            batch = min(fitting, cap or fitting)
            least = shorter_by.dtype.type(int(most) - int(np.ceil(SHORTEST_SHARE * top)))
            near = int(np.searchsorted(shorter_by[start:stop], least, "right"))
            start = min(stop, start + -(-near // batch) * batch)
            ends.append(start)
            batches.append(batch)
            longest.append(top)
    numbers = compact(np.arange(len(ends)))
    bucket = np.empty(len(order), numbers.dtype)
    bucket[order] = np.repeat(numbers, np.diff(ends, prepend=0))
    return bucket, np.array(batches), np.array(longest)
