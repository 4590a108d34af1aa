"""From batches to checked rows, in whole groups: a group is encoded or fails as one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import SchemaError, some_rows
from featcache.format.manifests.commits import Failure
from featcache.format.memory.rows import Ints, Rows
from featcache.format.schema import Schema
from featcache.writers.encode.batching import WorkBatch
from featcache.writers.encode.calls import Caller, Encoded, Failed
from featcache.writers.encode.equal_items import EqualItems
from featcache.writers.encode.lanes import Call, in_turn, side_by_side
from featcache.writers.encode.options import Settings
from featcache.writers.intake.batch import as_columns, length_of, rows_of, with_origin
from featcache.writers.intake.work_list import WorkList, rows_at

Explain = Callable[[Any, int], None]
"""Gets a result that was refused and the number of its items, and may raise a more helpful error."""


@dataclass(slots=True)
class EncodedRows:
    """Whole groups, encoded or failed. `ordinals` and `groups` go with `rows`."""

    rows: list[Rows] = field(default_factory=list)
    ordinals: list[Ints] = field(default_factory=list)
    groups: list[Ints] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    doubts: list[Failure] = field(default_factory=list)
    """Failures that must not become skips, since the items were not shown to be at fault."""
    passing: list[Failure] = field(default_factory=list)
    """Those of the `doubts` that came from time-outs and the like."""
    fresh: bool = True
    """Whether the keys have not failed before."""
    causes: list[str] = field(default_factory=list)
    """One error for each group that failed, but for those that were skipped on purpose."""

    def __len__(self) -> int:
        return sum(map(len, self.ordinals))


class Encoder:
    def __init__(
        self,
        work: WorkList,
        settings: Settings,
        caller: Caller,
        writer: str,
        base: int,
        explain: Explain | None,
        equal_items: EqualItems | None,
    ) -> None:
        self._work = work
        self._settings = settings
        self._caller = caller
        self._writer = writer
        self._base = base
        self._explain = explain
        self._equal_items = equal_items

    def finished(self, batches: Iterator[WorkBatch]) -> Generator[EncodedRows | None, None, None]:
        """One result for each batch, or None while its group goes on. The rows may be the encoder's own memory."""
        runs = (_through_group(first, batches) for first in batches)
        if self._settings.concurrency == 1:
            yield from in_turn(step for run in runs for step in self._steps(run))
        else:
            tasks = ((self._steps(run), any(map(self._caller.must_be_alone, run))) for run in map(list, runs))
            yield from side_by_side(tasks, self._settings.concurrency)

    def _steps(self, run: Iterable[WorkBatch]) -> Iterator[Call | EncodedRows | None]:
        """`run` is one batch of whole groups, or the batches of one large group."""
        parts: list[tuple[Ints, Ints]] = []
        encoded: list[tuple[Rows, Ints, Ints]] = []
        failed: list[Failed] = []
        for batch in run:
            parts.append((batch.ordinals, batch.groups))
            # After a failure, the rest of a large group need not be tried.
            for step in () if failed else self._caller.steps(batch, self._rows):
                if isinstance(step, Encoded):
                    rows = step.value if step.last and batch.ends_group else step.value.kept()
                    encoded.append((rows, step.ordinals, step.groups))
                elif isinstance(step, Failed):
                    failed.append(step)
                else:
                    yield step
            if self._equal_items and (passed := batch.items.passed_over()):
                encoded += self._copies(self._equal_items, batch, passed)
            if not batch.ends_group:
                yield None
        found = EncodedRows(fresh=batch.fresh)
        lost = self._add_failures(found, parts, failed) if failed else ()
        for rows, ordinals, groups in encoded:
            if groups[0] not in lost:
                found.rows.append(rows)
                found.ordinals.append(ordinals)
                found.groups.append(groups)
        yield found

    def _copies(
        self, equal_items: EqualItems, batch: WorkBatch, stamps: dict[int, bytes]
    ) -> Iterator[tuple[Rows, Ints, Ints]]:
        """The rows of the items that were passed over, where an equal item has one."""
        places = {int(batch.ordinals[place]): place for place in stamps}
        for rows, ordinals in equal_items.copies({at: stamps[place] for at, place in places.items()}):
            groups = batch.groups[[places[at] for at in ordinals.tolist()]]
            yield (
                with_origin(rows, self._work.row_stamps(ordinals), self._base, self._writer),
                ordinals,
                groups,
            )

    def _add_failures(
        self, found: EncodedRows, parts: list[tuple[Ints, Ints]], failed: list[Failed]
    ) -> Collection[int]:
        """Every key of a failed group fails: the one at fault may have an older row, and so not be missing."""
        causes = {each.group: each for each in failed}
        ordinals, groups = (np.concatenate(column) for column in zip(*parts, strict=True))
        lost = np.isin(groups, list(causes))
        own = {ordinal: each.reason for each in failed for ordinal in each.ordinals.tolist()}
        keys = self._work.keys(ordinals[lost]).to_pylist()
        for key, ordinal, group in zip(keys, ordinals[lost].tolist(), groups[lost].tolist(), strict=True):
            cause = causes[group]
            other = f"Another key of its group {'was skipped' if cause.skip else 'failed'}: {cause.reason}"
            failure = Failure(tuple(key.values()), own.get(ordinal, other), self._base, cause.skip)
            if cause.skip or cause.proven or self._settings.on_error != "skip":
                found.failures.append(failure)
            else:
                found.doubts.append(failure)
                if cause.passing:
                    found.passing.append(failure)
        found.causes = [cause.reason for cause in causes.values() if not cause.skip]
        return causes

    def _rows(self, result: Any, ordinals: Ints) -> Rows:
        try:
            columns = returned_columns(self._work.header.schema, result, len(ordinals))
            rows = checked_rows(self._work, columns, ordinals)
        except SchemaError:
            if self._explain:
                self._explain(result, len(ordinals))
            raise
        return with_origin(rows, self._work.row_stamps(ordinals), self._base, self._writer)


def _through_group(batch: WorkBatch, following: Iterator[WorkBatch]) -> Iterator[WorkBatch]:
    yield batch
    while not batch.ends_group:
        yield (batch := next(following))


def returned_columns(schema: Schema, result: Any, items: int) -> dict[str, Any]:
    """What the encoder returned, as columns that each have one value for each item."""
    columns = as_columns(schema, result, "What encode returned")
    if not columns and not isinstance(result, dict) and len(result) != items:
        raise SchemaError(f"encode returned no rows, but was given {items:,}. Return one for each item.")
    length_of(columns, "what encode returned", items)
    return columns


def checked_rows(work: WorkList, columns: dict[str, Any], ordinals: Ints) -> Rows:
    """The encoder's columns, with those that it left to the work list."""
    schema = work.header.schema
    given = {
        # A copy, since Arrow takes longer to cast a slice the further it lies into its column.
        name: pa.concat_arrays(rows_at(work.table[name], ordinals).chunks)
        for name in schema.columns
        if name not in columns and name in work.table.column_names
    }
    rows = rows_of(work.header, columns | given, "What encode returned, with the work list,")
    keys = None if columns.keys().isdisjoint(schema.key) else work.keys(ordinals)
    if keys is not None and not rows.scalars.select(schema.key).equals(keys):
        raise SchemaError(
            f"encode was given the keys {some_rows(keys)}, but returned "
            f"{some_rows(rows.scalars.select(schema.key))}. Return the rows in the order of the items."
        )
    return rows
