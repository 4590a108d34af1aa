"""Reading shards again to see what has changed, and ending or moving the rows that no longer stand for their items."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featcache.format.errors import IdentityError, SchemaError, count, some
from featcache.format.memory.rows import Flags, Ints, counting
from featcache.writers.build.together import shared
from featcache.writers.cached.comparison import FEWEST_FOREIGN
from featcache.writers.intake.stamps import DIGITS
from featcache.writers.progress import Progress
from featcache.writers.streams.keys import keys_at
from featcache.writers.streams.reading import Readers, ShardRead, Window
from featcache.writers.streams.shards import EMPTY
from featcache.writers.streams.survey import Reading, Survey, index_rows
from featcache.writers.upkeep.revision import Copies, Revision, entries_of

SHARDS_EACH = 4
"""Workers wait for each other at the end of a unit of work, so a unit has several shards for each."""


class Finding(NamedTuple):
    """What reading a shard again has shown. Processes pass it to each other as JSON."""

    shard: int
    longer: bool
    """Whether the shard has items after those of its seal."""
    other_files: bool
    digits: str | None
    """The items' hashes, joined. None if all that is stored of the shard is as it is now."""
    ended: bool


def findings(survey: Survey, readers: Readers, shards: list[int], job: str | None) -> list[Finding]:
    """Processes that have the same `job` share the reading."""
    found: dict[int, Finding] = {}
    with Progress("Comparing the shards", len(shards), unit="shards") as progress:

        def task(numbers: Ints) -> bytes:
            found.update(own := _read(survey, readers, numbers.tolist(), progress))
            return json.dumps(list(own.values())).encode()

        if job and len(shards) > 1:
            unit = 1 if readers.width == 1 else SHARDS_EACH * readers.width
            for result in shared(survey.header, job, np.array(shards), unit, task):
                found |= {each.shard: each for each in map(Finding._make, json.loads(result or b"[]"))}
        found |= _read(survey, readers, [shard for shard in shards if shard not in found], progress)
    return [found[shard] for shard in shards]


def _read(survey: Survey, readers: Readers, shards: list[int], progress: Progress) -> dict[int, Finding]:
    found: dict[int, Finding] = {}
    windows: dict[int, list[Window]] = defaultdict(list)
    for read, window in readers.windows(ShardRead(shard, survey.reach(shard), np.inf) for shard in shards):
        windows[read.shard].append(window)
        if window.ended or read.start >= read.stop:
            whole = windows.pop(read.shard)
            now = Reading(np.concatenate([each.digits for each in whole]), window.ended)
            longer = read.shard in survey.seals and len(now.digits) > survey.seals[read.shard].items
            other_files = any(each.other_files for each in whole)
            digits = None if survey.holds(read.shard, now) else now.digits.tobytes().decode()
            found[read.shard] = Finding(read.shard, longer, other_files, digits, now.ended)
            progress.advance(1)
    return found


class Changes:
    """The stored items that are no longer at their places, in the shards that were read again."""

    def __init__(self, survey: Survey, found: list[Finding]) -> None:
        self._survey = survey
        readings = {
            each.shard: Reading(np.frombuffer(each.digits.encode(), DIGITS), each.ended)
            for each in found
            if each.digits is not None
        }
        self._readings = {shard: now for shard, now in readings.items() if not survey.holds(shard, now)}
        self.shards = sorted(self._readings)
        self.items: Flags = np.zeros(len(survey.items), bool)
        """Which of the survey's items are other items now, or are gone."""
        for shard, now in self._readings.items():
            first = np.searchsorted(survey.items["shard"], shard)
            self.items[first + np.flatnonzero(survey.changed(shard, now))] = True

    def check_same_stream(self) -> None:
        """Raise if most stored items are gone and others stand in their places. Moves and insertions do neither."""
        survey = self._survey
        changed = survey.items[self.items]
        compared = int((survey.items["shard"] < len(survey.needed)).sum())
        if 2 * len(changed) <= compared:
            return
        now = np.concatenate([reading.digits for reading in self._readings.values()])
        if not len(now) and len(changed) == compared:
            raise SchemaError(f"{EMPTY} Nothing was changed.")
        fewer = min((~np.isin(changed["digits"], now)).sum(), (~np.isin(now, survey.items["digits"])).sum())
        if fewer >= FEWEST_FOREIGN and 2 * fewer > compared:
            raise IdentityError(
                f"{fewer:,} of the {count(compared, 'item')} that {survey.header.url} has rows for are other "
                f"items now (in the shards {some([survey.names[shard] for shard in self.shards])}). That is no edit, "
                "but another stream, another order or other preprocessing. Give each stream its own path, and every "
                'process the whole stream. If the change is meant, pass force="a name for the change" to encode all '
                "again here. Nothing was changed."
            )

    def moves(self) -> Revision | None:
        """Copies of the rows of the items that are now at other places."""
        survey = self._survey
        spare = survey.items[self.items]
        if not len(spare):
            return None
        spare = spare[np.argsort(spare["digits"], kind="stable")]
        sources = []
        keys = []
        for shard in self.shards:
            now = self._readings[shard]
            in_place = survey.stored(shard)["item"][~survey.changed(shard, now)]
            lacking = np.setdiff1d(np.arange(len(now.digits)), in_place)
            places = np.minimum(np.searchsorted(spare["digits"], now.digits[lacking]), len(spare) - 1)
            moved = spare["digits"][places] == now.digits[lacking]
            sources.append(origins := spare[places[moved]])
            items = np.repeat(lacking[moved], origins["count"])
            keys.append(keys_at(pa.repeat(survey.names[shard], len(items)), items, counting(origins["count"])))
        if not len(rows := index_rows(np.concatenate(sources))):
            return None
        table = pa.concat_tables(keys).combine_chunks()
        copies = Copies(rows, table, survey.held.row_stamps.take(rows))
        return Revision(entries_of(table, pa.nulls(len(table)), True), [copies])
