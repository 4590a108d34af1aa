"""Encoding some items of a shard that are in memory, as a small build whose work list is those items."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError, SchemaError, brief, some_rows
from featcache.format.manifests.header import CacheHeader
from featcache.format.memory.rows import Array, Ints, Rows, bounds_of, counting, ints_of
from featcache.writers.build.committer import Committer
from featcache.writers.cached.dataset import ITEM, DatasetLoader
from featcache.writers.cached.fields import Lister, batch_fields
from featcache.writers.encode.batching import BatchSizes
from featcache.writers.encode.calls import Caller, Encoded, Failed
from featcache.writers.encode.encoder import EncodedRows, Explain, checked_rows
from featcache.writers.encode.lanes import in_turn, side_by_side
from featcache.writers.encode.options import Settings
from featcache.writers.encode.suspects import FOLDER, Suspects
from featcache.writers.intake.batch import with_origin
from featcache.writers.intake.stamps import WHOLE_ITEM, stamps_with
from featcache.writers.intake.work_list import WorkList
from featcache.writers.streams.keys import keys_at
from featcache.writers.streams.parts import KEY, Parts, Splitter
from featcache.writers.streams.survey import Survey


@dataclass(frozen=True, slots=True)
class ShardItems:
    """Some items in memory, each with its shard's name and its number in that shard."""

    shards: list[str]
    numbers: list[int]
    values: list[Any]

    def __add__(self, other: ShardItems) -> ShardItems:
        return ShardItems(self.shards + other.shards, self.numbers + other.numbers, self.values + other.values)

    def work(
        self, header: CacheHeader, settings: Settings, splitter: Splitter
    ) -> tuple[WorkList, DatasetLoader]:
        keys = keys_at(self.shards, self.numbers)
        lister = Lister(self.values, dict(zip(KEY, keys.columns, strict=True)), settings, 0, header.url)
        lister.add(batch_fields(settings))
        listing = lister.listing()
        loader = DatasetLoader(self.values, splitter.collate, 0, listing.unreadable)
        return WorkList(header, listing.table, None), loader


class _NoSuspects(Suspects):
    """Spares each window a listing of the notes on suspects, if there were none when the round began."""

    def among(self, ordinals: Ints) -> dict[int, Any]:
        return {}


class WindowEncoder:
    """Encodes and commits the windows of one round, and carries the batch size that fits from one to the next."""

    def __init__(
        self, survey: Survey, settings: Settings, splitter: Splitter, explain: Explain, writer: str, folder: str
    ) -> None:
        self._survey = survey
        self.settings = replace(settings, encode=splitter.parts)
        self._splitter = splitter
        self._explain = explain
        self.writer = writer
        self._suspected = bool(survey.header.store.names(FOLDER))
        self._fits: float | None = None
        self.witness: Any = None
        """An item that has worked. If it fails too, then another item's failure is not that item's fault."""
        base = survey.held.head.version
        self.committer = Committer(survey.held.work, writer, base, folder, settings.commit_seconds, None)

    def encode(self, shard: str, items: Array, values: list[Any]) -> list[tuple[int, str, bool]]:
        """Fill in the count and the weight of each of the `STORED` items. Gives the skips as a seal lists them."""
        given = ShardItems([shard] * len(values), items["item"].tolist(), values)
        if self.settings.tolerant and self.witness is not None:
            given += ShardItems([shard], [-1], [self.witness])
        work, loader = given.work(self._survey.header, self.settings, self._splitter)
        work = BatchSizes(work, self.settings).arranged(work)
        caller = Caller(work, self.settings, loader)
        caller.sizes.fits = self._fits or caller.sizes.fits
        if not self._suspected:
            caller.suspects = _NoSuspects(work, self.settings)
        places = ints_of(work.table[ITEM])
        # The witness is past the end of `items`. Its rows are dropped, so any hash will do.
        convert = functools.partial(self._rows, work, items["digits"].take(places, mode="clip"))
        ordinals = np.flatnonzero(places < len(items))
        skips = []
        # An item that fails before any has worked gets a second try, at the end.
        for fresh in (True, False):
            doubted: list[Failed] = []
            for result in self._results(caller, ordinals, convert, fresh):
                at = places[result.ordinals]
                if isinstance(result, Encoded):
                    rows, items["count"][at], items["weight"][at] = result.value
                    self.witness = values[at[0]]
                    if rows is not None:
                        self.committer.put(EncodedRows([rows]))
                elif result.skip or (result.proven and not result.passing):
                    skips.append((given.numbers[at[0]], result.reason, not result.skip))
                else:
                    doubted.append(result)
            self._fits = caller.sizes.fits
            if not doubted:
                return sorted(skips)
            ordinals = np.concatenate([each.ordinals for each in doubted])
        raise CacheError(
            f"The build of {work.header.url} stopped, since the keys {some_rows(work.keys(ordinals))} kept failing, "
            f"the last with {brief(doubted[-1].reason, 400)}. Nothing shows that these items are at fault, so they "
            "were not skipped. The other rows are committed. Correct that, or raise fc.Skip to leave such items out."
        )

    def _results(
        self, caller: Caller, ordinals: Ints, convert: Any, fresh: bool
    ) -> Iterator[Encoded[Any] | Failed]:
        spans = caller.sizes.spans(ordinals, ordinals)
        batches = (replace(caller.batch(ordinals[start:stop]), fresh=fresh) for start, stop in spans)
        if self.settings.concurrency == 1:
            return in_turn(step for batch in batches for step in caller.steps(batch, convert))
        tasks = ((caller.steps(batch, convert), caller.must_be_alone(batch)) for batch in batches)
        return side_by_side(tasks, self.settings.concurrency)

    def _rows(
        self, work: WorkList, digits: Array, found: Parts, ordinals: Ints
    ) -> tuple[Rows | None, Ints, Ints]:
        """The checked rows of one call of the encoder, and each item's count of rows and weight."""
        counts = found.counts
        if not counts.any():
            return None, counts, counts
        digits = digits[ordinals]
        if not (counts == 1).all():
            parts = counting(counts)
            table = work.table.take(np.repeat(ordinals, counts))
            work = replace(work, table=table.drop_columns("part").append_column("part", [parts]))
            digits = np.where(parts == np.repeat(counts - 1, counts), np.repeat(digits, counts), b"")
            ordinals = np.arange(len(parts))
        try:
            rows = checked_rows(work, found.columns, ordinals)
        except SchemaError:
            self._explain(found.columns, len(ordinals))
            raise
        weights = counts
        if self._survey.limit.column:
            weights = np.diff(bounds_of(self._survey.limit.weights(rows.scalars))[bounds_of(counts)])
        stamps = stamps_with(WHOLE_ITEM, digits).cast(pa.string())
        return with_origin(rows, stamps, self._survey.held.head.version, self.writer), counts, weights
