"""Calling the user's `load` and `encode`, and keeping one bad item from costing its batch."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featcache.format.errors import SchemaError, some_rows
from featcache.format.manifests.commits import Failure
from featcache.format.memory.rows import Flags, Ints, Rows, pieces_of, runs_of
from featcache.writers.intake.batch import as_columns, length_of, rows_of, with_origin
from featcache.writers.intake.work_list import WorkList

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
class EncodedRows:
    """Whole groups, encoded or failed. `positions` and `groups` go with `rows`."""

    rows: list[Rows] = field(default_factory=list)
    positions: list[Ints] = field(default_factory=list)
    groups: list[Ints] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    """One error for each group that failed. A key outside any group is a group of its own."""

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
        for start, stop in _spans(begins, size):
            rows = work.table.take(positions[start:stop]).to_pylist()
            items = rows if load is None else [pool.submit(load, row) for row in rows]
            ends_group = stop == len(begins) or bool(begins[stop])
            yield Batch(positions[start:stop], groups[start:stop], items, ends_group, first + start < fresh)


def _spans(begins: Flags, size: int) -> Iterator[tuple[int, int]]:
    """As many whole groups as fit in `size` rows. A larger group is cut up, and shares no span with another."""
    edges = np.append(np.flatnonzero(begins), len(begins))
    for first, last in pieces_of(np.diff(edges), size, size):
        stop = int(edges[last])
        yield from ((start, min(start + size, stop)) for start in range(edges[first], stop, size))


class Encoder:
    def __init__(self, work: WorkList, encode: Encode, writer: str, base: int, *, record: bool) -> None:
        self._work, self._encode, self._writer, self._base, self._record = work, encode, writer, base, record
        self._open = EncodedRows()
        self._parts: list[tuple[Ints, Ints]] = []
        """The positions and groups of the batches since the last one that ended a group."""
        self._errors: dict[int, str] = {}
        """By position."""

    def finish(self, batch: Batch) -> EncodedRows | None:
        """None while a group goes on in the next batch. The rows may be the encoder's own memory."""
        self._parts.append((batch.positions, batch.groups))
        if not self._errors:
            self._attempt(batch)
        if not batch.ends_group:
            return None
        # Several batches hold a single group, and nothing of a failed group is kept.
        found = EncodedRows() if self._errors and len(self._parts) > 1 else self._open
        if self._errors:
            self._add_failures(found)
        self._open, self._parts, self._errors = EncodedRows(), [], {}
        return found

    def _attempt(self, batch: Batch) -> None:
        """Encode the groups that loaded: all at once, and if that fails, one by one."""
        items, sound = self._loaded(batch)
        tries = [sound] if len(sound) else []
        for some in tries:
            positions, groups = batch.positions[some], batch.groups[some]
            try:
                rows = self._encoded([items[at] for at in some], positions)
            except Exception as error:
                message = self._message(error, "encode", positions)
                if groups[0] == groups[-1]:
                    self._errors |= dict.fromkeys(positions.tolist(), message)
                else:
                    # Tried again outside this block, where the traceback no longer holds the GPU's memory.
                    tries += [some[start:stop] for start, stop in runs_of(groups)]
                continue
            last_call = len(tries) == 1 and batch.ends_group
            self._open.rows.append(rows if last_call else rows.kept())
            self._open.positions.append(positions)
            self._open.groups.append(groups)

    def _loaded(self, batch: Batch) -> tuple[list[Any], Ints]:
        """The items, and the places of those whose whole group loaded."""
        items, failed = list(batch.items), list[int]()
        for at, item in enumerate(items):
            if isinstance(item, Future):
                try:
                    items[at] = item.result()
                except Exception as error:
                    position = batch.positions[at : at + 1]
                    self._errors[int(position[0])] = self._message(error, "load", position)
                    failed.append(at)
        if not failed:
            return items, np.arange(len(items))
        return items, np.flatnonzero(~np.isin(batch.groups, batch.groups[failed]))

    def _add_failures(self, found: EncodedRows) -> None:
        """Every key of a failed group fails: the one at fault may have an older row, and so not be missing."""
        positions, groups = (np.concatenate(column).tolist() for column in zip(*self._parts, strict=True))
        members = list(zip(positions, groups, strict=True))
        causes = {group: self._errors[position] for position, group in members if position in self._errors}
        errors = {
            position: self._errors.get(position, f"Another key of its group failed: {causes[group]}")
            for position, group in members
            if group in causes
        }
        keys = self._work.keys(np.array(list(errors))).to_pylist()
        found.causes = list(causes.values())
        found.failures = [
            Failure(tuple(key.values()), error, self._base)
            for key, error in zip(keys, errors.values(), strict=True)
        ]

    def _message(self, error: Exception, step: str, positions: Ints) -> str:
        if not self._record:
            error.add_note(
                f"This happened in {step}, for {some_rows(self._work.keys(positions))} of {self._work.header.url}. "
                'What was finished is committed. With on_error="record" a build notes such keys and goes on.'
            )
            raise error
        text = traceback.format_exception_only(error)[0].strip()
        return text[:LONGEST_MESSAGE].encode(errors="backslashreplace").decode()

    def _encoded(self, items: list[Any], positions: Ints) -> Rows:
        work, schema, what = self._work, self._work.header.schema, "what encode returned"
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
        rows = rows_of(work.header, columns | given, "What encode returned, with the work list,")
        keys = None if columns.keys().isdisjoint(schema.key) else work.keys(positions)
        if keys is not None and not rows.scalars.select(schema.key).equals(keys):
            raise SchemaError(
                f"encode was given the keys {some_rows(keys)}, but returned "
                f"{some_rows(rows.scalars.select(schema.key))}. Return the rows in the order of the items."
            )
        return with_origin(rows, work.stamps_at(positions), self._base, self._writer)
