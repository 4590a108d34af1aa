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
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from featcache.format.errors import CacheError

Dumps = Callable[[Any], Any]


class WorkerDied(CacheError):
    """A worker process ended while it was loading."""


class Workers:
    """`call` may be used from `count` threads at once. The processes start as those of a torch DataLoader do.

    The standard library's pools cannot tell which request killed a process, and they outlive a killed parent.
    """

    def __init__(self, function: Callable[[Any], Any], count: int, dumps: Dumps) -> None:
        self._function, self._dumps = function, dumps
        self._processes: dict[Connection, multiprocessing.Process] = {}
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._lock, self._closed = threading.Lock(), False
        try:
            for _ in range(count):
                self._idle.put(self._started())
        except BaseException:
            self.close()
            raise

    def call(self, argument: Any) -> Any:
        """A process may be killed for another's use of memory, so a request gets a second one."""
        try:
            return self._answer(argument)
        except WorkerDied:
            return self._answer(argument)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()
            for process in self._processes.values():
                process.join()

    def _answer(self, argument: Any) -> Any:
        pipe = self._idle.get()
        try:
            pipe.send(argument)
            value, error = pipe.recv()
        # A tensor in shared memory is fetched from the process that sent it, which may be gone by then.
        except (EOFError, ConnectionError, FileNotFoundError):
            status, pipe = self._ended(pipe), self._started()
            how = (
                f"from signal {-status} ({signal.strsignal(-status)})"
                if status < 0
                else f"with status {status}"
            )
            raise WorkerDied(
                f"The worker process died {how}. Look for a crash in a decoder, or a lack of memory or of space "
                "in /dev/shm."
            ) from None
        finally:
            self._idle.put(pipe)
        if error is not None:
            raise error
        return value

    def _ended(self, pipe: Connection) -> int:
        with self._lock:
            if (process := self._processes.get(pipe)) is None:
                return 0
            process.join(1)
            process.kill()
            process.join()
            del self._processes[pipe]
        return process.exitcode or 0

    def _started(self) -> Connection:
        with self._lock:
            if self._closed:
                raise CacheError("The build has ended.")
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.Process(
                target=_serve, args=(self._function, self._dumps, theirs, ours), daemon=True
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
            return ours


def portable(error: Exception) -> Exception:
    """`error` with its traceback as a note, in a form that can be sent to another process."""
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        sent: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        sent = RuntimeError(f"{type(error).__name__}: {error}")
    sent.add_note(f"In a worker process:\n{text}")
    return sent


def _serve(function: Callable[[Any], Any], dumps: Dumps, pipe: Connection, parents: Connection) -> None:
    # With no other copy of the parent's end open, a parent that is killed ends this process too.
    parents.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Forked workers would otherwise all draw the same random numbers.
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.default_generator.seed()
    try:
        while True:
            argument = pipe.recv()
            try:
                answer = dumps((function(argument), None))
            except Exception as error:
                answer = dumps((None, portable(error)))
            pipe.send_bytes(answer)
    except (EOFError, ConnectionError):
        return
