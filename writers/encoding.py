"""Calling the user's `load` and `encode`, and keeping one bad item from costing its batch."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featcache.format.commits import Failure
from featcache.format.errors import SchemaError, some_rows
from featcache.format.rows import Flags, Ints, Rows, runs_of
from featcache.writers.intake import as_columns, length_of, rows_of, with_origin
from featcache.writers.work_list import WorkList

Encode = Callable[[list[Any]], Any]
Load = Callable[[dict[str, Any]], Any]
LONGEST_MESSAGE = 1_000


@dataclass(frozen=True, slots=True)
class Batch:
    """Whole groups, or a part of one that is larger than a batch."""

    positions: Ints
    groups: Ints
    items: list[Any]
    ends_group: bool
    fresh: bool
    """Whether its keys have not failed before."""


@dataclass(slots=True)
class Finished:
    """Whole groups, encoded or failed. `positions` and `groups` go with `rows`."""

    rows: list[Rows] = field(default_factory=list)
    positions: list[Ints] = field(default_factory=list)
    groups: list[Ints] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.positions))


def batches_of(
    work: WorkList,
    units: Iterable[tuple[int, Ints, Flags]],
    size: int,
    fresh: int,
    load: Load | None,
    pool: Executor,
) -> Iterator[Batch]:
    """Cut units into batches, and start loading each."""
    for first, ranks, begins in units:
        positions, groups = work.positions(ranks), first + np.cumsum(begins)
        edges, start = np.append(np.flatnonzero(begins), len(ranks)), 0
        while start < len(ranks):
            edge = int(edges[np.searchsorted(edges, start + size, "right") - 1])
            stop = start + size if edge <= start else edge if begins[start] else int(edges[edges > start][0])
            rows = work.table.take(positions[start:stop]).to_pylist()
            items = rows if load is None else [pool.submit(load, row) for row in rows]
            yield Batch(positions[start:stop], groups[start:stop], items, edge > start, first + start < fresh)
            start = stop


class Encoder:
    def __init__(self, work: WorkList, encode: Encode, writer: str, base: int, *, record: bool) -> None:
        self._work, self._encode, self._writer, self._base, self._record = work, encode, writer, base, record
        self._open = Finished()

    def finish(self, batch: Batch) -> Finished | None:
        """None while a group goes on in the next batch. The rows may be the encoder's own memory."""
        found = self._open
        if not found.failures:
            self._attempt(batch, found)
        if not batch.ends_group:
            found.rows = [rows.kept() for rows in found.rows]
            return None
        self._open = Finished()
        return found

    def _attempt(self, batch: Batch, found: Finished) -> None:
        items, errors = list(batch.items), dict[int, str]()
        for at, item in enumerate(items):
            if isinstance(item, Future):
                try:
                    items[at] = item.result()
                except Exception as error:
                    errors[at] = self._message(error, "load", batch.positions[at : at + 1])
        sound = (
            np.flatnonzero(~np.isin(batch.groups, batch.groups[list(errors)]))
            if errors
            else np.arange(len(items))
        )
        begun, tries = len(found.rows), [sound] if len(sound) else []
        for some in tries:
            try:
                rows = self._encoded([items[at] for at in some], batch.positions[some])
            except Exception as error:
                message, groups = (
                    self._message(error, "encode", batch.positions[some]),
                    runs_of(batch.groups[some]),
                )
                if len(groups) > 1:
                    # Tried again outside this block, where the traceback no longer holds the GPU's memory.
                    tries += [some[start:stop] for start, stop in groups]
                else:
                    errors |= dict.fromkeys(some.tolist(), message)
                continue
            found.rows.append(rows if len(tries) == 1 else rows.kept())
            found.positions.append(batch.positions[some])
            found.groups.append(batch.groups[some])
        if errors:
            keys = self._work.keys(batch.positions[list(errors)]).to_pylist()
            found.failures += [
                Failure(tuple(k.values()), m, self._base) for k, m in zip(keys, errors.values(), strict=True)
            ]
            del found.rows[:begun], found.positions[:begun], found.groups[:begun]

    def _message(self, error: Exception, step: str, positions: Ints) -> str:
        if not self._record:
            error.add_note(
                f"This happened in {step}, for {some_rows(self._work.keys(positions))} of {self._work.home.url}. What "
                'was finished is committed. With on_error="record" a build notes such keys and goes on.'
            )
            raise error
        text = traceback.format_exception_only(error)[0].strip()
        return text[:LONGEST_MESSAGE].encode(errors="backslashreplace").decode()

    def _encoded(self, items: list[Any], positions: Ints) -> Rows:
        work, what = self._work, "what encode returned"
        schema, keys = work.home.schema, work.keys(positions)
        columns = as_columns(schema, result := self._encode(items), "What encode returned")
        if not columns and not isinstance(result, dict) and len(result) != len(items):
            raise SchemaError(
                f"encode returned no rows, but was given {len(items):,}. Return one for each item."
            )
        length_of(columns, what, len(items))
        given = {
            n: work.table[n].take(positions)
            for n in schema.columns
            if n in work.table.column_names and n not in columns
        }
        rows = rows_of(work.home, columns | given, "What encode returned, with the work list,")
        if not columns.keys().isdisjoint(schema.key) and not rows.scalars.select(schema.key).equals(keys):
            raise SchemaError(
                f"encode was given the keys {some_rows(keys)}, but returned "
                f"{some_rows(rows.scalars.select(schema.key))}. Return the rows in the order of the items."
            )
        return with_origin(rows, work.stamps_at(positions), self._base, self._writer)
