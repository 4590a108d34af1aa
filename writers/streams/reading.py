"""Reading shards in *windows* of items with their hashes, in this process or several at a time in workers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from featcache.format.errors import CacheError, brief
from featcache.format.memory.rows import Array
from featcache.writers.cached.dataset import copied
from featcache.writers.encode.faults import patiently
from featcache.writers.encode.loading import ItemLoader
from featcache.writers.intake.stamps import DIGITS
from featcache.writers.sources.item_hash import Unhashable, by_content, item_hash
from featcache.writers.sources.opened_files import any_unmarked, watching_opens
from featcache.writers.streams.kinds import Replay
from featcache.writers.streams.shards import ShardedStream

WINDOW_ITEMS = 8_192
WINDOW_SECONDS = 0.1
"""A window ends once it has been read for so long. Every byte is hashed, so this also bounds its memory."""
UNHASHED = b"0" * DIGITS.itemsize


@dataclass(slots=True)
class ShardRead:
    """What is to be read of one shard. The caller may lower `stop` between windows."""

    shard: int
    stop: float = math.inf
    skim: float = 0
    """Of the items before this one, only the hashes are wanted."""
    start: int = 0
    """The first item of the next window."""


@dataclass(frozen=True, slots=True)
class Window:
    start: int
    digits: Array
    """The hash of each item."""
    items: list[Any]
    """Empty where only the hashes were wanted."""
    ended: bool
    """Whether the shard has no more items."""
    other_files: bool
    """Whether the items name or come from files that can change while the shard's mark does not."""


R = TypeVar("R", bound=ShardRead)


class _Reader:
    """Keeps one shard open. For any window but the next, it opens the shard again and reads up to that window."""

    def __init__(self, stream: ShardedStream, step: int) -> None:
        self._stream = stream
        self._step = step
        self._items: Iterator[Any] = iter(())
        self._next: tuple[int, int] | None = None
        """The shard and the number of the item that `_items` gives next."""
        self._opens_others = False
        """Whether `read` has opened a file that no mark covers. Later shards may use that file without opening it."""

    def __call__(self, read: ShardRead) -> Window:
        try:
            return patiently(self._window, read)
        except Exception as error:
            error.add_note(
                f"This happened while the shard {brief(self._stream.names[read.shard], 200)} was read, after "
                f"item {read.start:,}. A stream cannot go on after an error, whatever on_error is, so leave "
                "bad items out in the stream itself. What was finished is committed."
            )
            raise

    def _window(self, read: ShardRead) -> Window:
        name = self._stream.names[read.shard]
        named: set[str] = set()

        def file_hash(path: str, status: os.stat_result) -> bytes:
            if self._stream.items_name_shard and os.path.basename(path) == os.path.basename(name):
                return b""
            named.add(path)
            return by_content(path, status)

        skims = read.start < read.skim
        most = int(min(read.start + WINDOW_ITEMS, read.stop, read.skim if skims else math.inf)) - read.start
        digits = []
        items = []
        with self._watching_opens(read.shard):
            self._seek(read.shard, read.start)
            due = time.monotonic() + WINDOW_SECONDS
            for item in itertools.islice(self._items, most):
                try:
                    digits.append(item_hash(item, file_hash))
                except Unhashable:
                    if not self._stream.trusted:
                        raise
                    digits.append(UNHASHED)
                if not skims:
                    # A stream may fill the same buffer or dict for its next item.
                    items.append(copied(item))
                if not len(digits) % self._step and time.monotonic() > due:
                    most = len(digits)
                    break
        self._next = read.shard, read.start + len(digits)
        other_files = self._opens_others or bool(named - {name})
        return Window(read.start, np.array(digits, DIGITS), items, len(digits) < most, other_files)

    def _seek(self, shard: int, start: int) -> None:
        is_there = self._next == (shard, start)
        # After an error, the next try has to open the shard again.
        self._next = None
        if is_there:
            return
        items = self._stream.read(self._stream.arguments[shard])
        if isinstance(items, str | bytes | dict) or not hasattr(items, "__iter__"):
            raise CacheError(
                f"read returned {brief(items)}. Yield the shard's items, or return a list of them."
            )
        self._items = iter(items)
        if sum(1 for _ in itertools.islice(self._items, start)) < start:
            raise CacheError(
                "The shard has fewer items than a moment ago. Run again when it no longer changes."
            )

    @contextlib.contextmanager
    def _watching_opens(self, shard: int) -> Iterator[None]:
        """Notices when this thread reads a file that the shard's mark does not cover, such as one of labels."""
        if not (marked := self._stream.marked_paths(shard)):
            yield
            return
        with watching_opens() as opened:
            yield
        self._opens_others |= any_unmarked(opened, marked)


class Readers:
    """Without workers, a window is read when it is asked for. A worker reads one window ahead."""

    def __init__(self, stream: ShardedStream, workers: int, step: int, closing: contextlib.ExitStack) -> None:
        """A window that is cut short by time has a multiple of `step` items."""
        self.stream = stream
        self._reader = _Reader(stream, step)
        count = 0 if isinstance(stream.arguments[0], Replay) else min(workers, len(stream.names))
        # Plain pickles, since torch would hold a file descriptor for each tensor of a window.
        self._workers = [
            closing.enter_context(ItemLoader(self._reader, 1, 1, pickle.dumps)) for _ in range(count)
        ]
        self.width = max(1, count)
        """How many shards can be read at a time."""

    def windows(
        self, reads: Iterator[R], width: Callable[[], float] = lambda: math.inf
    ) -> Iterator[tuple[R, Window]]:
        """The windows of some shards in turn. A further shard is begun only while fewer than `width()` are open."""
        for each in self._workers:
            each.prepare()
        idle: list[ItemLoader | None] = [*self._workers] or [None]
        busy: deque[tuple[ItemLoader | None, R, Callable[[], Window]]] = deque()
        while True:
            while idle and len(busy) < width() and (read := next(reads, None)):
                worker = idle.pop()
                busy.append((worker, read, self._asked(worker, read)))
            if not busy:
                return
            worker, read, wait = busy.popleft()
            window = wait()
            read.start += len(window.digits)
            following = None if window.ended or read.start >= read.stop else self._asked(worker, read)
            yield read, window
            if following and read.start < read.stop:
                busy.append((worker, read, following))
            else:
                idle.append(worker)

    def _asked(self, worker: ItemLoader | None, read: ShardRead) -> Callable[[], Window]:
        request = ShardRead(read.shard, read.stop, read.skim, read.start)
        return worker.submit(request).result if worker else functools.partial(self._reader, request)
