"""One process's part in a round: it claims shards, encodes the items that lack rows, and seals what it has read."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from featcache.format.errors import StorageError
from featcache.format.memory.rows import Array
from featcache.writers.build.failure_limit import most_failed, too_many
from featcache.writers.build.rounds import Rounds
from featcache.writers.progress import Progress
from featcache.writers.signals import uninterrupted
from featcache.writers.streams.options import reaching
from featcache.writers.streams.reading import Readers, ShardRead, Window
from featcache.writers.streams.seals import Seal, Seals
from featcache.writers.streams.survey import STORED, Survey, sealed_bytes
from featcache.writers.streams.windows import WindowEncoder

SHARE_SECONDS = 0.5
LEAST_JUDGED_ITEMS = 10_000
"""While a process runs, its failures are judged as a share of at least this many items."""


@dataclass(slots=True)
class _OpenShard(ShardRead):
    """A shard that is being filled. The hashes, the weight and the skips are those of its first `done` items."""

    done: int = 0
    weight: int = 0
    hash: Any = field(default_factory=xxhash.xxh3_128)
    rows: Any = field(default_factory=xxhash.xxh3_128)
    skips: list[tuple[int, str, bool]] = field(default_factory=list)
    marked: bool = True
    """Whether the shard's mark vouches for these items."""
    sealed_at: float = field(default_factory=time.monotonic)


class Filling:
    def __init__(
        self, survey: Survey, rounds: Rounds, readers: Readers, encoder: WindowEncoder, seals: Seals
    ) -> None:
        self._survey = survey
        self._rounds = rounds
        self._readers = readers
        self._encoder = encoder
        self._seals = seals
        self._total = survey.limit.total
        self._weights = survey.shard_weights.copy()
        """What each shard is known to weigh at least, also from the reports of other processes."""
        self._own_weights: dict[int, int] = {}
        self._share_at = 0.0
        self._heaviest_item = 0
        ended = [shard for shard, seal in survey.seals.items() if seal.ended]
        self._heaviest_shard = int(self._weights[ended].max(initial=0))
        self._failed = self._tried = 0
        self._open: dict[int, _OpenShard] = {}
        self.changed: set[int] = set()
        """The shards that were given up, since their items are no longer those that are stored."""
        self.encoded = self.claimed = 0
        self.moved_at = time.monotonic()

    def run(self, shards: list[int]) -> None:
        survey = self._survey
        label = "/".join(survey.header.url.split("/")[-2:])
        limited = self._total < math.inf
        if limited:
            unit = survey.limit.column or "rows"
            progress = Progress(label, int(self._total), done=int(self._weights.sum()), unit=unit)
        else:
            progress = Progress(label, len(survey.names), done=len(survey.names) - len(shards), unit="shards")
        try:
            with progress:
                for read, window in self._readers.windows(self._claims(shards), self._width):
                    self._take(read, window)
                    self.moved_at = time.monotonic()
                    if limited:
                        progress.advance(int(min(self._weights.sum(), self._total)) - progress.done)
                    elif window.ended:
                        progress.advance(1)
        finally:
            with uninterrupted():
                self._encoder.committer.close()
                for read in list(self._open.values()):
                    self._close(read, ended=False)

    def _claims(self, shards: list[int]) -> Iterator[_OpenShard]:
        """Shards are claimed in order, since a limit may make the later ones needless."""
        store = self._survey.header.store
        folder = f"{self._rounds.folder}/units"
        taken: set[str] = set()
        for shard in shards:
            seal = self._survey.seals.get(shard)
            if str(shard) in taken or (seal and seal.ended):
                continue
            if self._room(shard) <= 0 or self._rounds.is_superseded():
                return
            if store.publish(f"{folder}/{shard}", self._encoder.writer.encode(), durable=False):
                read = _OpenShard(shard, skim=seal.items, skips=[*seal.skips]) if seal else _OpenShard(shard)
                self._open[shard] = read
                self.claimed += 1
                yield read
            else:
                taken = set(store.names(folder))

    def _width(self) -> float:
        """Under a limit, only as many shards are read at a time as are likely to be needed whole."""
        if self._total == math.inf:
            return math.inf
        left = self._total - self._weights.sum()
        return max(1, int(left // self._heaviest_shard)) if self._heaviest_shard else 1

    def _room(self, shard: int) -> float:
        """The most weight that the result may take from this shard."""
        if self._total == math.inf:
            return math.inf
        if time.monotonic() > self._share_at:
            self._share_weights()
        return self._total - int(self._weights[:shard].sum())

    def _share_weights(self) -> None:
        store = self._survey.header.store
        folder = f"{self._rounds.folder}/weights"
        began = time.monotonic()
        with contextlib.suppress(FileNotFoundError, StorageError, ValueError):
            store.put(f"{folder}/{self._encoder.writer}", json.dumps(list(self._own_weights.items())).encode())
            paths = [f"{folder}/{name}" for name in store.names(folder) if name[0] != "."]
            for report in store.each(store.read, paths):
                for shard, weight in json.loads(report):
                    self._weights[shard] = max(self._weights[shard], weight)
        # However many processes there are, sharing takes a small part of the time.
        self._share_at = time.monotonic() + SHARE_SECONDS + 50 * (time.monotonic() - began)

    def _take(self, read: _OpenShard, window: Window) -> None:
        """Encode the window's items that have no rows, up to the limit, and seal the shard when that is due."""
        survey = self._survey
        shard = read.shard
        stop = window.start + len(window.digits)
        stored = survey.stored(shard, stop)
        stored = stored[np.searchsorted(stored["item"], window.start) :]
        places = stored["item"] - window.start
        same = bool((stored["digits"] == window.digits[places]).all())
        if window.start < read.skim == stop:
            # The old seal ends here, and its hash also covers the items that have no rows.
            (whole := read.hash.copy()).update(window.digits.tobytes())
            same &= whole.hexdigest() == survey.seals[shard].hash
        if not (same or self._readers.stream.trusted) or (window.ended and stop < survey.reach(shard)):
            self.changed.add(shard)
            del self._open[shard]
            read.stop = 0
            return
        read.marked &= same and not window.other_files
        if window.items and len(stored) and self._encoder.witness is None:
            self._encoder.witness = window.items[places[0]]
        items = np.zeros(len(window.digits), STORED)
        items["item"] = np.arange(window.start, stop)
        items["digits"] = window.digits
        items[places] = stored
        while read.done < stop and (room := self._room(shard) - read.weight) > 0:
            at = read.done - window.start
            some = items[at : at + self._safe_count(items[at:], room)] if window.items else items[at:]
            skips = self._encode(some, shard, window) if window.items else []
            some = some[: reaching(some["weight"], room)]
            read.hash.update(window.digits[at : at + len(some)].tobytes())
            read.rows.update(sealed_bytes(some[some["count"] > 0]))
            read.skips += skips
            read.weight += int(some["weight"].sum())
            read.done += len(some)
            self._own_weights[shard] = self._weights[shard] = max(read.weight, int(self._weights[shard]))
        ended = window.ended and read.done == stop
        if ended or self._room(shard) <= read.weight or read.done < stop:
            self._close(read, ended)
        elif time.monotonic() - read.sealed_at > self._encoder.settings.commit_seconds + 1:
            self._seal(read, ended=False)

    def _safe_count(self, items: Array, room: float) -> int:
        """How many of these items can be encoded with little risk of going past the limit."""
        if room == math.inf:
            return len(items)
        size = self._encoder.settings.batch_size
        self._heaviest_item = max(self._heaviest_item, int(items["weight"].max()))
        most = math.ceil(room / self._heaviest_item) if self._heaviest_item else int(min(size, room))
        return most if most < size else most - most % size

    def _encode(self, items: Array, shard: int, window: Window) -> list[tuple[int, str, bool]]:
        """Fill in the counts and weights of those `items` that have no rows, and give the skips."""
        lacking = items["count"] == 0
        if not len(new := items[lacking]):
            return []
        values = [window.items[at] for at in (new["item"] - window.start).tolist()]
        skips = self._encoder.encode(self._survey.names[shard], new, values)
        items[lacking] = new
        self.encoded += int(new["count"].sum())
        self._heaviest_item = max(self._heaviest_item, int(new["weight"].max()))
        reasons = [reason for _, reason, failed in skips if failed]
        self._tried += len(new)
        self._failed += len(reasons)
        most = most_failed(self._encoder.settings, max(self._tried, LEAST_JUDGED_ITEMS))
        if reasons and self._failed > most:
            # The open shards get no seals, so the next call tries these items again.
            self._open.clear()
            raise too_many(self._survey.header.url, self._failed, self._tried, most, reasons[-1])
        return skips

    def _close(self, read: _OpenShard, ended: bool) -> None:
        del self._open[read.shard]
        read.stop = 0
        if ended:
            self._heaviest_shard = max(self._heaviest_shard, read.weight)
        self._seal(read, ended)

    def _seal(self, read: _OpenShard, ended: bool) -> None:
        if ended or read.done > read.skim:
            hashes = read.hash.hexdigest(), read.rows.hexdigest()
            skips = [skip for skip in read.skips if skip[0] < read.done]
            name = self._survey.names[read.shard]
            base = self._survey.held.head.version
            self._seals.publish(Seal(name, read.done, ended, *hashes, skips, base), read.marked)
        read.sealed_at = time.monotonic()
