"""Running an iterator ahead of its consumer."""

from __future__ import annotations

import queue
import threading
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
_END = object()


def prefetch(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """`items`, made in a thread at most `depth` ahead. An exception arrives in its place in the order."""
    made: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
    stopped = threading.Event()

    def make() -> None:
        try:
            iterator = iter(items)
            while wanted.get() and not stopped.is_set():
                made.put((item := next(iterator, _END), None))
                if item is _END:
                    return
        except BaseException as error:
            made.put((None, error))

    for _ in range(depth):
        wanted.put(True)
    thread = threading.Thread(target=make, name="featcache-ahead", daemon=True)
    thread.start()
    try:
        while True:
            item, error = made.get()
            if error is not None:
                raise error
            if item is _END:
                return
            wanted.put(True)
            yield item
    finally:
        stopped.set()
        wanted.put(False)
        # A thread that is still inside Arrow or NumPy when the interpreter exits can abort the process.
        if thread is not threading.current_thread():
            thread.join(2)
