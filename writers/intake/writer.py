"""`cache.writer()`: for people with a loop of their own."""

from __future__ import annotations

import contextlib
import os
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Self

from featcache.format.errors import CacheError, SchemaError, brief, count, log, some
from featcache.format.manifests.commits import publish_commit
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.versions import head_number
from featcache.format.memory.device import finish_device_work
from featcache.format.memory.rows import Rows
from featcache.writers.intake.batch import as_columns, key_values, length_of, rows_of, with_origin
from featcache.writers.intake.output import PartitionWriter
from featcache.writers.signals import exiting_on_sigterm, uninterrupted

MOST_REMEMBERED_KEYS = 250_000
WAITING_BYTES = 4 << 20
WAITING_BATCHES = 32
"""Batches are passed on several at a time, since holding signals back costs as much as checking a small batch."""


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


class Writer:
    """Adds rows to a cache from a loop of your own. `Cache.writer` makes one.

    Rows count once they are committed: by `commit`, or on leaving the `with` block. Ctrl-C, SIGTERM and a refused
    row also commit the rows before them. Any other exception drops those that were not committed, and says so.
    Values are taken as they are at the time of the call. A refused row or batch changes nothing.
    """

    def __init__(self, header: CacheHeader, name: str | None = None, *, commit_on_error: bool = False) -> None:
        self._header = header
        self._name = process_name() if name is None else str(name)
        self._base = head_number(header)
        self._output = PartitionWriter(header)
        self._commit_on_error = commit_on_error
        """False for an import, which must find its sources unchanged before each commit."""
        self._keys: set[Any] = set()
        self._closed: str | None = None
        self._waiting: list[tuple[Rows, str]] = []
        """Checked batches that `_output` does not have yet, each with the writer's name at the time."""
        self._waiting_bytes = 0
        self._uncommitted = 0
        self._refusal: SchemaError | None = None
        self._signals = contextlib.ExitStack()

    def add(self, row: Mapping[str, Any]) -> None:
        """Add one row. `add_batch` is many times faster for small rows."""
        with self._noting_refusal():
            if not isinstance(row, Mapping):
                raise SchemaError(f"A row is a dict of column values, not {brief(row)}.")
            self._add({name: [value] for name, value in row.items()}, "The row")

    def add_batch(self, columns: Any) -> None:
        """Add a dict of columns, each a batched array or a list; or a list of row dicts, or an Arrow table."""
        with self._noting_refusal():
            self._add(as_columns(self._header.schema, columns, "The batch"), "The batch")

    def commit(self) -> None:
        """Make the rows added so far durable and visible, all or none."""
        with uninterrupted(), self._writing():
            self._pass_on()
            if files := self._output.finish():
                publish_commit(self._header, "writer", self._name, files)
            self._keys.clear()
            self._uncommitted = 0

    def __enter__(self) -> Self:
        self._signals.enter_context(exiting_on_sigterm())
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._signals:
            try:
                if error is None:
                    self.commit()
                elif self._commit_on_error and self._uncommitted and not self._closed:
                    self._leave_after(error)
            finally:
                self._output.abort()
                self._closed = "has left its `with` block"

    def _leave_after(self, error: BaseException) -> None:
        """The program's own exception may be its way to reject the rows, so it commits nothing."""
        rows = count(self._uncommitted, "row")
        if isinstance(error, KeyboardInterrupt | SystemExit) or error is self._refusal:
            self.commit()
            error.add_note(f"The writer has committed the {rows} that it held.")
        else:
            log.warning(
                "%s: a writer has dropped %s that it had not committed, since its `with` block raised %s.",
                *(self._header.url, rows, type(error).__name__),
            )

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except SchemaError as error:
            self._refusal = error
            raise

    def _add(self, columns: Mapping[str, Any], what: str) -> None:
        if not length_of(columns, what):
            return
        self._check_open()
        finish_device_work()
        rows = rows_of(self._header, columns, what)
        keys = key_values(rows.scalars.select(self._header.schema.key))
        distinct = set(keys)
        if len(distinct) < len(keys) or not self._keys.isdisjoint(distinct):
            repeated = [key for key, times in Counter(keys).items() if times > 1 or key in self._keys]
            raise SchemaError(
                f"The key {some(repeated)} is given twice in one commit to {self._header.url}. "
                "Add each key once, or make the key longer so that it tells these rows apart."
            )
        size = sum(len(values.data) for values in rows.tensors.values()) + rows.scalars.get_total_buffer_size()
        if self._waiting_bytes + size < WAITING_BYTES and len(self._waiting) < WAITING_BATCHES:
            self._hold(rows.kept(), size)
        else:
            with uninterrupted(), self._writing():
                self._hold(rows, size)
                self._pass_on()
        # These keys only serve to refuse a repeat early. The merge compares all keys.
        if len(self._keys) < MOST_REMEMBERED_KEYS:
            self._keys |= distinct

    def _hold(self, rows: Rows, size: int) -> None:
        self._waiting_bytes += size
        self._uncommitted += len(rows)
        # A signal may come anywhere here. With this one step, the batch is added whole or not at all.
        self._waiting.append((rows, self._name))

    def _pass_on(self) -> None:
        for rows, name in self._waiting:
            self._output.add(with_origin(rows, None, self._base, name))
        self._waiting.clear()
        self._waiting_bytes = 0

    def _check_open(self) -> None:
        if self._closed:
            raise CacheError(f"This writer of {self._header.url} {self._closed}. Open another: cache.writer().")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._check_open()
        try:
            yield
        except BaseException:
            self._output.abort()
            self._closed = "failed, and dropped the rows that it had not committed"
            raise
