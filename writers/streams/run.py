"""`fc.cached` over a stream: compare the shards that are stored, fill those that are not sealed, and merge."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError, ConflictError, StorageError, count, log, some
from featcache.format.manifests.header import HEADER, read_header
from featcache.format.manifests.lists import write_list
from featcache.format.manifests.versions import read_head
from featcache.format.memory.digest import hashed
from featcache.format.storage.store import Store
from featcache.readers.plans.dataset_rows import DatasetRows
from featcache.writers.build.failure_limit import most_failed, too_many
from featcache.writers.build.find_work import WORK, Round
from featcache.writers.build.heartbeats import member_name
from featcache.writers.build.rounds import Rounds, pauses
from featcache.writers.build.run import FIRST_BATCH_SECONDS, report_nothing_to_do, warn_of_skips
from featcache.writers.build.together import is_writable, once
from featcache.writers.cached.dataset import Collate
from featcache.writers.cached.fields import batch_fields
from featcache.writers.cached.infer import explain, noticing_dtypes
from featcache.writers.cached.run import Declaration
from featcache.writers.encode.options import Settings
from featcache.writers.identity.as_json import plain
from featcache.writers.identity.create import open_header, plain_identity
from featcache.writers.progress import duration, say
from featcache.writers.signals import exiting_on_sigterm
from featcache.writers.streams.comparing import Changes, findings
from featcache.writers.streams.filling import Filling
from featcache.writers.streams.keys import commit_skips, declare_keys, skip_table, unpublished_skips
from featcache.writers.streams.kinds import sharded
from featcache.writers.streams.options import GivenLimit, Limit, check_options, stamp_values
from featcache.writers.streams.parts import KEY, KEY_COLUMNS, Splitter
from featcache.writers.streams.probe import Prober, is_random
from featcache.writers.streams.reading import Readers
from featcache.writers.streams.seals import Seals
from featcache.writers.streams.survey import Survey
from featcache.writers.streams.windows import WindowEncoder
from featcache.writers.upkeep.holdings import force_floor
from featcache.writers.upkeep.merge import merge
from featcache.writers.upkeep.repair import repairing
from featcache.writers.upkeep.revision import revise

MOST_FRUITLESS_STEPS = 8
WINDOW_BATCHES = 8
"""Where batches are sorted or run side by side, a window has at least this many for each call under way."""


def cached(
    store: Store,
    dataset: Any,
    collate: Collate,
    workers: int,
    given: Declaration,
    settings: Settings,
    limit: GivenLimit,
) -> DatasetRows:
    check_options(given, settings)
    cut = Limit.of(limit)
    metadata = given.metadata and plain(given.metadata, "metadata")
    given = replace(given, identity=plain_identity(given.identity), metadata=metadata)
    step = settings.batch_size
    if settings.concurrency > 1 or batch_fields(settings):
        step *= WINDOW_BATCHES * settings.concurrency
    with contextlib.ExitStack() as closing:
        stream = sharded(dataset, closing)
        stamps = stamp_values(given.stamp, len(stream.names))
        stream = replace(stream, stamps=stamps, trusted=given.stamp is False)
        return _StreamBuild(store, Readers(stream, workers, step, closing), collate, given, settings, cut).run()


class _StreamBuild:
    def __init__(
        self,
        store: Store,
        readers: Readers,
        collate: Collate,
        given: Declaration,
        settings: Settings,
        limit: Limit,
    ) -> None:
        self._readers = readers
        self._names = readers.stream.names
        self._settings = settings
        self._writer = member_name()
        self._seals = Seals(store, readers.stream)
        self._splitter = splitter = Splitter(settings.encode, collate, store.url)
        self._prober = Prober(store, readers, splitter, settings)
        self._created = HEADER not in store.names("")
        self._earlier_seals = self._seals.read().keys()
        schema = (self._prober.create(given, limit) if self._created else read_header(store)).schema
        columns = {**KEY_COLUMNS, **schema.columns, **given.columns}
        partition_by = schema.partition_by if given.partition_by is None else given.partition_by
        self._header = open_header(store, columns, KEY, partition_by, given.identity, given.metadata)
        splitter.encode = noticing_dtypes(splitter.encode, store.url, schema, given.columns)
        self._explain = functools.partial(explain, store.url, schema, given.columns)
        self._limit = limit.within(schema)
        self._job = hashed("stream", self._names, str(self._limit), settings.token, bool(settings.prune))
        self._floor = force_floor(read_head(self._header), settings.force, settings.token)
        """Rows and seals from before this version are replaced by `force`."""
        self._compared: set[int] = set()
        self._doubted: set[int] = set()
        """Shards that have been seen to differ from what is stored, and are still to be compared."""
        self._marks_hold = True
        """False once a shard has turned out to have other items under the same mark."""
        self._merged = False
        self._filling: Filling | None = None
        self._encoded = 0
        self._began = time.monotonic()
        self._survey = self._surveyed(None)

    def run(self) -> DatasetRows:
        self._splitter.several |= bool((self._survey.items["count"] > 1).any())
        if len(self._survey.items) or not self._created:
            self._prober.recheck(self._survey)
            self._doubted = self._contradicted()
            self._marks_hold = not any(map(self._seals.is_current, map(self._survey.seals.get, self._doubted)))
        # After a kill, the missing rows come first, or a job that is killed often would only ever compare.
        compares_first = bool(self._doubted) or self._survey.held.head.complete
        steps: Counter[tuple[int, int]] = Counter()
        with exiting_on_sigterm():
            while True:
                survey = self._survey
                shards = self._doubted | (self._unchecked() if compares_first or not survey.unsealed else set())
                if shards:
                    self._compare(sorted(shards))
                elif survey.unsealed or self._is_unmerged():
                    self._round()
                else:
                    return self._result()
                steps[reached := (len(survey.items), len(survey.seals))] += 1
                if steps[reached] > MOST_FRUITLESS_STEPS:
                    raise ConflictError(
                        f"{self._header.url} keeps changing under this call, so another process must be building other "
                        "items under the same shards' names, or deleting its files. Give each stream its own path."
                    )

    def _look(self) -> Survey:
        self._survey = self._surveyed(self._survey)
        return self._survey

    def _surveyed(self, last: Survey | None) -> Survey:
        header = self._header
        if self._settings.token:
            self._floor = force_floor(read_head(header), False, self._settings.token)
        seals = self._seals.read()
        if self._settings.retry:
            seals = {
                name: seal for name, seal in seals.items() if not (seal.skips and name in self._earlier_seals)
            }
        return repairing(header, lambda: Survey.of(header, self._names, self._limit, seals, self._floor, last))

    # Comparing

    def _contradicted(self) -> set[int]:
        """The shards whose first items, as this process has read them, are not those that are stored."""
        readings = {} if self._readers.stream.trusted else self._prober.readings
        return {shard for shard, now in readings.items() if self._survey.changed(shard, now).any()}

    def _unchecked(self) -> set[int]:
        """The stored shards that may have changed before this call, and have not been compared."""
        survey = self._survey
        shards = set()
        for shard in () if self._readers.stream.trusted else survey.needed:
            sealed_now = shard in survey.seals and survey.seal_ids[shard] not in self._earlier_seals
            current = sealed_now or (self._marks_hold and self._seals.is_current(survey.seals.get(shard)))
            if not current and survey.reach(shard):
                shards.add(shard)
        return shards - self._compared

    def _compare(self, shards: list[int]) -> None:
        survey = self._survey
        seals = self._seals
        writable = is_writable(self._header)
        job = hashed(self._job, list(seals.marks.values()), list(map(survey.seal_ids.get, shards)), shards)
        found = findings(survey, self._readers, shards, job if writable else None)
        changes = Changes(survey, found)
        changes.check_same_stream()
        self._compared.update(shards)
        self._doubted.clear()
        # A shard that is unchanged gets a new seal if it has grown, or if a new mark can spare the next read.
        resealed = set()
        for finding in found:
            if finding.digits is None and (seal := survey.seals.get(finding.shard)):
                grown = seal.ended and finding.longer
                unmarked = seals.marks[seal.shard] and not finding.other_files and not seals.is_current(seal)
                if grown or (unmarked and writable):
                    seals.publish(replace(seal, ended=seal.ended and not grown), not finding.other_files)
                    resealed.add(seal.shard)
        seals.delete(name for name, seal in survey.all_seals.items() if seal.shard in resealed)
        while (changes.shards or resealed) and Changes(self._look(), found).shards:
            once(self._header, hashed("revise", job), lambda: self._revise(Changes(self._look(), found)))

    def _revise(self, changes: Changes) -> None:
        """Unseal the changed shards. The rows that moved are copied first, and a further call ends the stale rows."""
        survey = self._survey
        revision = changes.moves()
        kept = survey.without(None if revision else changes.items, changes.shards)
        if not changes.shards or not declare_keys(kept):
            return
        self._seals.unseal({self._names[shard] for shard in changes.shards})
        if revision:
            held = replace(survey.held, state=replace(survey.held.state, head=read_head(self._header)))
            repairing(self._header, lambda: revise(held, revision))
            say(f"{self._header.url}: {count(len(revision.entries), 'row')} moved to another key")
        else:
            say(f"{self._header.url}: {count(len(changes.shards), 'shard')} changed")

    # Building

    def _is_unmerged(self) -> bool:
        if self._merged:
            return False
        survey = self._survey
        held = survey.held
        others = len(held.index) > survey.items["count"].sum() or len(held.source.skipped) > len(survey.skips)
        wanted = not held.settled or unpublished_skips(survey) or (self._settings.prune and others)
        return bool(wanted) and is_writable(self._header)

    def _round(self) -> None:
        rounds = Rounds(self._header, self._job, self._writer)
        try:
            with rounds.attending(self._report):
                found = rounds.begin(lambda: repairing(self._header, lambda: self._lead(rounds)), wait=True)
                if found and found.work:
                    self._fill(rounds, found)
        except BaseException:
            # The last process to stop declares the rows so far, so that they show in the status and a partial view.
            with contextlib.suppress(CacheError):
                if self._encoded and rounds.is_over():
                    declare_keys(self._look())
            raise
        self._merged = bool(found and found.complete)
        if found and found.work:
            next(True for _ in pauses() if rounds.is_over())
        elif self._merged:
            rounds.leave(())
        self._look()

    def _lead(self, rounds: Rounds) -> Round:
        """Declare the stream's keys, and deal out the unsealed shards or merge. `Round(0)` asks for another round."""
        store = self._header.store
        settings = self._settings
        since = f"work/{self._job}/since"
        while self._floor > (survey := self._look()).held.head.version:
            declare_keys(survey, token=settings.token, force=settings.force is True)
        if not survey.unsealed:
            self._check_failures(survey)
            # Rows past the limit are dropped if this job made them. Those of a call with a higher limit stay.
            with contextlib.suppress(FileNotFoundError, ValueError):
                survey = survey.without(~survey.taken & (survey.items["base"] >= int(store.read(since))))
        if not declare_keys(survey, prune=bool(settings.prune)):
            return Round(0)
        version = read_head(self._header).version
        if shards := survey.unsealed:
            with contextlib.suppress(StorageError):
                store.publish(since, str(version).encode(), durable=False)
            work = pa.table([shards, np.ones(len(shards), bool)], schema=WORK)
            return Round(version, work=write_list(store, WORK, [work], folder=rounds.folder), units=shards)
        if unpublished_skips(survey):
            commit_skips(survey, self._writer, version)
        try:
            head = merge(self._header, if_complete=True)
        except ConflictError:
            # A process that was taken for gone has committed rows since they were declared.
            return Round(0)
        store.delete(since)
        self._seals.delete(survey.all_seals.keys() - survey.seal_ids.values())
        return Round(head.version, complete=True)

    def _check_failures(self, survey: Survey) -> None:
        """Raise if the shards of all processes together have more failed items than `max_failed` allows."""
        if self._settings.tolerant and any(skip.failed for skip in unpublished_skips(survey)):
            failures = [skip for skip in survey.skips if skip.failed]
            items = sum(seal.items for seal in survey.seals.values())
            if len(failures) > (most := most_failed(self._settings, items)):
                self._seals.unseal({skip.shard for skip in failures})
                raise too_many(self._header.url, len(failures), items, most, failures[-1].reason)

    def _fill(self, rounds: Rounds, found: Round) -> None:
        # With force=True, the rows of a round that began before this call still count.
        self._floor = min(self._floor, found.version)
        survey = self._look()
        encoder = WindowEncoder(
            survey, self._settings, self._splitter, self._explain, self._writer, rounds.folder
        )
        filling = self._filling = Filling(survey, rounds, self._readers, encoder, self._seals)
        try:
            filling.run(found.units)
        finally:
            self._encoded += filling.encoded
            self._filling = None
        if not filling.claimed and len(self._names) == 1:
            say(
                f"{self._header.url}: another process is reading the stream's only shard, so this one waits. "
                "Processes can share a stream that is given as fc.Shards(names, read)."
            )
        if changed_again := filling.changed & self._compared:
            raise is_random(self._header.url, self._names[min(changed_again)])
        self._doubted |= filling.changed

    def _report(self) -> dict[str, Any]:
        """What this process says of itself in its heartbeat."""
        filling = self._filling
        encoded = self._encoded + (filling.encoded if filling else 0)
        stuck = bool(filling and time.monotonic() - filling.moved_at > FIRST_BATCH_SECONDS)
        return {"encoded": encoded, "rate": encoded / max(time.monotonic() - self._began, 1e-3), "stuck": stuck}

    def _result(self) -> DatasetRows:
        url = self._header.url
        if shards := sorted(self._contradicted()):
            raise ConflictError(
                f"Another process has just stored other items in {url} for the shards "
                f"{some([self._names[shard] for shard in shards])}. Give every process the whole stream, in the same "
                "order, since they share the work by themselves, and give another stream another path."
            )
        if not self._survey.held.head.complete:
            log.warning(
                "%s also has unfinished shards that this stream does not name, so fc.open finds it incomplete. "
                "If no other call is to finish them, prune=True drops them.",
                url,
            )
        addresses, skips = self._survey.result()
        if self._encoded:
            say(f"{url}: encoded {count(self._encoded, 'row')} in {duration(time.monotonic() - self._began)}")
            warn_of_skips(url, len(addresses) + len(skips), len(skips))
        else:
            report_nothing_to_do(url, len(addresses) + len(skips), len(skips))
        return DatasetRows(self._survey.held.source, addresses, skip_table(skips))
