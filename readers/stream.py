"""A plan's batches for one rank, for any epoch and any steps. It keeps no position."""

from __future__ import annotations

import itertools
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.mapped import CHUNK_ROWS, Mapped
from featcache.format.rows import Ints
from featcache.readers.ahead import ahead
from featcache.readers.collate import collated
from featcache.readers.column import Access
from featcache.readers.examples import Examples, Run
from featcache.readers.layout import Budget, Layout, lay_out
from featcache.readers.options import Options
from featcache.readers.order import Dealt, Order, block_rows

RUN_ROWS = 32_768
RUN_BYTES = 64 << 20
WINDOW_RUN_BYTES = 512 << 20
WINDOW_RUN_ROWS = 262_144
GROWTH = 4


@dataclass(frozen=True)
class Stream:
    examples: Examples
    options: Options
    layout: Layout
    block: int
    budget: Budget | None
    """The one that the layout was made for: a restored run keeps the budget and ranks that it began with."""

    @staticmethod
    def of(examples: Examples, options: Options, budget: Budget | None = None) -> Stream:
        if budget is None and options.budget:
            budget = Budget(*options.budget, options.world_size)
        layout = lay_out(
            examples,
            global_batch=options.global_batch,
            bucket_by=options.bucket_by,
            budget=budget,
            by_address=options.shuffle == "blocks",
        )
        block = block_rows(examples.row_bytes(), int(layout.batch[:1].sum()))
        return Stream(examples, options, layout, block, budget)

    @cached_property
    def steps(self) -> int:
        """Of an epoch, on every rank."""
        return len(self.order(0))

    def order(self, epoch: int) -> Order:
        options = self.options
        return Order(self.layout, options.shuffle, options.remainder == "keep", self.block, options.seed, epoch)

    def batch(self, order: Order, step: int) -> Any:
        return self._batch(*self._run(order, np.array([step]), "once"), 0, order.epoch)

    def batches(self, order: Order, steps: range) -> Iterator[Any]:
        """The first batch costs only its own reads. Later ones are located many at a time, one run ahead."""
        runs = self._runs(order, steps)
        for dealt, run in itertools.chain(itertools.islice(runs, 1), self._early(runs)):
            for at in range(len(dealt.repeats)):
                yield self._batch(dealt, run, at, order.epoch)

    def _early(self, runs: Iterator[tuple[Dealt, Run]]) -> Iterator[tuple[Dealt, Run]]:
        if not all(source.shelf.mappable for source in self.examples.sources):
            yield from ahead(runs, 1)
            return
        # Locating only advises the kernel, which reads by itself, so no thread is needed.
        following = next(runs, None)
        while current := following:
            try:
                following = next(runs, None)
            except Exception:
                yield current
                raise
            yield current

    def _runs(self, order: Order, steps: range) -> Iterator[tuple[Dealt, Run]]:
        window = order.window() if self.options.shuffle == "blocks" else 0
        most_bytes, most_rows = (WINDOW_RUN_BYTES, WINDOW_RUN_ROWS) if window else (RUN_BYTES, RUN_ROWS)
        shared = all(source.shelf.mappable for source in self.examples.sources)
        length, read = 1, [-1, -1]
        while steps:
            # Advice costs a system call for each range, so it stops when nothing has come from disk lately.
            read = [*read[-2:], resource.getrusage(resource.RUSAGE_SELF).ru_inblock]
            access: Access = "warm" if shared and read[0] == read[-1] else "cold"
            some, steps = steps[:length], steps[length:]
            dealt, run = self._run(order, np.arange(some.start, some.stop, some.step), access)
            yield dealt, run
            room = len(some) * min(most_bytes / max(1, run.size), most_rows / len(dealt.positions))
            wanted = len(some) * GROWTH
            if window and steps:
                # To the end of a window, whose blocks are then read whole; or of several, if they are small.
                left = -(-(window - steps.start % window) // steps.step)
                wanted = left + int(min(wanted, room / 8)) // window * window // steps.step
            length = max(1, int(min(room, wanted)))

    def _run(self, order: Order, steps: Ints, access: Access) -> tuple[Dealt, Run]:
        dealt = order.deal(steps, self.options.rank, self.options.world_size)
        return dealt, self.examples.run(dealt.positions, access, checksums=self.options.checksums)

    def _batch(self, dealt: Dealt, run: Run, at: int, epoch: int) -> Any:
        options, (start, stop) = self.options, dealt.bounds[at : at + 2].tolist()
        positions, repeat = dealt.positions[start:stop].copy(), bool(dealt.repeats[at])
        marks = {"_position": positions, "_repeat": (np.ones if repeat else np.zeros)(stop - start, bool)}
        if options.transform is None and options.collate is None:
            return run.batch(start, stop) | marks
        examples: list[Any] = []
        for example, position in zip(run.examples(start, stop), positions.tolist(), strict=True):
            example |= {"_position": position, "_repeat": repeat}
            if options.transform is None:
                examples.append(example)
                continue
            # Two words each, so that no two different triples run together into the same entropy.
            entropy = np.array([options.seed, epoch, position], "<u8").view("<u4")
            examples.append(options.transform(example, np.random.default_rng(entropy)))
        if options.collate is not None:
            return options.collate(examples)
        return collated(examples, self.examples.outline.readings) | marks

    def table(self, order: Order, steps: range) -> pa.Table:
        """The examples of all ranks in these steps, without their tensors."""
        ranks, scalars = self.options.world_size, self.examples.outline.scalars
        marks = [(name, pa.int64()) for name in ("_step", "_rank", "_position")] + [("_repeat", pa.bool_())]
        schema, length = (
            pa.schema([*marks, *scalars]),
            max(1, CHUNK_ROWS // int(self.layout.batch.max(initial=1))),
        )

        def piece(some: Ints) -> pa.Table:
            shares = [order.deal(some, rank, ranks) for rank in range(ranks)]
            counts = np.concatenate([np.diff(share.bounds) for share in shares])
            by_step = [np.tile(some, ranks), np.repeat(np.arange(ranks), len(some))]
            step, rank, repeat = (
                np.repeat(part, counts) for part in (*by_step, np.concatenate([s.repeats for s in shares]))
            )
            at, positions = np.argsort(step, kind="stable"), np.concatenate([s.positions for s in shares])
            columns = self.examples.table.take(positions[at]).select(scalars.names).columns
            return pa.table([step[at], rank[at], positions[at], repeat[at], *columns], schema.names)

        starts = range(steps.start, steps.stop, length)
        return Mapped.of(schema, (piece(np.arange(at, min(at + length, steps.stop))) for at in starts)).table
