"""Plans made of plans: mixtures and stages."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.errors import PlanError
from featcache.format.manifests.plan_file import MixProgress, Stage
from featcache.format.memory.mapped_table import CHUNK_ROWS
from featcache.format.memory.rows import Ints
from featcache.readers.permutation import key_of, permute
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.fingerprints import mixture_fingerprint, stage_fingerprint
from featcache.readers.plans.union import Union


def mixed(
    weighted: Mapping[str, tuple[PlanExamples, Fraction]],
    rows: int,
    seed: int,
    before: Mapping[str, MixProgress],
) -> PlanExamples:
    """Draw k of a plan's n is due at time (k + 1/2) / n. Draws come in order of time, and then of the plans."""
    plans = {name: plan for name, (plan, _) in weighted.items()}
    counts = dict(zip(plans, _shares([weight for _, weight in weighted.values()], rows), strict=True))
    starts = {
        name: before.get(name, MixProgress(0, seed, plan.header.fingerprint)) for name, plan in plans.items()
    }
    for name, plan in plans.items():
        if starts[name].fingerprint != plan.header.fingerprint:
            raise PlanError(f"{name!r} is another plan than it was in the mixture before. Give it a new name.")
        if counts[name] and not len(plan):
            raise PlanError(f"{name!r} has no examples to draw. Give it a weight of 0, or leave it out.")
    union, intervals = Union(plans, "_source"), -(-rows // CHUNK_ROWS)

    def pieces() -> Iterator[pa.Table]:
        for interval in range(intervals):
            tables, times = [], []
            for name, plan in plans.items():
                if len(draws := _due(counts[name], interval, intervals)):
                    positions = _positions(name, len(plan), starts[name], draws)
                    tables.append(union.adapted(name, plan.table.take(positions)))
                    times.append((draws + 0.5) / counts[name])
            if tables:
                yield pa.concat_tables(tables).take(np.argsort(np.concatenate(times), kind="stable"))

    drawn = {name: replace(start, rows=start.rows + counts[name]) for name, start in starts.items()}
    return union.examples(
        pieces(), [Stage(None, rows, mixture_fingerprint(starts, counts))], {**before, **drawn}
    )


def _shares(weights: Sequence[Fraction], rows: int) -> list[int]:
    """Whole numbers that add up to `rows`: the largest remainders are rounded up, the earlier among equals."""
    exact = [weight * rows / sum(weights) for weight in weights]
    counts = [math.floor(share) for share in exact]
    for at in sorted(range(len(exact)), key=lambda at: counts[at] - exact[at])[: rows - sum(counts)]:
        counts[at] += 1
    return counts


def _due(total: int, interval: int, intervals: int) -> Ints:
    """Those of `total` draws whose time falls in one of some equal intervals."""
    first, stop = (
        math.ceil(Fraction(total * edge, intervals) - Fraction(1, 2)) for edge in (interval, interval + 1)
    )
    return np.arange(first, stop)


def _positions(name: str, length: int, start: MixProgress, draws: Ints) -> Ints:
    """Each lap through a plan has an order of its own, and so has each name."""
    lap, index = np.divmod(start.rows + draws, length)
    return permute(index, length, key_of(start.seed, xxhash.xxh3_64_intdigest(name.encode()), lap))


def staged(plans: Mapping[str, PlanExamples]) -> PlanExamples:
    union, stages, drawn, fingerprint = Union(plans, "_stage"), [], dict[str, MixProgress](), ""
    for name, plan in plans.items():
        for inner in plan.header.stages:
            label = name if inner.name is None else f"{name}/{inner.name}"
            fingerprint = stage_fingerprint(fingerprint, label, inner.fingerprint)
            stages.append(Stage(label, inner.rows, fingerprint))
        drawn |= plan.header.drawn
    pieces = (union.adapted(name, table) for name, plan in plans.items() for table in plan.table.scan())
    return union.examples(pieces, stages, drawn)
