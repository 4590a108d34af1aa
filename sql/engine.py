"""A DuckDB connection that lasts for one operation, spills to scratch and never downloads anything."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from typing import Any, Self

import pyarrow as pa

from featcache.format.errors import CacheError
from featcache.format.manifests.lists import regrouped
from featcache.format.storage.scratch import Scratch

MEMORY_LIMIT = "1GB"
BATCH_ROWS = 262_144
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

    def __init__(self, *, threads: int | None = None, bounded: bool = True) -> None:
        import duckdb  # Late, so that reading and training never load it.

        self.errors = duckdb
        self._scratch = Scratch()
        config: dict[str, Any] = {"temp_directory": self._scratch.path, "python_enable_replacements": False}
        config |= {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        limit = os.environ.get("FEATCACHE_MEMORY_LIMIT") or (MEMORY_LIMIT if bounded else None)
        # Each thread needs its own share of the limit, so on a large machine all cores would exhaust it.
        config["threads"] = threads or min(os.cpu_count() or 1, 4 if bounded else 1 << 16)
        try:
            self.connection = duckdb.connect(config=config | ({"memory_limit": limit} if limit else {}))
        except duckdb.Error as error:
            raise CacheError(
                f"FEATCACHE_MEMORY_LIMIT is {limit!r}: {error}. Give a size such as 4GB."
            ) from None
        self.connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        self.connection.close()
        self._scratch.close()
        # DuckDB wraps what a signal handler raised.
        if isinstance(error, RuntimeError) and str(error) == "Query interrupted":
            raise error.__cause__ or KeyboardInterrupt from None
        if isinstance(error, self.errors.Error | OSError) and is_exhaustion(error):
            raise CacheError(
                f"DuckDB ran out of room: {str(error).splitlines()[0].rstrip('.')}. Raise FEATCACHE_MEMORY_LIMIT "
                f"(by default {MEMORY_LIMIT}), or set TMPDIR to a folder with more space."
            ) from error

    def run(self, sql: str, params: Params = None) -> None:
        self.connection.execute(sql, params)

    def reader(self, sql: str, params: Params = None) -> pa.RecordBatchReader:
        """Read it to its end before the next statement."""
        return self.connection.sql(sql, params=params).to_arrow_reader(BATCH_ROWS)

    def table(self, sql: str, params: Params = None) -> pa.Table:
        return self.reader(sql, params).read_all()

    def value(self, sql: str, params: Params = None) -> Any:
        return self.table(sql, params)[0][0].as_py()

    @contextlib.contextmanager
    def seeing(self, name: str, table: pa.Table) -> Iterator[None]:
        """An Arrow table as a view, without a copy."""
        self.connection.register(name, table)
        yield
        self.connection.unregister(name)

    def load(self, name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """Stream rows into a new temporary table, which can spill. Columns are taken by position."""
        with self.seeing("_arriving", schema.empty_table()):
            self.run(f"CREATE TEMP TABLE {quoted(name)} AS FROM _arriving")
        for table in regrouped(tables, BATCH_ROWS):
            with self.seeing("_arriving", table):
                self.run(f"INSERT INTO {quoted(name)} FROM _arriving")


def is_exhaustion(error: BaseException) -> bool:
    return "Out of Memory" in str(error) or "No space left" in str(error)
