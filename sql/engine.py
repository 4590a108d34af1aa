"""A DuckDB connection that lasts for one operation, spills to scratch and never downloads anything."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from importlib import resources
from typing import Any, Self, TypeVar

import pyarrow as pa

from featcache.format.errors import CacheError
from featcache.format.manifests.lists import regrouped
from featcache.format.storage.scratch import Scratch

MEMORY_LIMIT = "1GB"
MOST_BOUNDED_THREADS = 4
BATCH_ROWS = 262_144
T = TypeVar("T")
Params = Mapping[str, Any] | list[Any] | None


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@functools.cache
def script(name: str) -> str:
    return resources.files("featcache.sql").joinpath(f"{name}.sql").read_text(encoding="utf-8")


@functools.cache
def statements(name: str) -> dict[str, str]:
    """The statements of a script, by the `-- name:` line before each."""
    _, *parts = re.split(r"^-- name: (\w+)\n", script(name), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


class Engine:
    """Use it in a `with` block: a connection that is open across a fork hangs the child."""

    def __init__(self, *, bounded: bool = True) -> None:
        """Without `bounded`, DuckDB may use all cores, and all memory unless FEATCACHE_MEMORY_LIMIT is set."""
        import duckdb  # Late, so that reading and training never load it.

        self.errors = duckdb
        self._scratch = Scratch()
        config: dict[str, Any] = {"temp_directory": self._scratch.path, "python_enable_replacements": False}
        config |= {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        limit = os.environ.get("FEATCACHE_MEMORY_LIMIT") or (MEMORY_LIMIT if bounded else None)
        try:
            self.connection = duckdb.connect(config=config | ({"memory_limit": limit} if limit else {}))
        except duckdb.ParserException as error:
            raise CacheError(
                f"FEATCACHE_MEMORY_LIMIT is {limit!r}: {error}. Give a size such as 4GB."
            ) from None
        except duckdb.Error as error:
            raise CacheError(
                f"DuckDB cannot start: {error}. Check the limits on memory and threads (ulimit -v and -u)."
            ) from None
        self.connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        if bounded:
            # DuckDB's default obeys cgroups and Slurm. Each thread needs its own memory, so many would exceed the
            # limit.
            self.connection.execute(f"SET threads = least(current_setting('threads'), {MOST_BOUNDED_THREADS})")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        # Without the interrupt, closing would wait for a query whose rows were only partly read.
        self.connection.interrupt()
        self.connection.close()
        self._scratch.close()
        if error is not None and self.is_exhaustion(error):
            raise CacheError(
                f"DuckDB ran out of room: {str(error).splitlines()[0].rstrip('.')}. Raise FEATCACHE_MEMORY_LIMIT "
                f"(by default {MEMORY_LIMIT}), or set TMPDIR to a folder with more space."
            ) from error

    def is_exhaustion(self, error: BaseException) -> bool:
        """Whether DuckDB ran out of memory, or of disk to spill to."""
        if isinstance(error, self.errors.OutOfMemoryException):
            return True
        # A full disk has no class of its own, and Arrow turns any error among a reader's batches into an OSError.
        full = str(error).startswith("IO Error") and os.strerror(errno.ENOSPC) in str(error)
        unclassed = isinstance(error, self.errors.IOException | OSError)
        return unclassed and (full or str(error).startswith("Out of Memory Error"))

    def call(self, work: Callable[[], T]) -> T:
        """Do DuckDB's work on another thread, so that the calling thread stays in Python and can handle a signal.

        DuckDB itself may not look for signals until a query ends, and then drops what their handler raised.
        """
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        thread = threading.Thread(target=run, name="featcache-duckdb")
        try:
            thread.start()
            return result.result()
        finally:
            # An interrupt is lost if it comes before the query has begun.
            while thread.ident and not result.done():
                self.connection.interrupt()
                wait([result], 0.02)
            if thread.ident:
                thread.join()

    def run(self, sql: str, params: Params = None) -> None:
        self.call(lambda: self.connection.execute(sql, params))

    def reader(self, sql: str, params: Params = None) -> pa.RecordBatchReader:
        """The result in batches, which must all be read before the next statement runs."""
        batches = self.call(lambda: self.connection.sql(sql, params=params).to_arrow_reader(BATCH_ROWS))
        following = functools.partial(self.call, lambda: next(batches, None))
        return pa.RecordBatchReader.from_batches(batches.schema, iter(following, None))

    def table(self, sql: str, params: Params = None) -> pa.Table:
        return self.call(lambda: self.connection.sql(sql, params=params).to_arrow_reader(BATCH_ROWS).read_all())

    def value(self, sql: str, params: Params = None) -> Any:
        return self.table(sql, params)[0][0].as_py()

    @contextlib.contextmanager
    def seeing(self, name: str, table: pa.Table) -> Iterator[None]:
        """Show an Arrow table to SQL as the view `name`, without a copy."""
        self.connection.register(name, table)
        yield
        self.connection.unregister(name)

    def load(self, name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """Stream rows into a new temporary table, which can spill. Columns are matched by their order."""
        pieces = regrouped(tables, BATCH_ROWS)
        # A statement takes milliseconds, so the one that creates the table also loads the first piece, if that fits.
        first = next(pieces, schema.empty_table())
        if first.schema.types != schema.types:
            pieces = itertools.chain([first], pieces)
            first = schema.empty_table()
        with self.seeing("_arriving", first.rename_columns(schema.names)):
            self.run(f"CREATE TEMP TABLE {quoted(name)} AS FROM _arriving")
        for table in pieces:
            with self.seeing("_arriving", table):
                self.run(f"INSERT INTO {quoted(name)} FROM _arriving")
