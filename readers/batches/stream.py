"""A plan's batches for one rank, for any epoch and any steps. It keeps no position."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError
from featcache.format.memory.mapped_table import CHUNK_ROWS, MappedTable
from featcache.format.memory.prefetch import prefetch
from featcache.format.memory.rows import Ints, ints_of
from featcache.readers.batches.bins import BinOrder, Bins
from featcache.readers.batches.collate import custom_batch
from featcache.readers.batches.columns import Budget
from featcache.readers.batches.generators import generators
from featcache.readers.batches.options import StreamOptions
from featcache.readers.batches.order import Order, RankSteps, block_rows
from featcache.readers.batches.segments import Segments, lay_out
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.gather import needs_no_thread
from featcache.readers.snapshot.located import LocatedExamples, Started, finished
from featcache.readers.snapshot.packing import check_packing
from featcache.readers.tensors.column import Access
from featcache.readers.tensors.copier import Jobs, finish
from featcache.readers.tensors.page_cache import PageCacheMonitor

RUN_ROWS = 32_768
RUN_BYTES = 64 << 20
LONG_RUN_BYTES = 512 << 20
"""The limit for a window of blocks, and for mapped bytes that are in the page cache, of which a run holds no copy."""
WINDOW_RUN_ROWS = 262_144
GROWTH = 8
FETCHED_RUNS = 2
LEAST_MAPPED_ROWS = 4096
"""Locating fewer rows would take about as long. No bytes are read until a batch is cut from the run."""
Run = tuple[RankSteps, LocatedExamples]
"""Some consecutive steps of one rank, and their examples."""


@dataclass(frozen=True)
class Stream:
    examples: PlanExamples
    options: StreamOptions
    layout: Segments
    block: int
    budget: Budget | None
    """The budget that the layout was made for. A restored run keeps the budget and ranks that it began with."""
    epoch: int = 0
    """The epoch that this stream is for, where each epoch has a stream of its own."""

    @staticmethod
    def of(
        examples: PlanExamples, options: StreamOptions, budget: Budget | None = None, epoch: int = 0
    ) -> Stream:
        check_packing(examples.header, examples.sources, options.packing)
        if budget is None and options.budget:
            budget = Budget(*options.budget, options.world_size, options.flat, options.pad_to)
        layout = lay_out(
            examples,
            global_batch=options.global_batch,
            bucket_by=options.bucket_by,
            budget=budget,
            by_address=options.shuffle == "blocks",
        )
        block = options.block_rows or block_rows(examples.row_bytes(), int(layout.batch[:1].sum()))
        return Stream(examples, options, layout, block, budget, epoch)

    @cached_property
    def steps(self) -> int:
        """The steps of an epoch, which are the same on every rank."""
        return len(self.order(self.epoch))

    @property
    def repacks(self) -> bool:
        """Whether the batches are packed anew in each epoch, so that this stream serves `epoch` alone."""
        return self.layout.lengths is not None and self.options.shuffle != "none"

    def order(self, epoch: int) -> Order:
        order = self._shuffle(epoch)
        return BinOrder(**vars(order), bins=self._bins) if self._bins else order

    def under(self, options: StreamOptions) -> Stream:
        """The same stream, with what it has worked out, and options that differ only in the user's functions."""
        stream = copy.copy(self)
        vars(stream)["options"] = options
        return stream

    def prepare(self) -> None:
        """Do once what each worker would otherwise do for itself."""
        if self.steps and self.options.shuffle != "none":
            self.examples.prepare()

    def budget_needed(self) -> float | None:
        """The total that steps laid out for another world size need, if this run's own is less."""
        own = self.options
        budget = self.budget
        if not (budget and own.budget) or budget.ranks == own.world_size:
            return None
        needed = self.order(self.epoch).fullest(own.world_size) * self.layout.unit
        needed = own.packing.rounded(needed) if isinstance(needed, int) else needed
        return needed if needed > own.budget[1] else None

    def _shuffle(self, epoch: int) -> Order:
        options = self.options
        return Order(self.layout, options.shuffle, options.remainder == "keep", self.block, options.seed, epoch)

    @cached_property
    def _bins(self) -> Bins | None:
        if self.budget is None or self.layout.lengths is None:
            return None
        return Bins.of(self._shuffle(self.epoch), self.budget.ranks, self.options.global_batch)

    def batch(self, order: Order, step: int) -> Any:
        return next(self._finished(self._cut(*self._run(order, np.array([step]), "once"), order.epoch)))

    def batches(self, order: Order, steps: range) -> Iterator[Any]:
        """The first batch costs only its own reads. Later ones are located many at a time, one run ahead."""
        with contextlib.closing(PageCacheMonitor()) as page_cache:
            runs = self._runs(order, steps, page_cache)
            early = itertools.chain(itertools.islice(runs, 1), self._early(runs))
            yield from self._finished(
                part for dealt, run in early for part in self._cut(dealt, run, order.epoch)
            )

    def _finished(self, started: Iterator[Started]) -> Iterator[Any]:
        batches = finished(started)
        return (make() for make in batches) if self._custom else batches

    @property
    def _custom(self) -> bool:
        return self.options.transform is not None or self.options.collate is not None

    @property
    def reads_ahead(self) -> bool:
        """Whether the next batches are made without the GIL anyway, so that no Python thread should make them."""
        return not self._custom and needs_no_thread(self.examples.header, self.examples.sources)

    def _early(self, runs: Iterator[Run]) -> Iterator[Run]:
        """Each run is located while the one before is in use. A failure there waits its turn."""
        if self._remote:
            yield from _fetched_early(runs)
            return
        if not self._mappable:
            yield from prefetch(runs, 1)
            return
        # Locating reads no tensor, or only starts the kernel's reads, so no thread is needed.
        following = next(runs, None)
        while current := following:
            try:
                following = next(runs, None)
            except Exception:
                yield current
                raise
            yield current

    def _runs(self, order: Order, steps: range, page_cache: PageCacheMonitor) -> Iterator[Run]:
        """`steps` in runs that start with one step and grow until they reach a limit in bytes or rows."""
        window = order.window() if self.options.shuffle == "blocks" else 0
        length = 1
        first = steps.start
        access: Access = "later" if self._remote else "cold"
        while steps:
            some = steps[:length]
            steps = steps[length:]
            dealt, run = self._run(order, np.arange(some.start, some.stop, some.step), access)
            yield dealt, run
            if self._mappable:
                if some.start == first and steps and self.options.shuffle != "none":
                    files = [source.open_files for source in self.examples.sources]
                    page_cache.expect_shuffle(files, run.size / len(dealt.indexes) * len(self.examples))
                access = page_cache.access()
            in_place = access == "warm" and run.mapped
            most_bytes = LONG_RUN_BYTES if window or in_place else RUN_BYTES
            most_rows = WINDOW_RUN_ROWS if window else RUN_ROWS
            room = len(some) * min(most_bytes / max(1, run.size), most_rows / len(dealt.indexes))
            if not window:
                room = min(room, len(some) * RUN_BYTES / max(1, run.scalar_bytes))
            wanted = len(some) * GROWTH
            if in_place:
                wanted = max(wanted, len(some) * LEAST_MAPPED_ROWS // len(dealt.indexes))
            if window and steps:
                # To the end of a window, whose blocks are then read whole; or of several, if they are small.
                to_its_end = len(range(steps.start % window, window, steps.step))
                more_windows = int(min(wanted, room / 8)) // window
                wanted = to_its_end + more_windows * window // steps.step
            length = max(1, int(min(room, wanted)))

    @property
    def _mappable(self) -> bool:
        return all(source.open_files.mappable for source in self.examples.sources)

    @property
    def _remote(self) -> bool:
        return {source.header.store.remote for source in self.examples.sources} == {True}

    def _run(self, order: Order, steps: Ints, access: Access) -> Run:
        dealt = order.deal(steps, self.options.rank, self.options.world_size)
        return dealt, self.examples.run(dealt.indexes, access, checksums=self.options.checksums)

    def _cut(self, dealt: RankSteps, run: LocatedExamples, epoch: int) -> Iterator[Started]:
        """A run's batches, started, for `finished`. Their numbers are slices of larger arrays, and never overlap."""
        marks: dict[str, Any] = {
            "_position": dealt.indexes.copy(),
            "_repeat": np.repeat(dealt.repeats, np.diff(dealt.bounds)),
        }
        bounds = dealt.bounds.tolist()
        remote = self._remote
        if self._custom:
            started = self._customized(run, bounds, marks, generators(self.options.seed, epoch, dealt.indexes))
        else:
            started = run.started(bounds, self.options.packing, marks)
        for some in started:
            if remote:
                # Looking ahead could wait for the next run's requests while these batches are ready.
                finish(some.jobs)
                some.jobs.clear()
            yield some

    def _customized(
        self,
        run: LocatedExamples,
        bounds: list[int],
        marks: dict[str, Any],
        rngs: Iterator[np.random.Generator],
    ) -> Iterator[Started]:
        """In place of each batch, the call of the user's functions that makes it once its examples have arrived."""
        for start, stop in itertools.pairwise(bounds):
            jobs: Jobs = []
            examples = run.examples(start, stop, jobs)
            own = {name: values[start:stop] for name, values in marks.items()}
            make = functools.partial(custom_batch, examples, own, rngs, self.examples, self.options)
            yield Started([make], jobs, run.room_for(run.size * (stop - start) // bounds[-1]))

    def table(self, order: Order, steps: range) -> pa.Table:
        """The examples of all ranks in these steps, without their tensors."""
        marks = [(name, pa.int64()) for name in ("_step", "_rank", "_position")] + [("_repeat", pa.bool_())]
        if taken := {"_step", "_rank"}.intersection(self.examples.header.scalars.names):
            raise PlanError(f"table() needs the name {min(taken)!r}, which the plan uses. Rename it with AS.")
        schema = pa.schema([*marks, *self.examples.header.scalars])
        length = max(1, CHUNK_ROWS // int(self.layout.batch.max(initial=1)))
        pieces = (np.array(steps[at : at + length]) for at in range(0, len(steps), length))
        return MappedTable.of(schema, (self._table(order, piece) for piece in pieces)).table

    def _table(self, order: Order, steps: Ints) -> pa.Table:
        shares = []
        for rank in range(self.options.world_size):
            dealt = order.deal(steps, rank, self.options.world_size)
            counts = np.diff(dealt.bounds)
            marks = {
                "_step": np.repeat(steps, counts),
                "_rank": np.full(len(dealt.indexes), rank),
                "_position": dealt.indexes,
                "_repeat": np.repeat(dealt.repeats, counts),
            }
            shares.append(pa.table(marks))
        table = pa.concat_tables(shares).sort_by("_step")
        names = self.examples.header.scalars.names
        scalars = self.examples.table.take(ints_of(table["_position"])).select(names)
        return pa.table([*table.columns, *scalars.columns], [*table.column_names, *names])


def _fetched_early(runs: Iterator[Run]) -> Iterator[Run]:
    """Two runs are fetched at once, so that requests go on while one waits for its last reply or is checked."""
    threads = ThreadPoolExecutor(FETCHED_RUNS, "featcache-run")
    owner = os.getpid()
    try:
        for run, fetching in prefetch(((run, threads.submit(run[1].fetch)) for run in runs), FETCHED_RUNS):
            fetching.result()
            yield run
    finally:
        if os.getpid() == owner:
            threads.shutdown(wait=False, cancel_futures=True)
