"""A plan's examples: its outline, its snapshots, and a table of columns and references."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import PlanError, brief, choices
from featcache.format.mapped import Mapped
from featcache.format.plan_file import Outline, Reading
from featcache.format.rows import Ints, whole
from featcache.readers.column import Access
from featcache.readers.gather import Gathered, references, split
from featcache.readers.grouped import Table
from featcache.readers.selection import Selection
from featcache.readers.source import Source

Batch = dict[str, Any]


@dataclass(frozen=True)
class Examples:
    outline: Outline
    sources: list[Source]
    names: list[str]
    """What the plan calls each source."""
    table: Table

    def __len__(self) -> int:
        return len(self.table)

    def run(self, positions: Ints, access: Access, *, checksums: bool = False) -> Run:
        table = self.table.take(positions)
        if checksums:
            for number, addresses in self.referenced(table).items():
                for _ in self.sources[number].verified_rows(np.unique(addresses)):
                    pass
        return Run(self.outline, self.sources, table, access)

    def prepare(self) -> None:
        """Do now, and once for all workers, what reading in any order would need."""
        self.table.mapped()
        used = [np.zeros(len(source.shelf.file_of), bool) for source in self.sources]
        if isinstance(self.table, Selection):
            used = [self.table.groups()]
        elif self.outline.readings:
            for table in self.table.scan():
                for number, addresses in self.referenced(table).items():
                    used[number][np.searchsorted(self.sources[number].shelf.bounds, addresses, "right") - 1] = (
                        True
                    )
        for reading in self.outline.readings.values():
            for part in reading.parts:
                self.sources[part.source].column(part.column).prepare(used[part.source])

    def referenced(self, table: pa.Table) -> dict[int, Ints]:
        """The addresses that some rows of `self.table` fetch, by source."""
        found: dict[int, list[Ints]] = {}
        for name, reading in self.outline.readings.items():
            for part, _, addresses in split(reading, self.sources, references(name, reading, table)[0]):
                found.setdefault(reading.parts[part].source, []).append(addresses)
        return {source: np.concatenate(pieces) for source, pieces in found.items()}

    def scalars(self) -> pa.Table:
        """All examples' scalar columns and `_position`, in mapped memory."""
        schema = self.outline.scalars.append(pa.field("_position", pa.int64()))

        def pieces() -> Iterator[pa.Table]:
            start = 0
            for table in self.table.scan():
                positions = np.arange(start, start := start + len(table))
                yield pa.table([*table.select(schema.names[:-1]).columns, positions], schema.names)

        return Mapped.of(schema, pieces()).table

    def unused(self) -> dict[str, pa.Table]:
        """For each source that is fetched from, the keys that no example fetches."""
        fetched = sorted({part.source for reading in self.outline.readings.values() for part in reading.parts})
        unused = {number: np.ones(self.sources[number].files.rows, bool) for number in fetched}
        for table in self.table.scan():
            for number, addresses in self.referenced(table).items():
                unused[number][addresses] = False
        keys = {}
        for number, flags in unused.items():
            source = self.sources[number]
            addresses = np.flatnonzero(flags) if source.kept is None else source.kept[flags[source.kept]]
            keys[self.names[number]] = source.keys(addresses)
        return keys

    def column(self, name: str) -> pa.Array:
        """A whole scalar column of the plan; or else of the rows that it fetches whole, such as an axis."""
        if name in self.table.schema.names:
            return _joined(table[name] for table in self.table.scan())
        known = list(self.outline.scalars.names)
        if isinstance(self.table, Selection):
            known = self.table.source.home.schema.plain.names
            if name in known:
                return _joined(table[name] for table in self.table.showing([name]).scan())
        for fetch, reading in self.outline.readings.items():
            if reading.spanned or reading.listed or any(part.stride > 1 for part in reading.parts):
                continue
            if all(name in self.sources[part.source].home.schema.plain.names for part in reading.parts):
                return _joined(self._fetched(fetch, reading, name, table) for table in self.table.scan())
        raise PlanError(f"The plan has no scalar column {brief(name)}. Select it. {choices(name, known)}")

    def _fetched(self, fetch: str, reading: Reading, name: str, table: pa.Table) -> pa.ChunkedArray:
        index, pieces, length = np.full(len(table), -1), [], 0
        for part, at, own in split(reading, self.sources, references(fetch, reading, table)[0]):
            pieces.append(self.sources[reading.parts[part].source].scalars([name]).take(own))
            index[at], length = np.arange(length, length + len(own)), length + len(own)
        pieces.append(self.sources[reading.parts[0].source].scalars([name]).schema.empty_table())
        found = pa.concat_tables(pieces, promote_options="permissive")
        return found[name].take(pa.array(index, mask=index < 0))

    def row_bytes(self) -> int:
        """About how much of its file one example's row takes, in the first source that is fetched from."""
        for reading in self.outline.readings.values():
            return self.sources[reading.parts[0].source].files.row_bytes
        return 64


def _joined(columns: Iterator[pa.ChunkedArray]) -> pa.Array:
    tables = [pa.table([column], ["values"]) for column in columns]
    return whole(pa.concat_tables(tables, promote_options="permissive")[0]) if tables else pa.array([], "int64")


class Run:
    """Some examples whose tensors have been located, ready to be cut into batches."""

    def __init__(self, outline: Outline, sources: list[Source], table: pa.Table, access: Access) -> None:
        self._scalars = {name: whole(table[name]) for name in outline.scalars.names}
        self._cutters = {name: _cutter(column) for name, column in self._scalars.items()}
        self._fetches = [Gathered(*item, sources, table, access) for item in outline.readings.items()]
        self.size = table.nbytes + sum(fetch.size for fetch in self._fetches)
        self.mapped = all(fetch.mapped for fetch in self._fetches)

    def fetch(self) -> None:
        for gathered in self._fetches:
            gathered.fetch()

    def batch(self, start: int, stop: int) -> Batch:
        batch = {name: cut(start, stop) for name, cut in self._cutters.items()}
        for fetch in self._fetches:
            batch |= fetch.batch(start, stop)
        return batch

    def examples(self, start: int, stop: int) -> list[Batch]:
        columns = {name: column[start:stop].to_pylist() for name, column in self._scalars.items()}
        for fetch in self._fetches:
            columns |= fetch.examples(start, stop)
        return [{name: values[at] for name, values in columns.items()} for at in range(stop - start)]


def _cutter(column: pa.Array) -> Callable[[int, int], Any]:
    """Numbers become an array; everything else, and numbers among which there is a null, a list."""
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        if column.null_count:
            return lambda a, b: column[a:b].to_pylist() if column[a:b].null_count else np.array(column[a:b])
        numbers = column.to_numpy(zero_copy_only=False, writable=True)
        return lambda a, b: numbers[a:b]
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return lambda a, b: column[a:b].to_numpy(zero_copy_only=False).tolist()
    return lambda a, b: column[a:b].to_pylist()
