"""One piece of work at a time on a thread, behind the caller's back."""

from __future__ import annotations

import threading
from collections.abc import Callable


class Behind:
    """For work that needs no GIL. `wait` for one piece before the next is started."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(self, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._error = error

        self._thread = threading.Thread(target=run, name="featcache-behind")
        self._thread.start()

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        """Raises what the work raised, once."""
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error is not None:
            raise error
