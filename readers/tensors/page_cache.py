"""Whether a stream's mapped bytes are in the page cache, and the quickest way to get a small cache there."""

from __future__ import annotations

import contextlib
import os
import resource
import threading
from collections import deque
from collections.abc import Sequence

from featcache.format.memory.limits import usable_memory
from featcache.readers.tensors.column import Access

MOST_PRELOADED_BYTES = 8 << 30
"""Batches come slowly until a preload ends, so it must end within seconds."""
PRELOADED_MEMORY_SHARE = 0.25
PRELOADING_THREADS = 8
PIECE_BYTES = 8 << 20


def disk_reads() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def most_preloaded() -> float:
    return min(MOST_PRELOADED_BYTES, usable_memory() * PRELOADED_MEMORY_SHARE)


class PageCacheMonitor:
    """A map is quickest for bytes in the page cache, and slowest for others. It is used while two runs miss nothing."""

    def __init__(self) -> None:
        self._reads = deque([disk_reads()] * 3, maxlen=3)
        self._threads: list[threading.Thread] = []
        self._stopped = False

    def missed(self) -> bool:
        """Whether anything was read from disk since `access` was last called."""
        return disk_reads() != self._reads[-1]

    def access(self) -> Access:
        """For the next run. Call it once after each."""
        if self._threads:
            # Small reads would break up the large ones. They come back if the files do not stay in memory.
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            self._reads.extend([disk_reads()] * 3)
        self._reads.append(disk_reads())
        return "warm" if self._reads[0] == self._reads[-1] else "cold"

    def preload(self, paths: Sequence[str]) -> None:
        """Read whole files in the background. That is several times cheaper than the same bytes in a shuffle."""
        waiting = deque(paths)
        for _ in paths[:PRELOADING_THREADS]:
            thread = threading.Thread(target=self._load, args=[waiting], name="featcache-preload", daemon=True)
            thread.start()
            self._threads.append(thread)

    def close(self) -> None:
        self._stopped = True

    def _load(self, waiting: deque[str]) -> None:
        # A file that cannot be read is reported by the batch that needs it.
        with contextlib.suppress(IndexError, OSError), open(os.devnull, "wb", 0) as nowhere:
            while not self._stopped:
                with open(waiting.popleft(), "rb", 0) as file:
                    while not self._stopped and os.sendfile(nowhere.fileno(), file.fileno(), None, PIECE_BYTES):
                        pass
