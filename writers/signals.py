"""SIGTERM as an exception, so that a pre-empted build or writer commits what it has finished."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

SIGNAL_SECONDS = 0.1
"""The longest single wait. A signal that comes just before a wait, or to another thread, does not end the wait."""


class _Handler:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.received = False

    def __call__(self, *_: object) -> None:
        if os.getpid() != self.pid:
            # A child that the encoder forked, such as a pool's worker, gets the default handling.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        # A launcher and a scheduler may each send SIGTERM. Only the first signal interrupts the build.
        first = not self.received
        self.received = True
        if first:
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
        # Exit even if a library, or the encoder, has swallowed the handler's exception.
        if handler.received:
            raise SystemExit(128 + signal.SIGTERM)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until a write has finished. A second Ctrl-C interrupts it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    found = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    handlers = {int(number): handler for number, handler in found.items() if callable(handler)}
    held: dict[int, FrameType | None] = {}

    def hold(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in held:
            handlers[number](number, held.pop(number))
        else:
            held[number] = frame

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in held.items():
            handlers[number](number, frame)
