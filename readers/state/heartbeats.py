"""Reading heartbeats: which processes of a build are still at work. The answer is advisory."""

from __future__ import annotations

import functools
import json
import os
import re
import socket
import time
from collections.abc import Iterator
from typing import Any

from featcache.format.errors import CacheError
from featcache.format.storage.store import Entry, Store

TAKEOVER_SECONDS = 30.0
ABANDONED: set[tuple[str, str]] = set()
"""The heartbeats of this process, by cache and path, that still say "busy" because their last write failed."""


def takeover_seconds() -> float:
    text = os.environ.get("FEATCACHE_TAKEOVER_SECONDS") or str(TAKEOVER_SECONDS)
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) or not float(text):
        raise CacheError(f"FEATCACHE_TAKEOVER_SECONDS is {text!r}. Give a number of seconds above 0.")
    return float(text)


def this_process() -> dict[str, Any]:
    """The fields of a heartbeat by which another process on this host sees that this one has died."""
    return {"host": _host(), "pid": os.getpid(), "started": _start_time(os.getpid())}


class HeartbeatMonitor:
    """Judges other processes' heartbeats without comparing the clocks of two hosts."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._limit = takeover_seconds()
        self._seen: dict[str, tuple[float, float]] = {}
        self._over: dict[str, float] = {}

    def busy(
        self, folder: str, only: str | None = None, now: float = 0
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """The name and report of each process that is at work in `folder`, or just of the one named `only`.

        `now` is the time by the clock that stamps the heartbeats, if that is known. Without `now`, a heartbeat's time
        is compared only with its own earlier time, since Lustre, GPFS and CephFS take it from the clock of the host
        that writes.
        """
        entries = [entry for entry in self._store.entries(folder) if entry.path.endswith(".json")]
        for entry in [entry for entry in entries if self._beating(entry, now)]:
            name = entry.path.rpartition("/")[2].removesuffix(".json")
            if only not in (None, name) or self._over.get(entry.path) == entry.modified:
                continue
            report = self.report(entry.path)
            ended = (self._store.url, entry.path) in ABANDONED or _has_ended(report)
            if report.get("busy") and not report.get("stuck") and not ended:
                yield name, report
            else:
                self._over[entry.path] = entry.modified

    def report(self, path: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._store.read(path)))
        except (FileNotFoundError, TypeError, ValueError):
            return {}

    def _beating(self, entry: Entry, now: float) -> bool:
        modified, since = self._seen.get(entry.path, (None, 0))
        if modified != entry.modified:
            self._seen[entry.path] = entry.modified, (since := time.monotonic())
        # Object stores give times in whole seconds.
        return max(time.monotonic() - since, now - entry.modified - 1) < self._limit


@functools.cache
def _host() -> str:
    """Names the space of process ids. Containers can share a host name, but not a boot id and a pid namespace too."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{socket.gethostname()} {file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _start_time(pid: int) -> str | None:
    """When a process began. None if it is dead but not yet reaped, and "" where the system does not say."""
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            fields = file.read().rpartition(")")[2].split()
        return None if fields[0] in "ZX" else fields[19]
    except (OSError, IndexError):
        return ""


def _has_ended(report: dict[str, Any]) -> bool:
    """Whether a heartbeat's process is on this host and has died."""
    pid = report.get("pid")
    if report.get("host") != _host() or not isinstance(pid, int) or not 0 < pid < 1 << 31:
        return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    return _start_time(pid) not in ("", report.get("started"))
