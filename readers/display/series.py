"""The numbers behind `featcache plot`. No tensor is read."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from typing import Any

import numpy as np

from featcache.format.memory.rows import Ints
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.gather import references, split
from featcache.readers.snapshot.reader import SnapshotReader

PARTS = 100
PART_EXAMPLES = 1_000
DATED_ID = re.compile(r"([0-9]{16})-")
"""An id from `new_id`, which starts with the microseconds since 1970."""


def cache_series(source: SnapshotReader) -> dict[str, Any]:
    """For each named axis, how many rows have each length; and when the rows were written."""
    lengths = {axis: Counter[int]() for axis in source.header.schema.axes}
    kept = source.kept
    start = 0
    for table in source.scalars(list(lengths)).scan() if lengths else ():
        stop = start + len(table)
        if kept is not None:
            table = table.take(kept[np.searchsorted(kept, start) : np.searchsorted(kept, stop)] - start)
        for axis, counter in lengths.items():
            for found in table[axis].drop_null().value_counts().to_pylist():
                counter[found["values"]] += found["counts"]
        start = stop
    return {
        "lengths": {axis: sorted(counter.items()) for axis, counter in lengths.items()},
        "committed": _rows_over_time(source),
    }


def _rows_over_time(source: SnapshotReader) -> list[list[float]]:
    """Pairs of [seconds since 1970, rows so far], from the file list, since upkeep removes commit manifests.

    A file's time is in the id of its commit, or after a compaction in its own name. Other programs' ids may hold none.
    """
    starts = source.files.starts
    counts = np.diff(starts if source.kept is None else np.searchsorted(source.kept, starts)).tolist()
    written = Counter[float]()
    undated = 0
    for file, rows in zip(source.files, counts, strict=True):
        if dated := DATED_ID.match(file.commit or "") or DATED_ID.match(file.path.rpartition("/")[2]):
            written[int(dated[1]) / 1e6] += rows
        else:
            undated += rows
    times = sorted(written)
    totals = itertools.accumulate(written[time] for time in times)
    return [[time, undated + total] for time, total in zip(times, totals, strict=True)]


def plan_series(examples: PlanExamples) -> dict[str, Any]:
    """For consecutive parts of a plan: each source's share, and the least, median and greatest length of each
    tensor whose length varies. A long part is represented by a random sample of its examples.
    """
    header, rng = examples.header, np.random.default_rng(0)
    stages: dict[str, int] = {}
    edges, longest = [0], max(20, -(-len(examples) // PARTS))
    # No part lies across two stages, or it would show a mixture that neither has.
    for stage in header.stages:
        start, parts = edges[-1], -(-stage.rows // longest)
        stages |= {} if stage.name is None else {stage.name: start}
        edges += [start + stage.rows * (at + 1) // parts for at in range(parts)]
    shares: dict[str, list[float]] = {}
    lengths: dict[str, list[Any]] = {name: [] for name, spec in header.fetches.items() if spec.ragged}
    for at, (start, stop) in enumerate(itertools.pairwise(edges)):
        positions = start + np.sort(rng.choice(stop - start, min(stop - start, PART_EXAMPLES), replace=False))
        table = examples.table.take(positions)
        if "_source" in header.scalars.names:
            for name, rows in Counter(table["_source"].drop_null().to_pylist()).items():
                shares.setdefault(name, [0.0] * (len(edges) - 1))[at] = rows / len(table)
        for name, found in lengths.items():
            found.append(np.percentile(_lengths(examples, name, table), [0, 50, 100]).tolist())
    return {"edges": edges, "stages": stages, "shares": shares, "lengths": lengths}


def _lengths(examples: PlanExamples, name: str, table: Any) -> Ints:
    """The steps that each example fetches along the first axis that can vary."""
    spec = examples.header.fetches[name]
    addresses, spans, bounds = references(name, spec, table)
    steps = np.zeros(len(addresses), np.int64)
    for number, at, own in split(spec, examples.sources, addresses):
        part = spec.parts[number]
        column = examples.sources[part.source].column(part.column)
        named = [place for place, axis in enumerate(column.tensor.shape) if isinstance(axis, str)]
        if spans is not None:
            steps[at] = spans[1][at] - spans[0][at]
        elif column.tensor.shape:
            shapes, present = column.shapes(own)
            steps[at] = shapes[:, named[0] if named and not spec.cut else 0] * present
        else:
            steps[at] = 1
        steps[at] = -(-steps[at] // part.stride)
    lengths: Ints = np.diff(np.concatenate([[0], np.cumsum(steps)])[bounds])
    return lengths
