"""Plans made of plans: mixtures and stages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, count
from featcache.format.manifests.plan_file import INDEX, STEPS, MixProgress, Stage
from featcache.format.memory.mapped_table import CHUNK_ROWS, MappedTable
from featcache.format.memory.rows import Array
from featcache.readers.plans.draws import Draws, shares_of
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.fingerprints import mixture_fingerprint, stage_fingerprint
from featcache.readers.plans.steps import Steps, counted_rows
from featcache.readers.plans.union import Union

MOST_MIXED = 10**10


def mixed(
    union: Union,
    weights: Mapping[str, Fraction],
    column: str | None,
    total: Fraction,
    seed: int,
    before: Mapping[str, MixProgress],
) -> PlanExamples:
    """The weights share out `total`, which counts `column`, or without one the examples."""
    plans = union.plans
    lines = []
    whole = sum(weights.values())
    expected = Fraction(0)
    for name, plan in plans.items():
        start = before.get(name, MixProgress(0, seed, plan.header.fingerprint))
        if start.fingerprint != plan.header.fingerprint:
            raise PlanError(f"{name!r} is another plan than it was in the mixture before. Give it a new name.")
        sized = column is not None and weights[name] and total
        lines.append(Draws(name, len(plan), start, _sizes(name, plan, column) if column and sized else None))
        expected += weights[name] * total / whole / Fraction(lines[-1].mean())
    if expected > MOST_MIXED:
        raise PlanError(
            f"This mixture would have more than the limit of {MOST_MIXED:,} examples. Lower "
            f"{'the budget' if column else 'rows'}, and go on from it in further mixtures with start=."
        )
    shares = shares_of(lines, list(weights.values()), total)
    counts = {name: share.count for name, share in zip(plans, shares, strict=True)}
    for name, plan in plans.items():
        if counts[name] and not len(plan):
            raise PlanError(f"{name!r} has no examples to draw. Give it a weight of 0, or leave it out.")
    rows = sum(counts.values())

    def pieces() -> Iterator[pa.Table]:
        intervals = max(1, -(-rows // CHUNK_ROWS))
        each = [line.by_interval(share, intervals) for line, share in zip(lines, shares, strict=True)]
        for interval in zip(*each, strict=True):
            due = [(name, at) for name, (at, _) in zip(plans, interval, strict=True) if len(at)]
            if tables := [union.adapted(name, plans[name].table.take(at)) for name, at in due]:
                # In order of time, and then of the plans.
                order = np.argsort(np.concatenate([times for _, times in interval]), kind="stable")
                yield pa.concat_tables(tables).take(order)

    starts = {line.name: line.start for line in lines}
    drawn = {name: replace(start, rows=start.rows + counts[name]) for name, start in starts.items()}
    stage = Stage(None, rows, mixture_fingerprint(starts, counts, column))
    header = replace(union.header, stages=[stage], drawn={**before, **drawn})
    return PlanExamples(header, union.sources, union.names, MappedTable.of(header.stored, pieces(), rows))


def _sizes(name: str, plan: PlanExamples, column: str) -> Array:
    if not len(plan):
        raise PlanError(f"{name!r} has no examples to draw. Give it a weight of 0, or leave it out.")
    pieces = []
    for values in plan.pieces(column):
        if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            raise PlanError(
                f"budget names {column!r}, which is {values.type} in {name!r}. Name a column of numbers."
            )
        pieces.append(values.to_numpy().astype(np.float64))
    sizes = np.concatenate(pieces)
    if bad := int((~(np.isfinite(sizes) & (sizes >= 0))).sum()):
        raise PlanError(
            f"budget names {column!r}, which is NULL, negative or not finite in {count(bad, 'example')} of {name!r}. "
            "Leave them out of that plan."
        )
    if not sizes.any():
        raise PlanError(
            f"budget names {column!r}, which is 0 throughout {name!r}, so that plan could never fill its share. "
            "Give it a weight of 0, or leave it out."
        )
    return sizes


def staged(union: Union) -> PlanExamples:
    plans = union.plans
    stages = []
    drawn = dict[str, MixProgress]()
    fingerprint = ""
    for name, plan in plans.items():
        for inner in plan.header.stages:
            label = name if inner.name is None else f"{name}/{inner.name}"
            fingerprint = stage_fingerprint(fingerprint, label, inner.fingerprint)
            stages.append(Stage(label, inner.rows, fingerprint))
        drawn |= plan.header.drawn
    header = replace(union.header, stages=stages, drawn=drawn)
    others = [plan for plan in plans.values() if not isinstance(plan.table, Steps)]
    if len(others) < len(plans) and all(map(_can_be_counted, others)):
        # Row by row, so that the stages take no more room than their plans.
        rows = (
            union.adapted(name, table).append_column(STEPS, table[STEPS])
            for name, plan in plans.items()
            for table in counted_rows(plan.table)
        )
        steps = Steps(header, union.sources, MappedTable.of(header.counted, rows))
        return PlanExamples(header, union.sources, union.names, steps)
    pieces = (union.adapted(name, table) for name, plan in plans.items() for table in plan.table.scan())
    table = MappedTable.of(header.stored, pieces, sum(map(len, plans.values())))
    return PlanExamples(header, union.sources, union.names, table)


def _can_be_counted(plan: PlanExamples) -> bool:
    """In a counted plan, `_index` is an int64, and a null counts as 0."""
    return all(piece.type == pa.int64() and not piece.null_count for piece in plan.pieces(INDEX))
