"""Progress on standard error: a bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any, Self

from featcache.format.errors import log

LINE_SECONDS = 30
BAR_DELAY = 0.5


class Progress:
    """Shows how far some work is, unless it ends soon. FEATCACHE_PROGRESS=0 turns it off."""

    def __init__(self, label: str, total: int, *, done: int = 0, unit: str = "rows") -> None:
        """`done` is how much of `total` an earlier run has finished, which does not count towards the rate."""
        self._label = "".join(filter(str.isprintable, label))
        self._total = total
        self._unit = unit
        self._first = done
        self.done = done
        self._started = self._printed = time.monotonic()
        self._shown = os.environ.get("FEATCACHE_PROGRESS") != "0" and sys.stderr is not None
        self._bar: Any = None
        if self._shown and sys.stderr.isatty():
            from tqdm import tqdm

            scale = {"unit": "B", "unit_scale": True} if unit == "bytes" else {"unit": f" {unit}"}
            self._bar = tqdm(desc=self._label, total=total, initial=done, delay=BAR_DELAY, **scale)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, more: int) -> None:
        self.done += more
        if self._bar is not None:
            self._bar.update(more)
        elif self._shown and (now := time.monotonic()) - self._printed >= LINE_SECONDS:
            self._printed = now
            rate = (self.done - self._first) / (now - self._started)
            left = f", {duration((self._total - self.done) / rate)} left" if rate else ""
            say(f"{self._label}: {self.done:,} of {self._total:,} {self._unit}, {rate:,.1f} a second{left}")


def say(line: str) -> None:
    """Print a line on standard error, or log it at the level INFO if progress is turned off."""
    line = "".join(filter(str.isprintable, line))
    if os.environ.get("FEATCACHE_PROGRESS") == "0" or sys.stderr is None:
        log.info("%s", line)
        return
    # A closed pipe must not stop the work.
    with contextlib.suppress(OSError, ValueError):
        print(line, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"
