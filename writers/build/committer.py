"""Writing behind the encoder: a thread that stores finished rows, and commits by bytes or by time."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from featcache.format.errors import CacheError, count, log, some_rows
from featcache.format.manifests.commits import Failure, publish_commit
from featcache.format.manifests.state import file_rows
from featcache.format.memory.rows import Ints, Rows
from featcache.format.parquet.data_file import DataFile
from featcache.format.storage.store import UploadGone
from featcache.writers.encode.encoder import EncodedRows
from featcache.writers.intake.batch import key_values
from featcache.writers.intake.output import PartitionWriter
from featcache.writers.intake.work_list import WorkList, restamped
from featcache.writers.upkeep.fold import fold_if_due
from featcache.writers.upkeep.rewrite import without_rows

COMMIT_BYTES = 1 << 30
QUEUED_BYTES = 256 << 20
QUEUED_BATCHES = 256
REST_SECONDS = 0.01
"""An idle writer takes no batch for this long. Waking for each small one costs more than storing it."""
CHANGED = "The source changed while it was being encoded."


def _bytes_held(rows: Rows) -> int:
    """`Rows.size` leaves out what lies around a slice, and is slow to work that out."""
    scalars: int = rows.scalars.get_total_buffer_size()
    return scalars + sum(int(values.sizes.sum()) for values in rows.tensors.values())


class Committer:
    """Stores rows on a thread. `close` commits all rows that were put, so call it after an exception too."""

    def __init__(
        self,
        work: WorkList,
        writer: str,
        base: int,
        folder: str,
        seconds: float,
        stamp: Callable[..., Any] | None,
    ) -> None:
        self._work = work
        self._writer = writer
        self._base = base
        self._folder = folder
        self._seconds = seconds
        self._stamp = stamp
        self._output = PartitionWriter(work.header)
        self._closing = threading.Event()
        self._held = EncodedRows()
        self._inbox: queue.SimpleQueue[EncodedRows | None] = queue.SimpleQueue()
        self._taken: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._queued: deque[int] = deque()
        self._error: BaseException | None = None
        self.committed = self.failed = self.skipped = 0
        self._thread = threading.Thread(target=self._serve, name="featcache-writer", daemon=True)
        self._thread.start()

    def put(self, finished: EncodedRows) -> None:
        """Returns once the rows' memory is the caller's again. It waits while too much is queued."""
        size = sum(map(_bytes_held, finished.rows))
        # What is too large to queue is written straight from the encoder's memory.
        direct = size > QUEUED_BYTES or not self._seconds
        finished.rows = finished.rows if direct else [rows.kept() for rows in finished.rows]
        self._queued.append(size)
        self._inbox.put(finished)
        while self._queued and (
            direct
            or not self._taken.empty()
            or len(self._queued) > QUEUED_BATCHES
            or sum(self._queued) > QUEUED_BYTES
        ):
            self._taken.get()
            self._queued.popleft()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._inbox.put(None)
        self._closing.set()
        self._thread.join()
        if self._error:
            raise self._error

    def _serve(self) -> None:
        due: float | None = None
        idle = EncodedRows()
        while True:
            try:
                finished = self._inbox.get(
                    timeout=None if due is None else min(3600, max(0, due - time.monotonic()))
                )
            except queue.Empty:
                finished = idle
            due = time.monotonic() + self._seconds if due is None else due
            try:
                if finished is not None and not self._error:
                    self._store(finished)
                if finished is None or time.monotonic() >= due or self._output.size >= COMMIT_BYTES:
                    due = None
                    self._commit()
            except BaseException as error:
                self._output.abort()
                self._held = EncodedRows()
                due = None
                # gc took a file from under a process that was paused. The next round finds its keys missing.
                self._error = self._error or (None if isinstance(error, UploadGone) else error)
            if finished is None:
                return
            if finished is not idle:
                self._taken.put(None)
            if self._inbox.empty():
                self._closing.wait(min(REST_SECONDS, self._seconds))

    def _store(self, finished: EncodedRows) -> None:
        for rows in finished.rows:
            self._output.add(rows, _bytes_held(rows))
        finished.rows = []
        self._held.ordinals += finished.ordinals
        self._held.groups += finished.groups
        self._held.failures += finished.failures
        self._held.doubts += finished.doubts

    def _commit(self) -> None:
        header = self._work.header
        held = self._held
        self._held = EncodedRows()
        files = self._output.finish()
        failures = held.failures
        if self._stamp and files and len(changed := self._changed(held)):
            keys = self._work.keys(changed)
            log.warning(
                "%s: %s not stored (%s). %s Build again.",
                header.url,
                count(len(keys), "row"),
                some_rows(keys),
                CHANGED,
            )
            failures += [Failure(tuple(key.values()), CHANGED, self._base) for key in keys.to_pylist()]
            files = self._without(files, set(key_values(keys)))
        if held.doubts:
            # A round's leader turns the failures of the build's writers into skips. Those of another name are
            # dealt out again, after all other keys.
            publish_commit(header, "build", f"{self._writer}-unsure", [], held.doubts)
        if files or failures:
            publish_commit(header, "build", self._writer, files, failures)
            self.committed += sum(file.rows for file in files)
            self.skipped += sum(failure.skip for failure in failures)
            self.failed += sum(not failure.skip for failure in failures)
            # Folding is housekeeping. Whatever is wrong, the next survey meets it too.
            with contextlib.suppress(CacheError):
                fold_if_due(header, self._folder)

    def _changed(self, held: EncodedRows) -> Ints:
        """The ordinals of the groups in which a source no longer has the stamp that it had at the start."""
        assert self._stamp is not None
        ordinals = np.concatenate(held.ordinals)
        groups = np.concatenate(held.groups)
        stale = restamped(self._work, self._stamp, ordinals)
        changed: Ints = ordinals[np.isin(groups, groups[stale])]
        return changed

    def _without(self, files: list[DataFile], keys: set[Any]) -> list[DataFile]:
        header = self._work.header
        kept: list[DataFile] = []
        for file, table in zip(files, file_rows(header, files), strict=True):
            stale = np.flatnonzero([key in keys for key in key_values(table.select(header.schema.key))])
            if not len(stale):
                kept.append(file)
                continue
            kept += without_rows(header, file, stale)
            header.store.delete(file.path)
        return kept
