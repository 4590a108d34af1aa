"""SIGTERM as an exception, so that a pre-empted build commits what it has finished."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


class _Handler:
    def __init__(self) -> None:
        self.pid, self.received, self.deferred = os.getpid(), False, False

    def __call__(self, *_: object) -> None:
        if os.getpid() != self.pid:
            # A child that the encoder forked, such as a pool's worker, must end as it would have.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        # Launchers and schedulers each send their own. Only the first interrupts.
        first, self.received = not self.received, True
        if first and not self.deferred:
            raise SystemExit(128 + signal.SIGTERM)


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Raise `SystemExit(143)` on SIGTERM. A handler that the program has set itself is left alone."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, handler := _Handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Also where a library, or the encoder, swallowed the first exception.
        if handler.received:
            raise SystemExit(128 + signal.SIGTERM)


@contextlib.contextmanager
def sigterm_deferred() -> Iterator[None]:
    """Let a last commit finish before the exit."""
    handler = signal.getsignal(signal.SIGTERM)
    if not isinstance(handler, _Handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler.deferred = True
    try:
        yield
    finally:
        handler.deferred = False
    if handler.received:
        raise SystemExit(128 + signal.SIGTERM)
