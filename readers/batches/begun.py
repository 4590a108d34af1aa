"""Digests of the stages that an epoch has begun, which tell whether a changed plan can continue a position."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.memory.digest import record_bytes
from featcache.format.memory.rows import Ints, one_array
from featcache.readers.batches.columns import pieces_of_range, viewed
from featcache.readers.batches.order import Order
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.selection import Selection
from featcache.readers.snapshot.gather import references, split

# Saved positions hold these digests, so the way they are computed can never change.
RUN_ROWS = 16_384
MOST_RUNS = 256
"""The keys of a longer stage are read in so many runs, spread evenly, so that saving a position stays quick."""


class Begun(NamedTuple):
    stages: int
    """How many stages have begun. The first always counts."""
    fingerprint: str
    """The fingerprint of the plan up to the end of the last stage that has begun."""
    keys: str | None
    """A digest of the keys and spans in those stages, in order. None if the examples have no keys."""
    layout: str
    """A digest of all that decides which examples of those stages the epoch has still to give, and when."""


class BegunDigests:
    """Works out `Begun`, and remembers the parts that take a pass over the examples."""

    def __init__(self) -> None:
        self._keys: dict[str, str | None] = {}
        self._last: tuple[Order, int, bool, Begun] | None = None

    def of(self, examples: PlanExamples, order: Order, step: int) -> Begun:
        stages = examples.header.stages
        last = min(bisect.bisect_left(range(len(stages)), step, key=order.steps_through), len(stages) - 1)
        under_way = step < order.steps_through(last)
        if self._last and self._last[0] is order and self._last[1:3] == (last, under_way):
            return self._last[3]
        start = 0
        digests = []
        for stage in stages[: last + 1]:
            if stage.fingerprint not in self._keys:
                self._keys[stage.fingerprint] = _keys_digest(examples, start, stage.rows)
            digests.append(self._keys[stage.fingerprint])
            start += stage.rows
        keys = None if None in digests else xxhash.xxh3_64_hexdigest(repr(digests).encode())
        begun = Begun(last + 1, stages[last].fingerprint, keys, _layout_digest(order, last, under_way))
        self._last = order, last, under_way, begun
        return begun

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_last": None}


def _keys_digest(examples: PlanExamples, start: int, rows: int) -> str | None:
    digest = xxhash.xxh3_64(str(rows).encode())
    runs = min(-(-rows // RUN_ROWS), MOST_RUNS)
    for run in range(runs):
        first = max(run * RUN_ROWS, run * (rows - RUN_ROWS) // max(1, runs - 1))
        columns = list(_keys(examples, start + np.arange(first, min(first + RUN_ROWS, rows))))
        if not columns:
            return None
        for column in filter(len, columns):
            digest.update(record_bytes([column]))
    return digest.hexdigest()


def _keys(examples: PlanExamples, indexes: Ints) -> Iterator[pa.Array]:
    """Columns that say which rows these examples are, whatever their values and wherever they are stored."""
    if isinstance(examples.table, Selection):
        key = examples.table.source.header.schema.key
        yield from map(one_array, examples.table.showing(key).take(indexes).columns)
        return
    table = examples.table.take(indexes)
    for name, spec in sorted(examples.header.fetches.items()):
        addresses, span, bounds = references(name, spec, table)
        if (addresses >= 0).any():
            yield from map(pa.array, (bounds, *(span or ())))
        for part, at, own in split(spec, examples.sources, addresses):
            yield pa.array(np.arange(len(addresses))[at])
            yield from map(one_array, examples.sources[spec.parts[part].source].keys(own).columns)
    keys = {name for source in examples.sources for name in source.header.schema.key}
    yield from (one_array(table[name]) for name in sorted(keys.intersection(examples.header.scalars.names)))


def _layout_digest(order: Order, stage: int, under_way: bool) -> str:
    """A stage that is finished adds only how many segments and steps it had."""
    layout = order.layout
    first, stop = np.searchsorted(layout.stage, [stage, stage + 1]).tolist()
    digest = xxhash.xxh3_64(repr((stop, order.steps_through(stage))).encode())
    if not under_way:
        return digest.hexdigest()
    digest.update(
        np.concatenate([layout.bounds[first : stop + 1], layout.batch[first:stop]]).astype("<i8").data
    )
    start, end = layout.bounds[[first, stop]].tolist()
    for piece in pieces_of_range(end - start, RUN_ROWS) if layout.members or layout.lengths else ():
        slots = start + np.arange(piece.start, piece.stop)
        # The same examples can be listed in `members` in one plan, and need no list in another.
        if (indexes := layout.indexes(slots)).tobytes() != slots.tobytes():
            digest.update(indexes.astype("<i8").data)
        if layout.lengths:
            digest.update(viewed(layout.lengths)[slots].astype("<i8").data)
    return digest.hexdigest()
