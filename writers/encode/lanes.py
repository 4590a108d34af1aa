"""Keeping several calls of the encoder under way, while all else stays in the build's own thread.

Work on a batch is a generator of *steps*. The generator yields a `Call` for whatever only waits, and is resumed
once that call has been made. So datasets, checks and counts need no locks, whatever the concurrency.
"""

from __future__ import annotations

import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar

from featcache.format.memory.device import callers_modes
from featcache.writers.signals import SIGNAL_SECONDS

T = TypeVar("T")


class Call:
    """One call of a function. The argument and the outcome are dropped early, since either may fill a GPU."""

    def __init__(self, function: Callable[[Any], Any], argument: Any) -> None:
        self._function = function
        self._argument = argument
        self._outcome: list[Any] = []
        self._raised = False
        self.begun = False
        """Whether the function has been called. A pause never counts as begun."""

    def make(self) -> None:
        self.begun = True
        try:
            self._outcome.append(self._function(self._argument))
        except BaseException as error:
            self._outcome.append(error)
            self._raised = True
        self._argument = None

    def result(self) -> Any:
        if self._raised:
            raise self._outcome.pop()
        return self._outcome.pop()


class Pause(Call):
    def __init__(self, seconds: float) -> None:
        super().__init__(time.sleep, seconds)

    def make(self) -> None:
        self._function(self._argument)


def in_turn(steps: Iterable[Call | T]) -> Iterator[T]:
    """The results of `steps`, with each call made in this thread."""
    for step in steps:
        if isinstance(step, Call):
            step.make()
        else:
            yield step


def side_by_side(tasks: Iterable[tuple[Iterator[Call | T], bool]], width: int) -> Generator[T, None, None]:
    """The results of tasks, with `width` calls at a time. A task is its steps, and whether it must run with no other.

    After an error, the calls that are under way are waited for and their results are given first. After Ctrl-C or
    SIGTERM, only those that have returned are.
    """
    # The further tasks have their calls ready, so that one begins the moment that another returns.
    lanes = _Lanes[T](width)
    most_tasks = width + 1 + width // 2
    try:
        for steps, alone in tasks:
            if alone:
                yield from lanes.until(0)
                yield from in_turn(steps)
            else:
                yield from lanes.begin(steps)
                yield from lanes.until(most_tasks - 1)
        yield from lanes.until(0)
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        yield from lanes.salvage(wait=isinstance(error, Exception))
        raise
    finally:
        lanes.close()


_Inbox = queue.SimpleQueue[Call | None]


class _Lanes(Generic[T]):
    """Each lane is a thread. A lane gets no new call until the result of its last has been stored."""

    def __init__(self, most_calls: int) -> None:
        self._calls = threading.Semaphore(most_calls)
        self._stopped = False
        self._all: list[_Inbox] = []
        self._idle: list[_Inbox] = []
        self._busy: dict[_Inbox, tuple[Iterator[Call | T], Call]] = {}
        self._returned: queue.SimpleQueue[_Inbox] = queue.SimpleQueue()

    def begin(self, steps: Iterator[Call | T]) -> Iterator[T]:
        return self._advance(self._idle.pop() if self._idle else self._new_lane(), steps)

    def until(self, most_busy: int) -> Iterator[T]:
        while len(self._busy) > most_busy:
            lane = self._next_returned()
            yield from self._advance(lane, self._busy.pop(lane)[0])

    def salvage(self, *, wait: bool) -> Iterator[T]:
        """The results that need no further call. The first error has been raised, so later ones are dropped."""
        self._stopped = True
        while not self._returned.empty() or (wait and self._is_calling()):
            with contextlib.suppress(Exception):
                for step in self._busy.pop(self._returned.get(timeout=SIGNAL_SECONDS))[0]:
                    if isinstance(step, Call):
                        break
                    yield step

    def close(self) -> None:
        self._stopped = True
        for lane in self._all:
            lane.put(None)

    def _next_returned(self) -> _Inbox:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._returned.get(timeout=SIGNAL_SECONDS)

    def _is_calling(self) -> bool:
        return any(call.begun for _, call in self._busy.values())

    def _advance(self, lane: _Inbox, steps: Iterator[Call | T]) -> Iterator[T]:
        for step in steps:
            if isinstance(step, Call):
                self._busy[lane] = steps, step
                lane.put(step)
                return
            yield step
        self._idle.append(lane)

    def _new_lane(self) -> _Inbox:
        lane = _Inbox()
        modes = callers_modes()

        def serve() -> None:
            with modes():
                while call := lane.get():
                    with self._calls:
                        if not self._stopped:
                            call.make()
                            self._returned.put(lane)

        # A daemon, so that a request that hangs does not keep the program from ending.
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=[serve], name="featcache-encode", daemon=True).start()
        self._all.append(lane)
        return lane
