"""A plan's examples in any order, one by one or in small batches, as a map-style dataset is asked for them."""

from __future__ import annotations

import contextlib
import operator
from bisect import bisect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from featcache.format.manifests.plan_file import FetchSpec, reference_columns
from featcache.format.memory.kernel import intervals_of
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import Array, Ints, bounds_of
from featcache.format.tensor import DTYPES
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.selection import Picked, Selection
from featcache.readers.snapshot.direct_rows import Cells, direct_column
from featcache.readers.snapshot.located import Batch, dicts_of
from featcache.readers.snapshot.packing import Packing, varying_axes
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.direct import END_OF_ROW, NotDirect
from featcache.readers.tensors.row_groups import RowGroupTable

ByRow = Callable[[int], Any]


class ExampleReader:
    """Making it prepares the plan, which workers then share. Indexes are as in `PlanExamples.at`.

    The usual plans on a file system take a microsecond or two for an example. Others take the way of all batches.
    """

    def __init__(self, plan: PlanExamples, checksums: bool = True) -> None:
        self.plan = plan
        self._checksums = checksums
        self._length = len(plan)
        self._direct  # noqa: B018

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_direct"}

    @cached_property
    def _direct(self) -> _DirectPlan | None:
        self.plan.prepare()
        try:
            return _DirectPlan(self.plan, self._checksums)
        except NotDirect:
            return None

    def example(self, index: int) -> Batch:
        """Tensors as NumPy arrays, and scalars as Python values."""
        if (direct := self._direct) and 0 <= (row := operator.index(index)) < self._length:
            try:
                return direct.example(row)
            except NotDirect:
                pass
        return self._located([index])[0]

    def examples(self, indexes: Sequence[int]) -> list[Batch]:
        if (direct := self._direct) and direct.alike and len(indexes) > 1:
            with contextlib.suppress(NotDirect):
                return direct.examples(self.plan.index_of(indexes))
        if direct and direct.mapped:
            return list(map(self.example, indexes))
        return self._located(indexes)

    def batch(self, indexes: Sequence[int], masks: bool = False) -> Batch | None:
        """The padded batch that `Plan.batches` would give, without `_position` and `_repeat`.

        It is None if there are no indexes, if a tensor is null, or if a fetch has lists or an `edge`.
        """
        index = self.plan.index_of(indexes)
        if not len(index):
            return None
        if direct := self._direct:
            try:
                return direct.batch(index, masks)
            except NotDirect:
                pass
        if any(spec.listed or spec.edge for spec in self.plan.header.fetches.values()):
            return None
        run = self.plan.run(index, "once", checksums=self._checksums)
        return None if run.has_nulls else run.batch(0, len(index), Packing(masks=masks))

    def _located(self, indexes: Sequence[int]) -> list[Batch]:
        index = self.plan.index_of(indexes)
        return self.plan.run(index, "once", checksums=self._checksums).examples(0, len(index))


class _DirectPlan:
    """The plan must have been prepared. A `row` is an example's place in the table that holds its columns."""

    def __init__(self, plan: PlanExamples, checksums: bool) -> None:
        table = plan.table
        names = plan.header.scalars.names
        self._runs = _Runs(table.runs, len(table)) if isinstance(table, Selection | Picked) else None
        base = table.base if isinstance(table, Picked) else table
        if isinstance(table, Selection):
            self._cells = Cells.of(table.source.scalars(names)) if names else None
        elif isinstance(base, MappedTable):
            self._cells = Cells(base)
        elif isinstance(base, RowGroupTable):
            self._cells = Cells.of(base)
        else:
            raise NotDirect
        getters = dict(zip(self._cells.names, self._cells.getters, strict=True)) if self._cells else {}
        self._names = names
        self._fetches = [_DirectFetch(*item, plan.sources, checksums) for item in plan.header.fetches.items()]
        self._getters = [(name, getters[name]) for name in names]
        self._getters += [(fetch.name, fetch.getter(getters)) for fetch in self._fetches]
        self.mapped = all(source.open_files.mappable for source in plan.sources)
        """Otherwise each single read opens its file."""
        self.alike = all(
            not spec.ragged and all(plan.shapes(name)) for name, spec in plan.header.fetches.items()
        )
        """Whether the examples' tensors are the rows of their batch. Without axes, those would be NumPy scalars."""

    def example(self, index: int) -> Batch:
        row = self._runs.number(index) if self._runs else index
        example = {}
        for name, get in self._getters:
            example[name] = get(row)
        return example

    def examples(self, indexes: Ints) -> list[Batch]:
        """Examples that are `alike`, with one read for each tensor."""
        columns = self.batch(indexes, masks=False)
        for name in self._names:
            if type(columns[name]) is np.ndarray:
                columns[name] = columns[name].tolist()
        return dicts_of(columns, len(indexes))

    def batch(self, indexes: Ints, masks: bool) -> Batch:
        rows = self._runs.numbers(indexes) if self._runs else indexes
        columns = dict(zip(self._cells.names, self._cells.take(rows), strict=True)) if self._cells else {}
        batch = {name: columns[name] for name in self._names}
        for fetch in self._fetches:
            batch |= fetch.entries([columns.get(name, rows) for name in fetch.references], masks)
        return batch


class _Runs:
    """`runs.numbers_at`, with its arrays taken out of the table once."""

    def __init__(self, runs: MappedTable, length: int) -> None:
        self._starts = runs.ints("position")
        self._firsts = runs.ints("address")
        self._all_single = len(runs) == length
        starts = self._starts.data
        firsts = self._firsts.data
        self.number: ByRow
        if len(runs) == 1:
            self.number = firsts[0].__add__
        elif self._all_single:
            self.number = firsts.__getitem__
        else:
            self.number = lambda index: firsts[run := bisect(starts, index) - 1] + index - starts[run]

    def numbers(self, indexes: Ints) -> Ints:
        if len(self._firsts) == 1:
            return indexes + int(self._firsts[0])
        if self._all_single:
            return self._firsts[indexes]
        runs = intervals_of(self._starts, indexes)
        return indexes + (self._firsts[runs] - self._starts[runs])


class _DirectFetch:
    def __init__(self, name: str, spec: FetchSpec, sources: Sequence[SnapshotReader], checksums: bool) -> None:
        if spec.listed or spec.edge or spec.single or any(part.stride > 1 for part in spec.parts):
            raise NotDirect
        self.name = name
        self.references = reference_columns(name, spec)
        self._spec = spec
        self._columns = [direct_column(sources[part.source], part.column, checksums) for part in spec.parts]
        self._firsts = bounds_of([sources[part.source].files.rows for part in spec.parts]).tolist()
        self._dtype = DTYPES[spec.dtype]
        stored = {sources[part.source].header.schema.tensors[part.column].dtype for part in spec.parts}
        self._as_stored = stored == {spec.dtype}
        self._varies = varying_axes(spec, sources) == (0,)
        self._fill = np.full(1, spec.pad, self._dtype).tobytes()

    def getter(self, getters: dict[str, ByRow]) -> ByRow:
        """From a row to its tensor. Where the table has no references, the row is the address."""
        if self.references[0] not in getters:
            return self._columns[0].value if self._as_stored else self._value
        references = [getters[name] for name in self.references]
        return lambda row: self._value(*[get(row) for get in references])

    def _value(self, address: int | None, start: int | None = None, stop: int | None = None) -> Array | None:
        if address is None or address < 0:
            return None
        if self._spec.spanned and start is None:
            raise NotDirect
        part = bisect(self._firsts, address) - 1
        value = self._columns[part].value(
            address - self._firsts[part], start, END_OF_ROW if stop is None else stop
        )
        return value if self._as_stored or value is None else value.astype(self._dtype)

    def entries(self, references: list[Any], masks: bool) -> Batch:
        """What the fetch adds to a batch. A column of references is a list if one of them is null."""
        if len(self._columns) > 1 or not self._as_stored or list in map(type, references):
            raise NotDirect
        values, lengths = self._columns[0].padded(references[0], references[1:], self._fill)
        if not self._spec.ragged:
            return {self.name: values}
        if lengths is None or not self._varies:
            raise NotDirect
        shapes = np.empty((len(values), values.ndim - 1), np.int64)
        shapes[:, 0] = lengths
        shapes[:, 1:] = values.shape[2:]
        mask = {f"{self.name}_mask": np.arange(values.shape[1]) < lengths[:, None]} if masks else {}
        return {self.name: values, **mask, f"{self.name}_shape": shapes}
