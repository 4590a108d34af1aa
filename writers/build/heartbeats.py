"""Heartbeats: how a process of a build tells the others that it is at work."""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from featcache.format.errors import StorageError
from featcache.format.storage.store import Store
from featcache.readers.state.heartbeats import ABANDONED, takeover_seconds, this_process

BEATS = 15
"""How many heartbeats a process must miss before it is taken for gone."""


def member_name() -> str:
    """Names one call of `build` in its commits, its rows and its heartbeats."""
    host = re.sub(r"[^A-Za-z0-9-]", "_", socket.gethostname().partition(".")[0])
    return f"{host}-{os.getpid()}-{secrets.token_hex(4)}"


@contextlib.contextmanager
def heartbeat(store: Store, path: str, report: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Say at `path` that this process is busy, until the block ends."""
    process = this_process()
    stopped = threading.Event()
    interval = takeover_seconds() / BEATS

    def beat(busy: bool = True) -> None:
        store.put(path, json.dumps({**process, "busy": busy, **report()}).encode())

    def keep_beating() -> None:
        while not stopped.wait(interval):
            with contextlib.suppress(StorageError):
                beat()

    # The folder may be cleared at this very moment by the last member of a build that is over.
    with contextlib.suppress(StorageError):
        beat()
    thread = threading.Thread(target=keep_beating, name="featcache-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        try:
            beat(busy=False)
        except StorageError:
            # The last heartbeat still says "busy", and others would wait for it. A full disk still lets it go.
            ABANDONED.add((store.url, path))
            with contextlib.suppress(StorageError):
                store.delete(path)
