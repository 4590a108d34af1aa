"""The first items of a shard, on which the stream and the encoder are tried before anything is stored."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from featcache.format.errors import CacheError, IdentityError, SchemaError, brief
from featcache.format.manifests.header import CacheHeader, create_header, libraries
from featcache.format.schema import as_names, declare
from featcache.format.storage.store import Store
from featcache.writers.build.recheck import candidates, compare
from featcache.writers.cached.infer import inferred
from featcache.writers.cached.run import Declaration
from featcache.writers.encode.calls import Caller
from featcache.writers.encode.options import Settings
from featcache.writers.encode.watching import refusing_training_mode
from featcache.writers.identity.create import check_shape_names
from featcache.writers.streams.options import Limit
from featcache.writers.streams.parts import KEY, KEYS_ONLY, Splitter
from featcache.writers.streams.reading import Readers, ShardRead
from featcache.writers.streams.shards import EMPTY
from featcache.writers.streams.survey import Reading, Survey
from featcache.writers.streams.windows import ShardItems

PROBED_ITEMS = 128
LEAST_SAMPLE = 16
LARGEST_SAMPLE = 2_048
MOST_SEARCHED = 100_000
"""How many items may give no row before a new cache is given up."""
PROBED_SHARDS = 3


class Prober:
    def __init__(self, store: Store, readers: Readers, splitter: Splitter, settings: Settings) -> None:
        self._store = store
        self._stream = readers.stream
        self._readers = readers
        self._splitter = splitter
        self._settings = replace(settings, encode=splitter.last_rows)
        self.readings: dict[int, Reading] = {}
        """By shard, the first items that this process has read for itself."""

    def create(self, given: Declaration, limit: Limit) -> CacheHeader:
        """A new cache, whose columns are inferred from the first items that give rows."""
        bare = CacheHeader(self._store, "", KEYS_ONLY, given.identity, {}, {})
        searched = 0
        for items in self._samples():
            if not searched and not self._stream.trusted:
                self._check_repeatable(self._stream.names.index(items.shards[0]))
            searched += len(items.values)
            work, loader = items.work(bare, self._settings, self._splitter)
            try:
                columns = inferred(work, self._settings, loader, given.columns)
            except CacheError as error:
                if type(error) is not CacheError or not self._splitter.only_empty or searched > MOST_SEARCHED:
                    raise
                continue
            schema = declare(columns, KEY, as_names(given.partition_by))
            check_shape_names(schema)
            limit.within(schema)
            metadata = {} if given.metadata is None else given.metadata
            return create_header(self._store, schema, given.identity, metadata, libraries())
        if searched:
            raise CacheError(f"No item of the stream for {bare.url} gives a row. Check the encoder's filter.")
        raise SchemaError(EMPTY)

    def _samples(self) -> Iterator[ShardItems]:
        """The stream in pieces. Short shards are joined, since a few items would not show which axes vary."""
        sample = ShardItems([], [], [])
        for shard in range(len(self._stream.names)):
            start, stop = 0, PROBED_ITEMS
            while True:
                sample += self._items(shard, start, stop)
                if len(sample.values) >= LEAST_SAMPLE:
                    yield sample
                    sample = ShardItems([], [], [])
                if self.readings[shard].ended:
                    break
                start, stop = stop, stop + min(stop, LARGEST_SAMPLE)
        if sample.values:
            yield sample

    def recheck(self, survey: Survey) -> None:
        """Encode a few stored rows again. A shard that will be read anyway is preferred."""
        shards = [shard for shard in survey.needed if len(survey.stored(shard))]
        random.Random().shuffle(shards)
        shards.sort(key=set(survey.unsealed).__contains__, reverse=True)
        settings = refusing_training_mode(self._settings, survey.header.url)
        probed = (shards if settings.recheck and shards else survey.unsealed)[:PROBED_SHARDS]
        for shard in probed:
            stored = survey.stored(shard)
            start = max(0, int(stored["item"][0]) + 1 - PROBED_ITEMS) if len(stored) else 0
            items = self._items(shard, start, start + PROBED_ITEMS)
            now = self.readings[shard]
            near = survey.stored(shard, 2 * (start + PROBED_ITEMS))
            if self._stream.trusted:
                _, ordinals, places = np.intersect1d(items.numbers, near["item"], return_indices=True)
            else:
                if not len(stored) or survey.changed(shard, now).any():
                    self._check_repeatable(shard)
                # Rows are matched by hash, since an item may have moved within its shard.
                _, ordinals, places = np.intersect1d(now.digits[start:], near["digits"], return_indices=True)
            if not items.values or (len(stored) and not len(ordinals) and shard != probed[-1]):
                continue
            order = np.argsort(ordinals)
            addresses = survey.held.addresses[(near["first"] + near["count"] - 1)[places[order]]]
            work, loader = items.work(survey.header, settings, self._splitter)
            rows = candidates(work, settings, stored=(survey.held.source, ordinals[order], addresses))
            compare(work, settings, Caller(work, settings, loader), rows)
            return

    def _check_repeatable(self, shard: int) -> None:
        first = self.readings[shard].digits
        again, _ = self._read(shard, len(first), len(first))
        if not np.array_equal(first, again.digits):
            raise is_random(self._store.url, self._stream.names[shard])

    def _items(self, shard: int, start: int, stop: int) -> ShardItems:
        self.readings[shard], values = self._read(shard, start, stop)
        numbers = list(range(start, start + len(values)))
        return ShardItems([self._stream.names[shard]] * len(values), numbers, values)

    def _read(self, shard: int, start: int, stop: int) -> tuple[Reading, list[Any]]:
        """The hashes of the items up to `stop`, and the items from `start` on."""
        windows = [window for _, window in self._readers.windows(iter([ShardRead(shard, stop, start)]))]
        reading = Reading(np.concatenate([window.digits for window in windows]), windows[-1].ended)
        return reading, [item for window in windows for item in window.items]


def is_random(url: str, shard: str) -> IdentityError:
    return IdentityError(
        f"The shard {brief(shard, 200)} of the stream for {url} gave other items when it was read a second time, so "
        "the stream is random, is being edited, or cannot start again. A cache could not go on after a kill. Leave "
        "out shuffles, resampling and augmentation, or seed them; training on the cache shuffles by itself. If one "
        "frozen draw of each item is meant, and their order is fixed, pass stamp=False and recheck=0."
    )
