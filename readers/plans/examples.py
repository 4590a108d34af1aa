"""A plan's examples: its header, its snapshots, and a table of columns and references."""

from __future__ import annotations

import array
import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import PlanError, brief, choices, count
from featcache.format.manifests.plan_file import PlanHeader
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Ints, one_array
from featcache.format.tensor import DTYPES
from featcache.readers.plans.runs import chunks
from featcache.readers.plans.selection import Picked, Selection
from featcache.readers.plans.steps import Steps
from featcache.readers.snapshot.gather import references, split
from featcache.readers.snapshot.located import LocatedExamples
from featcache.readers.snapshot.padding import with_padding
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.column import Access
from featcache.readers.tensors.row_groups import Table

ABSENT = -1
"""The length of a null tensor."""


@dataclass(frozen=True)
class PlanExamples:
    header: PlanHeader
    sources: list[SnapshotReader]
    names: list[str]
    """What the plan calls each source."""
    table: Table

    def __post_init__(self) -> None:
        object.__setattr__(self, "header", with_padding(self.header))

    def __len__(self) -> int:
        return len(self.table)

    def run(self, indexes: Ints, access: Access, *, checksums: bool = True) -> LocatedExamples:
        """These examples, located. With `checksums`, damaged bytes raise `CorruptError` now or when they are read."""
        return LocatedExamples(self.header, self.sources, self.table.take(indexes), access, checksums)

    def at(self, indexes: Sequence[int]) -> list[dict[str, Any]]:
        """Whole examples, with one read. Negative indexes count from the end."""
        index = self.index_of(indexes)
        examples = self.run(index, "once").examples(0, len(index))
        return [example | {"_position": at} for example, at in zip(examples, index.tolist(), strict=True)]

    def index_of(self, indexes: Sequence[int]) -> Ints:
        """The indexes counted from 0. One that the plan does not have raises `IndexError`."""
        length = len(self.table)
        indexes = list(indexes)
        with contextlib.suppress(OverflowError):
            # As unsigned numbers, negative ones overflow, and then take the slower way below.
            unsigned = array.array("Q", indexes)
            if indexes and max(indexes) < length:
                return np.frombuffer(unsigned, np.int64)
        numbers = [operator.index(index) for index in indexes]
        if outside := [number for number in numbers if not -length <= number < length]:
            raise IndexError(f"The plan has {count(length, 'example')}, so there is none at {outside[0]}.")
        return np.array([number % length for number in numbers], np.int64)

    def prepare(self) -> None:
        """Do now, and once for all workers, what reading in any order would need."""
        self.table.mapped()
        used = [np.zeros(len(source.open_files.file_of), bool) for source in self.sources]
        if isinstance(self.table, Selection):
            used = [self.table.groups()]
        elif self.header.fetches:
            for table in self._referring():
                for number, addresses in self.referenced(table).items():
                    used[number][
                        np.searchsorted(self.sources[number].open_files.bounds, addresses, "right") - 1
                    ] = True
        for spec in self.header.fetches.values():
            for part in spec.parts:
                self.sources[part.source].column(part.column).prepare(used[part.source])

    def _referring(self) -> Iterator[pa.Table]:
        """Tables that hold all the plan's references, and no others. The steps of a row are not spelled out."""
        table = self.table
        if isinstance(table, Picked) and isinstance(steps := table.base, Steps):
            rows = np.flatnonzero(steps.rows_of(table.runs, len(table)))
            return (steps.rows.take(rows[index]) for index in chunks(len(rows)))
        return (table.rows if isinstance(table, Steps) else table).scan()

    def shapes(self, name: str) -> list[tuple[int | str, ...]]:
        """The declared shape of each part of a fetch."""
        parts = self.header.fetches[name].parts
        return [self.sources[part.source].header.schema.tensors[part.column].shape for part in parts]

    def stored_lengths(self, name: str, addresses: Ints) -> Ints:
        """The size of the first axis at each of a fetch's references. No tensor is read."""
        spec = self.header.fetches[name]
        lengths = np.full(len(addresses), ABSENT)
        for number, at, own in split(spec, self.sources, addresses):
            part = spec.parts[number]
            shapes, present = self.sources[part.source].column(part.column).shapes(own)
            lengths[at] = np.where(present, shapes[:, 0], ABSENT)
        return lengths

    def referenced(self, table: pa.Table) -> dict[int, Ints]:
        """The addresses that some rows of `self.table` fetch, by source."""
        found: dict[int, list[Ints]] = {}
        for name, spec in self.header.fetches.items():
            for part, _, addresses in split(spec, self.sources, references(name, spec, table)[0]):
                found.setdefault(spec.parts[part].source, []).append(addresses)
        return {source: np.concatenate(pieces) for source, pieces in found.items()}

    def scalars(self) -> pa.Table:
        """All examples' scalar columns and `_position`, in mapped memory."""
        schema = self.header.scalars.append(pa.field("_position", pa.int64()))

        def pieces() -> Iterator[pa.Table]:
            start = 0
            for table in self.table.scan():
                indexes = np.arange(start, start := start + len(table))
                yield pa.table([*table.select(schema.names[:-1]).columns, indexes], schema.names)

        return MappedTable.of(schema, pieces(), len(self)).table

    def unused(self) -> dict[str, pa.Table]:
        """For each source that is fetched from, the keys that no example fetches."""
        fetched = sorted({part.source for spec in self.header.fetches.values() for part in spec.parts})
        unused = {number: np.ones(self.sources[number].files.rows, bool) for number in fetched}
        for table in self._referring():
            for number, addresses in self.referenced(table).items():
                unused[number][addresses] = False
        keys = {}
        for number, flags in unused.items():
            source = self.sources[number]
            addresses = np.flatnonzero(flags) if source.kept is None else source.kept[flags[source.kept]]
            keys[self.names[number]] = source.keys(addresses)
        return keys

    def column(self, name: str) -> pa.Array:
        return _joined(self.pieces(name))

    def pieces(self, name: str) -> Iterator[pa.ChunkedArray]:
        """A scalar column of the plan; or else of the rows that it fetches whole, such as an axis."""
        if name in self.table.schema.names:
            return (table[name] for table in self._showing(name).scan())
        known = list(self.header.scalars.names)
        if isinstance(self.table, Selection):
            known = self.table.source.header.schema.plain.names
            if name in known:
                return (table[name] for table in self.table.showing([name]).scan())
        fetches = [
            fetch
            for fetch, spec in self.header.fetches.items()
            if not (spec.spanned or spec.listed or any(part.stride > 1 for part in spec.parts))
            and all(name in self.sources[part.source].header.schema.plain.names for part in spec.parts)
        ]
        if fetches:
            return (self._agreed(fetches, name, table) for table in self.table.scan())
        raise PlanError(f"The plan has no scalar column {brief(name)}. Select it. {choices(name, known)}")

    def _showing(self, name: str) -> Table:
        """The table, without other scalars where reading them would cost something."""
        if isinstance(self.table, Selection) and name in self.header.scalars.names:
            return self.table.showing([name])
        return self.table

    def _agreed(self, fetches: Sequence[str], name: str, table: pa.Table) -> pa.ChunkedArray:
        """A column of the rows that several fetches read. They must agree wherever two of them have a value."""
        found = self._fetched(fetches[0], name, table)
        for fetch in fetches[1:]:
            other = self._fetched(fetch, name, table)
            try:
                differs = pc.any(pc.not_equal(found, other)).as_py()
            except pa.ArrowException:
                differs = not found.equals(other)
            if differs:
                raise PlanError(
                    f"The rows of {fetches[0]!r} and {fetch!r} differ in {name!r}, so the name is ambiguous. Select "
                    f"the one that is meant as a column of the plan, such as greatest(a.{name}, b.{name}) AS {name}."
                )
            found = pc.coalesce(found, other)
        return found

    def _fetched(self, fetch: str, name: str, table: pa.Table) -> pa.ChunkedArray:
        spec = self.header.fetches[fetch]
        index = np.full(len(table), -1)
        pieces = []
        length = 0
        for part, at, own in split(spec, self.sources, references(fetch, spec, table)[0]):
            pieces.append(self.sources[spec.parts[part].source].scalars([name]).take(own))
            index[at] = np.arange(length, length + len(own))
            length = length + len(own)
        pieces.append(self.sources[spec.parts[0].source].scalars([name]).schema.empty_table())
        found = pa.concat_tables(pieces, promote_options="permissive")
        return found[name].take(pa.array(index, mask=index < 0))

    def row_bytes(self) -> int:
        """About how much of its file one example's row or step takes, in the first source that is fetched from."""
        for name, spec in self.header.fetches.items():
            if spec.single and not spec.ragged:
                return math.prod(map(int, self.shapes(name)[0][1:])) * DTYPES[spec.dtype].itemsize
            return self.sources[spec.parts[0].source].files.row_bytes
        return 64


def _joined(columns: Iterator[pa.ChunkedArray]) -> pa.Array:
    tables = [pa.table([column], ["values"]) for column in columns]
    return (
        one_array(pa.concat_tables(tables, promote_options="permissive")[0])
        if tables
        else pa.array([], "int64")
    )
