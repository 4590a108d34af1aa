"""Work on a thread of its own, while the caller goes on."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_background(work: Callable[[], object]) -> Future[object]:
    """Unlike an executor, this leaves no idle thread, and still works once the main thread has ended."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="featcache-behind").start()
    return outcome
