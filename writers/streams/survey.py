"""What a cache holds of a stream: the items that have rows, the seals that count, and where the limit cuts."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.state import State, from_state
from featcache.format.memory.rows import Array, Flags, Ints, bounds_of, counting, ints_of, one_array
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.state.open_snapshot import is_settled, live_rows
from featcache.sql.ledger.key_order import flags_of
from featcache.writers.intake.stamps import DIGITS, WHOLE_ITEM
from featcache.writers.intake.work_list import WorkList
from featcache.writers.streams.options import Limit, reaching
from featcache.writers.streams.seals import Seal
from featcache.writers.upkeep.holdings import Holdings

SEALED = np.dtype([("item", "<i8"), ("count", "<i8"), ("digits", DIGITS)])
"""What a seal's `rows` hashes of each item."""
STORED = np.dtype([*SEALED.descr, *((name, "<i8") for name in ("shard", "first", "base", "weight"))])
"""An item that has rows. Those are `count` rows of the snapshot's index, from `first` on."""
STAMP = np.dtype([("scheme", f"S{len(WHOLE_ITEM) + 1}"), ("digits", DIGITS)])


@dataclass(frozen=True, slots=True)
class Reading:
    """The hashes of a shard's first items, as they are now."""

    digits: Array
    ended: bool


class SkippedItem(NamedTuple):
    shard: str
    item: int
    reason: str
    failed: bool
    """False if the item raised `Skip`."""


@dataclass(frozen=True)
class Survey:
    """A *shard* is a number in `names`."""

    held: Holdings
    names: list[str]
    limit: Limit
    items: Array
    """The items that have rows, as `STORED`, in the stream's order."""
    weights: Ints
    """What each row of the index counts towards the limit."""
    all_seals: dict[str, Seal]
    """The seals of this stream's shards by id, also those that do not count."""

    @staticmethod
    def of(
        header: CacheHeader,
        names: list[str],
        limit: Limit,
        seals: dict[str, Seal],
        floor: int,
        last: Survey | None,
    ) -> Survey:
        """Rows and seals whose base is below `floor` do not count. The rows of `last` are used if none has changed."""

        def look(state: State) -> Survey:
            if last and _rows_named(last.held.state) == _rows_named(state):
                held = last.held
            else:
                no_work = WorkList(header, header.schema.key_fields.empty_table(), None)
                held = Holdings(no_work, state, _rows(state))
            weights = np.ones(len(held.addresses), np.int64)
            if limit.column and len(held.index):
                weights = limit.weights(held.source.scalars([limit.column]).take(held.addresses))
            items = _whole_items(held.index, names, weights)
            ours = set(names)
            kept = {name: seal for name, seal in seals.items() if seal.shard in ours and seal.base >= floor}
            return Survey(held, names, limit, items[items["base"] >= floor], weights, kept)

        return from_state(header, look)

    @property
    def header(self) -> CacheHeader:
        return self.held.work.header

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def _bounds(self) -> Ints:
        return np.searchsorted(self.items["shard"], np.arange(len(self.names) + 1))

    def stored(self, shard: int, stop: float = math.inf) -> Array:
        """A shard's items that have rows, up to the item `stop`."""
        items: Array = self.items[self._bounds[shard] : self._bounds[shard + 1]]
        return items if stop == math.inf else items[: np.searchsorted(items["item"], stop)]

    @cached_property
    def seal_ids(self) -> dict[int, str]:
        """For each shard that has a seal which counts, the one that reaches farthest."""
        found: dict[int, str] = {}
        ranked = sorted(self.all_seals.items(), key=lambda pair: (pair[1].items, pair[1].ended, pair[0]))
        for name, seal in reversed(ranked):
            shard = self.numbers[seal.shard]
            rows = sealed_bytes(self.stored(shard, seal.items))
            if shard not in found and seal.rows == xxhash.xxh3_128_hexdigest(rows):
                found[shard] = name
        return found

    @cached_property
    def seals(self) -> dict[int, Seal]:
        return {shard: self.all_seals[name] for shard, name in self.seal_ids.items()}

    @cached_property
    def shard_weights(self) -> Ints:
        """The weight of each shard's sealed items. The whole shard may weigh more."""
        weights = np.zeros(len(self.names), np.int64)
        for shard, seal in self.seals.items():
            weights[shard] = self.stored(shard, seal.items)["weight"].sum()
        return weights

    @cached_property
    def needed(self) -> range:
        """The shards that may have a part in the result."""
        return range(reaching(self.shard_weights, self.limit.total))

    @cached_property
    def unsealed(self) -> list[int]:
        """The needed shards that have yet to be read to their end, or to the limit."""
        reached = self.shard_weights.sum() >= self.limit.total
        shards = self.needed[:-1] if reached else self.needed
        return [shard for shard in shards if shard not in self.seals or not self.seals[shard].ended]

    @cached_property
    def taken(self) -> Flags:
        """Which of `items` have a row in the result, once no shard is unsealed."""
        stops = np.zeros(len(self.names), np.int64)
        stops[list(self.seals)] = [seal.items for seal in self.seals.values()]
        sealed = np.flatnonzero(self.items["item"] < stops[self.items["shard"]])
        taken = np.zeros(len(self.items), bool)
        taken[sealed[: reaching(self.items["weight"][sealed], self.limit.total)]] = True
        return taken

    def result(self) -> tuple[Ints, list[SkippedItem]]:
        """The addresses of the stream's rows in order, and the skips before the limit."""
        items = self.items[self.taken]
        rows = index_rows(items)
        rows = rows[: reaching(self.weights[rows], self.limit.total)]
        reached = self.weights[rows].sum() >= self.limit.total
        end = (items[-1]["shard"], items[-1]["item"]) if reached else (math.inf, 0)
        skips = [skip for skip in self.skips if (self.numbers[skip.shard], skip.item) < end]
        return self.held.addresses[rows], skips

    @cached_property
    def skips(self) -> list[SkippedItem]:
        """The skips of all seals that count, in key order."""
        return sorted(SkippedItem(seal.shard, *skip) for seal in self.seals.values() for skip in seal.skips)

    def reach(self, shard: int) -> float:
        """How far a shard has to be read to compare all that is stored of it."""
        seal = self.seals.get(shard)
        if seal and seal.ended:
            return math.inf
        items = self.stored(shard)["item"]
        return max(seal.items if seal else 0, int(items[-1]) + 1 if len(items) else 0)

    def changed(self, shard: int, now: Reading) -> Flags:
        """Which of a shard's stored items are other items now, or are gone."""
        stored = self.stored(shard)
        read = stored["item"] < len(now.digits)
        changed = ~read & now.ended
        changed[read] = stored["digits"][read] != now.digits[stored["item"][read]]
        return changed

    def holds(self, shard: int, now: Reading) -> bool:
        """Whether all that is stored and sealed of a shard is as it is now. Items may have been added."""
        seal = self.seals.get(shard)
        covered = seal and (now.ended or seal.items <= len(now.digits))
        if seal and covered and seal.hash != xxhash.xxh3_128_hexdigest(now.digits[: seal.items].tobytes()):
            return False
        return not self.changed(shard, now).any()

    def without(self, items: Flags | None = None, seals: Iterable[int] = ()) -> Survey:
        """This survey without the flagged items, and without the seals of some shards."""
        names = {self.names[shard] for shard in seals}
        kept = {name: seal for name, seal in self.all_seals.items() if seal.shard not in names}
        return replace(self, items=self.items if items is None else self.items[~items], all_seals=kept)


def sealed_bytes(items: Array) -> bytes:
    return bytes(items[list(SEALED.names or ())].astype(SEALED).tobytes())


def index_rows(items: Array) -> Ints:
    """The rows of the index that belong to some stored items."""
    rows: Ints = np.repeat(items["first"], items["count"]) + counting(items["count"])
    return rows


def _rows_named(state: State) -> tuple[object, ...]:
    return state.head.version, state.listed, state.sizes


def _rows(state: State) -> SnapshotReader:
    """The rows that are not dead. A stream's rows are committed before their keys are declared, and count here."""
    if not (state.head.snapshot or state.unmerged):
        return SnapshotReader(state.header, FileList.of([]))
    return live_rows(state if is_settled(state) else replace(state, head=replace(state.head, closed=False)))


def _whole_items(index: pa.Table, names: list[str], weights: Ints) -> Array:
    """Only an item's last row has a stamp, so an item that has lost any of its rows is seen, and left out."""
    shards = ints_of(pc.index_in(index["shard"], pa.array(names, index["shard"].type)), -1)
    item = ints_of(index["item"])
    part = ints_of(index["part"])
    stamps = one_array(index["_stamp"])
    stamped = flags_of(pc.equal(pc.binary_length(stamps), STAMP.itemsize))
    last = np.flatnonzero(stamped & (shards >= 0) & (part >= 0))
    first = last - part[last]
    after = first > np.append(-1, last[:-1])
    first, last = first[after], last[after]
    whole = (part[first] == 0) & (item[first] == item[last]) & (shards[first] == shards[last])
    kept = np.flatnonzero(whole & (item[last] >= 0))
    kept = kept[np.argsort(shards[last[kept]], kind="stable")]
    first, last = first[kept], last[kept]
    items = np.empty(len(last), STORED)
    if len(last):
        text = stamps.take(last).cast(pa.binary(STAMP.itemsize)).buffers()[1]
        items["digits"] = np.frombuffer(text, STAMP, len(last))["digits"]
    items["shard"] = shards[last]
    items["item"] = item[last]
    items["first"] = first
    items["count"] = last + 1 - first
    items["base"] = ints_of(index["_base"])[last]
    sums = bounds_of(weights)
    items["weight"] = sums[last + 1] - sums[first]
    return items
