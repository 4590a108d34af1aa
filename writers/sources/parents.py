"""A plan as the source of another cache: its keys, its batches, and stamps for which no tensor is read."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import PlanError, SchemaError, brief
from featcache.format.manifests.plan_file import FetchSpec, reference_columns
from featcache.format.manifests.versions import Parent
from featcache.format.memory.digest import fixed_bytes_of, hashed, records
from featcache.format.memory.rows import Array, Ints, bounds_of, one_array
from featcache.readers.plans.example_reader import ExampleReader
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.runs import chunks, numbers_at
from featcache.readers.plans.selection import Selection
from featcache.readers.snapshot.gather import references
from featcache.readers.snapshot.lookup import index_addresses
from featcache.readers.snapshot.packing import Packing
from featcache.sql.ledger.key_order import keys_of, search
from featcache.writers.intake.stamps import DIGITS, PARENTS, digits_of, hashes_of, texts_of
from featcache.writers.upkeep.lineage import index_of, parent_digits, parent_of

FEW_BATCHES = 16
"""Preparing the whole plan makes each batch cheaper, but is not worth it for a recheck or a small edit."""


class ParentRows:
    """A dataset whose items are the indices of a plan's examples. `batch` and `examples` read those for `encode`."""

    def __init__(self, plan: PlanExamples) -> None:
        if not plan.sources:
            raise SchemaError(
                "This plan reads no cache. Give its examples as a list, or its table to Cache.build."
            )
        self.plan = plan
        self._batches = 0

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: int) -> int:
        return index

    def batch(self, indices: list[int]) -> Any:
        """The batch that a `Loader` would give, with masks."""
        self._batches += 1
        batch = self._reader.batch(indices, masks=True) if self._batches > FEW_BATCHES else None
        if batch is None:
            located = self.plan.run(np.array(indices, np.int64), "once")
            batch = located.batch(0, len(indices), Packing(masks=True))
        return importlib.import_module("featcache.readers.torch.tensors").as_tensors(batch)

    @functools.cached_property
    def _reader(self) -> ExampleReader:
        return ExampleReader(self.plan)

    def examples(self, indices: list[int]) -> list[dict[str, Any]]:
        return self.plan.run(np.array(indices, np.int64), "once").examples(0, len(indices))

    def column(self, name: str) -> pa.Array:
        try:
            return self.plan.column(name)
        except PlanError as error:
            raise SchemaError(f"The source has no column {brief(name)} to go by. {error}") from None

    @property
    def key(self) -> tuple[str, ...]:
        """The key of the first cache from which the plan fetches."""
        fetched = [part.source for spec in self.plan.header.fetches.values() for part in spec.parts]
        return tuple(self.plan.sources[fetched[0] if fetched else 0].header.schema.key)

    def parents(self, child: str, key: Sequence[str]) -> list[Parent]:
        return [parent_of(child, source.header, key) for source in self.plan.sources]

    def stamps(self, keys: pa.Table) -> pa.Array:
        """For each example, a hash of all that it is made of, and the start of its key's digest in each parent."""
        indexes = [index_of(source) for source in self.plan.sources]
        digests = []
        for source, index in zip(self.plan.sources, indexes, strict=True):
            digests.append(by_address := np.zeros((source.files.rows, 16), np.uint8))
            if len(index):
                by_address[index_addresses(source, index)] = fixed_bytes_of(one_array(index["_digest"]))
        own = digits_of(np.concatenate(list(self._hashes(digests))))
        parts: list[Array | bytes] = [f"{PARENTS}#".encode(), own.view(np.uint8).reshape(-1, DIGITS.itemsize)]
        for source, index in zip(self.plan.sources, indexes, strict=True):
            if tuple(source.header.schema.key) == tuple(keys.column_names):
                parts += [b"/", parent_digits(index, _rows_of(index, keys))]
        return texts_of(parts, len(keys))

    def _hashes(self, digests: list[Array]) -> Iterator[Array]:
        """A hash for each example. None depends on where rows are stored, so compacting a parent changes none."""
        header = self.plan.header
        table = self.plan.table
        fetches = [
            [
                name,
                spec.dtype,
                str(spec.pad),
                spec.concat,
                spec.edge,
                [[part.column, part.stride] for part in spec.parts],
            ]
            for name, spec in header.fetches.items()
        ]
        shape = hashed(sorted(header.scalars.names), sorted(fetches))
        joined = {
            name: np.concatenate([digests[p.source] for p in spec.parts])
            for name, spec in header.fetches.items()
        }
        for indices in chunks(len(table)):
            columns = [pa.repeat(shape, len(indices))]
            if isinstance(table, Selection):
                # A row's digest covers its scalars too.
                columns.append(_digests_at(digests[0], numbers_at(table.runs, indices)))
            else:
                rows = table.take(indices)
                columns += [one_array(rows[name]) for name in sorted(header.scalars.names)]
                for name, spec in sorted(header.fetches.items()):
                    columns += _fetched(name, spec, rows, joined[name])
            yield hashes_of(records(pa.StructArray.from_arrays(columns, list(map(str, range(len(columns)))))))


def _fetched(name: str, spec: FetchSpec, rows: pa.Table, digests: Array) -> list[pa.Array]:
    """A fetch's references, with the digests of the rows in place of their addresses."""
    addresses, _, bounds = references(name, spec, rows)
    listed = pa.LargeListArray.from_arrays(bounds_of(np.diff(bounds)), _digests_at(digests, addresses))
    first, *spans = (one_array(rows[column]) for column in reference_columns(name, spec))
    return [listed, pc.is_null(first), *spans]


def _digests_at(digests: Array, addresses: Ints) -> pa.Array:
    found = np.zeros((len(addresses), 16), np.uint8)
    found[addresses >= 0] = digests[addresses[addresses >= 0]]
    return pa.Array.from_buffers(pa.binary(16), len(found), [None, pa.py_buffer(found)])


def _rows_of(index: pa.Table, keys: pa.Table) -> Ints:
    stored = keys_of(index, keys.num_columns)
    sought = [
        column.cast(like.type) for column, like in zip(keys_of(keys, keys.num_columns), stored, strict=True)
    ]
    if all(ours.equals(theirs) for ours, theirs in zip(sought, stored, strict=True)):
        return np.arange(len(keys))
    return search(len(index), lambda places: [column.take(places) for column in stored], sought)
