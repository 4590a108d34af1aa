"""From rows of the work list to what the encoder is given, ahead of it in threads or processes."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, Self

import pyarrow as pa

from featcache.format.memory.device import callers_device
from featcache.format.memory.rows import Array, Ints
from featcache.writers.encode.faults import patiently
from featcache.writers.encode.options import Load, Settings
from featcache.writers.encode.workers import Answer, Dumps, Workers
from featcache.writers.event_loop import awaited
from featcache.writers.intake.work_list import rows_at

Row = dict[str, Any]
Stamps = Sequence[bytes] | Array
"""The hashes of some items, as 32 digits each."""
Needless = Callable[[Stamps], list[int]]
"""Gets the stamps of some items that have been read, and tells which of those the encoder is not to get."""


class Loading(Protocol):
    """The items of one batch, on their way. A place is a row's number in the batch."""

    def errors(self) -> dict[int, Exception]:
        """Wait for the items, and tell which could not be loaded."""

    def part(self, places: Sequence[int]) -> Any:
        """The argument for one call of the encoder."""

    def passed_over(self) -> dict[int, bytes]:
        """After `errors`: the stamps of the items that were needless, by place."""
        return {}


class ItemLoader:
    """Runs a function in `threads` threads, or else in `workers` processes. None start before `prepare`."""

    ahead = 1
    """How many batches must be under way to keep all threads or processes busy. With 0, the caller's thread loads."""
    step = "load"
    """How error messages name the user's code that loads."""
    encodes_once = False
    """Whether the items are stamped whole as they are read, and equal items have equal results."""

    def __init__(self, function: Callable[[Any], Any], threads: int, workers: int, dumps: Dumps) -> None:
        self._function = function
        self._count = workers
        self._dumps = dumps
        self._threads = ThreadPoolExecutor(workers or threads, "featcache-load", callers_device())
        self._workers: Workers | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._workers:
            self._workers.close()

    def prepare(self) -> None:
        """Start the workers. Only the encoder's thread may, so that none is forked in the middle of a model's work."""
        if self._count and not self._workers:
            self._workers = Workers(self._function, self._count, self._dumps)

    def submit(self, argument: Any, answer: Answer | None = None) -> Future[Any]:
        """`answer` serves what the function asks with `ask_parent`, if it runs in a worker."""
        if self._workers:
            return self._threads.submit(self._workers.call, argument, answer)
        return self._threads.submit(self._function, argument)

    def start(self, rows: list[Row]) -> Loading:
        raise NotImplementedError

    def start_at(self, table: pa.Table, ordinals: Ints, needless: Needless | None = None) -> Loading:
        """`start`, for some rows of the work list. `needless` is given only to a loader that `encodes_once`."""
        return self.start(rows_at(table, ordinals).to_pylist())


class RowLoader(ItemLoader):
    """For `Cache.build`, whose encoder gets a list: of the rows, or of what `load` made of each."""

    def __init__(self, settings: Settings) -> None:
        threads = settings.load_threads
        workers = settings.load_workers
        # Plain pickles, since torch would hold a file descriptor for each tensor of each item under way.
        super().__init__(functools.partial(_loaded, settings.load or dict), threads, workers, pickle.dumps)
        self._loads = settings.load is not None
        if self._loads:
            self.ahead = 1 + math.ceil((workers or threads) / settings.batch_size)

    def start(self, rows: list[Row]) -> Loading:
        return _Items(rows, [self.submit(row) for row in rows] if self._loads else [])


def _loaded(load: Load, row: Row) -> Any:
    return patiently(lambda row: awaited(load(row)), row)


class _Items(Loading):
    def __init__(self, rows: list[Row], loads: list[Future[Any]]) -> None:
        self._items = rows.copy()
        self._loads = loads

    def errors(self) -> dict[int, Exception]:
        errors = {}
        for place, load in enumerate(self._loads):
            try:
                self._items[place] = load.result()
            except Exception as error:
                errors[place] = error
        return errors

    def part(self, places: Sequence[int]) -> list[Any]:
        return [self._items[place] for place in places]
