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


class Behind:
    """One piece of work at a time. `wait` for one piece before the next is started."""

    def __init__(self) -> None:
        self._running: Future[object] | None = None

    def start(self, work: Callable[[], object]) -> None:
        self._running = in_background(work)

    @property
    def busy(self) -> bool:
        return self._running is not None and not self._running.done()

    def wait(self) -> None:
        """Raises what the work raised, once."""
        if self._running is not None:
            error = self._running.exception()
            self._running = None
            if error is not None:
                raise error
