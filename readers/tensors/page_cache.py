"""Whether a stream's mapped bytes are in the page cache, and what to do if they are not."""

from __future__ import annotations

import contextlib
import os
import random
import resource
import sys
import threading
from collections import deque
from collections.abc import Sequence
from typing import BinaryIO

from featcache.format.memory.limits import usable_memory
from featcache.readers.tensors.column import Access
from featcache.readers.tensors.open_files import OpenFiles

MOST_PRELOADED_BYTES = 8 << 30
"""Batches come slowly until a preload ends, so it must end within seconds."""
PRELOADED_MEMORY_SHARE = 0.25
PRELOADING_THREADS = 8
PIECE_BYTES = 8 << 20
BYPASS_TIMES_MEMORY = 3
"""A shuffle of this many times the memory finds little in the page cache, and filling it costs more than reading."""
SAMPLES = 16


def disk_reads() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _mostly_cached(sources: Sequence[OpenFiles]) -> bool:
    """Whether most of these files are in the page cache, by a few sampled bytes.

    A container's files can be in pages that somebody else's memory pays for.
    """
    rng = random.Random()
    found = 0
    for source in rng.choices(sources, [one.files.size for one in sources], k=SAMPLES):
        file = source.files[rng.randrange(len(source.files))]
        before = disk_reads()
        with contextlib.suppress(OSError), open(source.header.store.location(file.path), "rb", 0) as opened:
            os.pread(opened.fileno(), 1, rng.randrange(file.size))
        found += disk_reads() == before
    return found > SAMPLES // 2


class PageCacheMonitor:
    """A map is quickest for bytes in the page cache, and slowest for others. It is used while two runs miss nothing."""

    def __init__(self) -> None:
        self._reads = deque([disk_reads()] * 3, maxlen=3)
        self._threads: list[threading.Thread] = []
        self._stopped = self._bypassed = False

    def expect_shuffle(self, sources: Sequence[OpenFiles], epoch_bytes: float) -> None:
        """After the first run, preload the files if they fit well, or bypass the cache if they are far too large."""
        size = sum(source.files.size for source in sources)
        memory = usable_memory()
        most_preloaded = min(MOST_PRELOADED_BYTES, PRELOADED_MEMORY_SHARE * memory, 2 * epoch_bytes)
        if min(size, epoch_bytes) > BYPASS_TIMES_MEMORY * memory:
            self._bypassed = not _mostly_cached(sources)
        elif size <= most_preloaded and disk_reads() != self._reads[-1]:
            self._preload([path for one in sources for path in one.header.store.locations(one.paths)])

    def access(self) -> Access:
        """How the next run is to be read. Call this once after each run."""
        if self._bypassed:
            return "direct"
        if self._threads:
            # Small reads would break up the large ones. They come back if the files do not stay in memory.
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            self._reads.extend([disk_reads()] * 3)
        self._reads.append(disk_reads())
        return "warm" if self._reads[0] == self._reads[-1] else "cold"

    def _preload(self, paths: Sequence[str]) -> None:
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
                    while not self._stopped and _read_piece(file, nowhere):
                        pass


def _read_piece(file: BinaryIO, nowhere: BinaryIO) -> int:
    """Bring the file's next bytes into the page cache, and count them. Only Linux can do so without a copy."""
    if sys.platform == "linux":
        return os.sendfile(nowhere.fileno(), file.fileno(), None, PIECE_BYTES)
    return len(file.read(PIECE_BYTES))
