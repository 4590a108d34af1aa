"""A cache's state loaded into DuckDB, where ledger.sql and keys.sql answer questions about it."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CorruptError
from featcache.format.manifests.commits import failure_fields
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.skips import skip_fields
from featcache.format.manifests.state import State, file_rows, index_rows, key_rows
from featcache.format.manifests.versions import index_fields, key_list_fields
from featcache.format.memory.rows import ints_of
from featcache.sql.engine import Engine, statements
from featcache.sql.ledger.focus import Focus, Part
from featcache.sql.ledger.key_order import spliced

ADDRESSES = pa.schema([("_address", pa.int64())])
SCRIPTS = [f"ledger/{name}" for name in ("ledger", "keys", "diff", "compact", "absorb")]
FILES = pa.schema(
    [(name, pa.int64()) for name in ("_file", "_start", "_turn", "_quiet")]
    + [("_by_writer", pa.bool_()), ("_lost", pa.bool_()), ("_partition", pa.string())]
)


def partition_text(header: CacheHeader, values: dict[str, Any]) -> str | None:
    """A partition as the key list names it: a JSON list of its values."""
    names = header.schema.partition_by
    return (
        json.dumps([values.get(name) for name in names], ensure_ascii=False, separators=(",", ":"))
        if names
        else None
    )


class KeyedEngine:
    """An engine in which a cache's key columns are k0, k1 and so on, whatever the user called them."""

    def __init__(self, engine: Engine, header: CacheHeader) -> None:
        self.engine = engine
        self.header = header
        self._aliases = [f"k{at}" for at in range(len(header.schema.key))]

    def load(self, name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """Load a table whose key columns come first."""
        names = [*self._aliases, *schema.names[len(self._aliases) :]]
        renamed = pa.schema(zip(names, schema.types, strict=True))
        self.engine.load(name, renamed, (table.rename_columns(names) for table in tables))

    def run(self, name: str, **params: Any) -> None:
        self.engine.run(self._sql(name), params)

    def stream(self, name: str, schema: pa.Schema | None = None, **params: Any) -> Iterator[pa.Table]:
        """The result of the statement `name`. With `schema`, the columns take its names and types."""
        for batch in self.engine.reader(self._sql(name), params):
            table = pa.table(batch)
            yield table if schema is None else table.rename_columns(schema.names).cast(schema)

    def table(self, name: str, **params: Any) -> pa.Table:
        return self.engine.table(self._sql(name), params)

    def keys(self, name: str, *more: tuple[str, pa.DataType], **params: Any) -> pa.Table:
        """A result that starts with the key columns, which get their declared names. `more` are the other columns."""
        schema = pa.schema([*self.header.schema.key_fields, *more])
        return pa.concat_tables([schema.empty_table(), *self.stream(name, schema, **params)]).combine_chunks()

    def row(self, name: str, **params: Any) -> dict[str, Any]:
        return dict(self.table(name, **params).to_pylist()[0])

    def _sql(self, name: str) -> str:
        found = next(script[name] for script in map(statements, SCRIPTS) if name in script)
        return found.replace("{key}", ", ".join(self._aliases))


class Ledger(KeyedEngine):
    """A cache's state in DuckDB. `files` are the merged and then the unmerged files, as `_file` numbers them."""

    def __init__(self, engine: Engine, state: State, focus: Focus | None = None, *, rows: bool = True) -> None:
        """With a `focus`, only the keys in focus are loaded. Without `rows`, only the key list is loaded."""
        super().__init__(engine, state.header)
        header = state.header
        head = state.head
        self.state = state
        self.focus = focus
        merged = state.merged if rows else FileList.of([])
        unmerged = state.sound_unmerged if rows else []
        self.lost = state.lost(merged) if rows else []
        self.files = merged + FileList.of(unmerged)
        turns = {commit: at for at, commit in enumerate(dict.fromkeys(file.commit for file in unmerged), 1)}
        lost = set(self.lost)
        partitions = self.files.table["partition"].to_pylist()
        texts = {stored: partition_text(header, json.loads(stored)) for stored in set(partitions)}
        quiet = np.zeros(len(self.files), np.int64)
        if focus and rows:
            quiet[: len(merged)] = np.diff(merged.starts)
            np.subtract.at(quiet, ints_of(focus.rows.table["_file"]), 1)
        columns = [
            range(len(self.files)),
            self.files.starts[:-1].tolist(),
            [0] * len(merged) + [turns[file.commit] for file in unmerged],
            quiet.tolist(),
            [False] * len(merged) + [file.kind == "writer" for file in unmerged],
            [at in lost for at in range(len(self.files))],
            [texts[stored] for stored in partitions],
        ]
        engine.load("files", FILES, [pa.table(list(map(list, columns)), schema=FILES)])
        self.load(
            "keys", key_list_fields(header.schema), [focus.entries.table] if focus else key_rows(header, head)
        )
        index = [focus.rows.table] if focus else index_rows(header, head)
        stored = itertools.chain(index, file_rows(header, unmerged, len(merged)))
        self.load("stored", index_fields(header.schema), stored if rows else [])
        self.run("judge", closed=head.closed)

    def find_missing(self) -> int:
        """Make the tables `skipped`, `missing` and `failed`, and count the missing keys."""
        state = self.state
        self.load("failures", failure_fields(self.header.schema), [state.merged_skips, state.failures])
        self.run("find_missing")
        return int(self.row("count_missing")["missing"])

    def new_key_list(self) -> Iterator[pa.Table]:
        """The whole key list as keys.sql has settled it."""
        fields = key_list_fields(self.header.schema)
        old = key_rows(self.header, self.state.head)
        return self._whole("settled", fields, old, self.focus.entries if self.focus else None)

    def chosen_index(self) -> Iterator[pa.Table]:
        """The key index of all chosen rows, with the places that they have before any file is rewritten."""
        fields = index_fields(self.header.schema)
        old = index_rows(self.header, self.state.head)
        return self._whole("chosen_index", fields, old, self.focus.rows if self.focus else None)

    def _whole(
        self, name: str, fields: pa.Schema, old: Iterable[pa.Table], part: Part | None
    ) -> Iterator[pa.Table]:
        """The sorted result of the statement `name`.

        If only a `part` of the list `old` was loaded, it replaces that part.
        """
        result = self.stream(name, fields)
        return spliced(old, part.places, result, fields, len(self.header.schema.key)) if part else result

    def skips(self, name: str = "skipped", **params: Any) -> pa.Table:
        """A result with the columns of a skip list: by default, all the skips that count."""
        fields = skip_fields(self.header.schema)
        return self.keys(name, *list(zip(fields.names, fields.types, strict=True))[-2:], **params)

    def check_accounted_for(self) -> None:
        """Raise if a commit has lost a file in a cache without declared keys, where no key would show as missing."""
        if self.state.void and not self.state.head.closed:
            raise CorruptError(
                f"{self.header.url}/{self.state.void[0].path} was committed, but is missing or has another size. "
                "Restore it, or run `featcache repair` on the cache to discard its commit and write those rows again."
            )


@contextlib.contextmanager
def open_ledger(state: State, focus: Focus | None = None, *, rows: bool = True) -> Iterator[Ledger]:
    with Engine() as engine:
        yield Ledger(engine, state, focus, rows=rows)
