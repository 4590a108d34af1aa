"""Running an iterator ahead of its consumer."""

from __future__ import annotations

import queue
import threading
import weakref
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
            made.put((None, RuntimeError("Reading ahead has stopped, because the program is ending.")))
        except BaseException as error:
            made.put((None, error))

    def stop() -> None:
        stopped.set()
        wanted.put(False)
        # A thread that is still inside Arrow or NumPy when the interpreter exits can abort the process.
        if thread is not threading.current_thread():
            thread.join(2)

    for _ in range(depth):
        wanted.put(True)
    thread = threading.Thread(target=make, name="featcache-ahead", daemon=True)
    thread.start()
    # It runs once: when the loop ends, or at exit while modules are still whole, if the loop is open then.
    stop_once = weakref.finalize(thread, stop)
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
        stop_once()
