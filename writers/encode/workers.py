"""Processes that each run one function on request, and are replaced when they die."""

from __future__ import annotations

import multiprocessing
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from featcache.format.errors import CacheError
from featcache.writers.encode.faults import is_passing

Dumps = Callable[[Any], Any]
Answer = Callable[[Any], Any]
MOST_PICKLED_BYTES = 256 << 20
_parent: Connection | None = None
"""In a worker, the pipe to its parent."""


class WorkerDied(CacheError):
    """A worker process ended while it was loading."""


class WorkersUnusable(CacheError):
    """A worker process could not be started. That always stops the build."""


@dataclass(frozen=True, slots=True)
class _Question:
    content: Any


def ask_parent(question: Any) -> Any:
    """In a worker's function: what the `answer` of the present call gives for `question`."""
    assert _parent is not None
    _parent.send(_Question(question))
    return _parent.recv()


class _Parcel:
    """The workers' function. Where they are not forked, its pickle follows over the pipe after the handshake.

    Sent with the process, a large pickle would block the parent for ever if the process died before reading it.
    Locks and shared values can be pickled only while a process is started, so the pickle is still made then.
    """

    def __init__(self, function: Callable[[Any], Any] | None = None) -> None:
        self.function = function
        self.pickled: Any = b""

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = ForkingPickler.dumps(self.function)
        return _Parcel, ()


class Workers:
    """`call` may be used from `count` threads at once. The processes start as those of a torch DataLoader do.

    The standard library's pools cannot tell which request killed a process, and they outlive a killed parent.
    """

    def __init__(self, function: Callable[[Any], Any], count: int, dumps: Dumps) -> None:
        self._function = function
        self._dumps = dumps
        self._processes: dict[Connection, multiprocessing.Process] = {}
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        try:
            starting = []
            for left in reversed(range(count)):
                starting.append(self._started())
                # The processes start side by side, as far as their pickles fit in memory together.
                if not left or sum(len(parcel.pickled) for _, parcel in starting) > MOST_PICKLED_BYTES:
                    while starting:
                        self._idle.put(self._greeted(*starting.pop()))
        except BaseException:
            self.close()
            raise

    def call(self, argument: Any, answer: Answer | None = None) -> Any:
        """A process may be killed for another's use of memory, so a request gets a second one."""
        try:
            return self._result(argument, answer)
        except WorkerDied:
            return self._result(argument, answer)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()
            for process in self._processes.values():
                process.join()

    def _result(self, argument: Any, answer: Answer | None) -> Any:
        pipe = self._idle.get()
        try:
            pipe.send(argument)
            while isinstance(reply := pipe.recv(), _Question):
                pipe.send(answer and answer(reply.content))
            value, error = reply
        # A tensor in shared memory is fetched from the process that sent it, which may be gone by then.
        except (EOFError, ConnectionError, FileNotFoundError):
            how = self._ended(pipe)
            pipe = self._greeted(*self._started())
            raise WorkerDied(
                f"The worker process died {how}. Look for a crash in a decoder, or a lack of memory or of space "
                "in /dev/shm."
            ) from None
        finally:
            self._idle.put(pipe)
        if error is not None:
            raise error
        return value

    def _ended(self, pipe: Connection) -> str:
        """How the process at the other end of `pipe` has ended."""
        status = 0
        with self._lock:
            if (process := self._processes.pop(pipe, None)) is not None:
                process.join(1)
                process.kill()
                process.join()
                status = process.exitcode or 0
        return f"from signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"

    def _greeted(self, pipe: Connection, parcel: _Parcel) -> Connection:
        """Wait until the process is ready. One that cannot start is no item's fault, and is not replaced."""
        method = multiprocessing.get_start_method()
        try:
            pipe.recv()
            pipe.send_bytes(parcel.pickled)
            problem = pipe.recv()
        except (EOFError, ConnectionError):
            raise WorkersUnusable(
                f"A worker process ended {self._ended(pipe)} before it was ready. Workers start by {method!r} here, "
                'and unless that is "fork", each runs your script again. So put what the script does under '
                '`if __name__ == "__main__":`, or use no workers.'
            ) from None
        if problem is not None:
            raise WorkersUnusable(
                f"Workers start by {method!r} here, and could not unpickle what they are to run: {problem}. Define "
                'it in a module that they can import, not in a notebook or under `if __name__ == "__main__":`, or '
                "use no workers."
            )
        return pipe

    def _started(self) -> tuple[Connection, _Parcel]:
        with self._lock:
            if self._closed:
                raise CacheError("The build has ended.")
            ours, theirs = multiprocessing.Pipe()
            parcel = _Parcel(self._function)
            process = multiprocessing.Process(
                target=_serve, args=(parcel, self._dumps, theirs, ours), daemon=True
            )
            try:
                process.start()
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise CacheError(
                    f"Worker processes start by {multiprocessing.get_start_method()!r} here, so what they run "
                    f"must be pickled, and that failed: {error}. Define it at the top level of a module, not as "
                    "a lambda or inside a function, or use no workers."
                ) from error
            finally:
                theirs.close()
            self._processes[ours] = process
            return ours, parcel


def portable(error: Exception) -> Exception:
    """`error` with its traceback as a note, in a form that can be sent to another process."""
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        sent: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        sent = RuntimeError(f"{type(error).__name__}: {error}")
    # A pickle drops an error's cause, and often the response that it holds.
    if is_passing(error) and not is_passing(sent):
        sent = ConnectionError(f"{type(error).__name__}: {error}")
    sent.add_note(f"In a worker process:\n{text}")
    return sent


def _serve(parcel: _Parcel, dumps: Dumps, pipe: Connection, parents: Connection) -> None:
    global _parent
    _parent = pipe
    # With no other copy of the parent's end open, a parent that is killed ends this process too.
    parents.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        pipe.send(None)
        pickled = pipe.recv_bytes()
        try:
            function = parcel.function or pickle.loads(pickled)
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}")
            return
        del pickled
        pipe.send(None)
        # Forked workers would otherwise all draw the same random numbers.
        np.random.seed()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
            torch.default_generator.seed()
        while True:
            argument = pipe.recv()
            try:
                answer = dumps((function(argument), None))
            except Exception as error:
                answer = dumps((None, portable(error)))
            pipe.send_bytes(answer)
    except (EOFError, ConnectionError):
        return
