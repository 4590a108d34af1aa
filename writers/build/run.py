"""`cache.build`: the same call in any number of processes, until every key has a row or has failed."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from featcache.format.errors import CacheError, StorageError, brief, count, log
from featcache.format.manifests.state import read_state
from featcache.format.manifests.versions import Version, advance, read_version
from featcache.readers.prefetch import prefetch
from featcache.writers.build.committer import Committer
from featcache.writers.build.encoder import Batch, Encode, EncodedRows, Encoder, Load, batches_of
from featcache.writers.build.find_work import Round, completed, find_work
from featcache.writers.build.heartbeats import member_name, takeover_seconds
from featcache.writers.build.rounds import Rounds, pauses
from featcache.writers.build.signals import exiting_on_sigterm, sigterm_deferred
from featcache.writers.intake.work_list import Stamp, WorkList
from featcache.writers.progress import Progress, duration, say
from featcache.writers.upkeep.repair import repairing
from featcache.writers.upkeep.wanted_keys import declaration, declared, may_hold_strays

MOST_FAILURES_IN_A_ROW = 64
MOST_FRUITLESS_ROUNDS = 5
FIRST_BATCH_SECONDS = 600
STUCK_FACTOR = 10
"""A process is stuck once a batch has taken this many times its slowest, and longer than a takeover."""


@dataclass(frozen=True, slots=True)
class Settings:
    encode: Encode
    batch_size: int
    load: Load | None
    load_threads: int
    stamp: Stamp
    commit_seconds: float
    record: bool
    prune: bool
    force: bool
    token: str | None
    wait: bool


@dataclass(frozen=True, slots=True)
class Outcome:
    encoded: int
    reused: int
    failed: int
    unnamed: int
    complete: Version | None


def build(work: WorkList, settings: Settings) -> Outcome:
    with exiting_on_sigterm():
        outcome = _Build(work, settings).run()
    url = work.header.url
    if outcome.unnamed:
        others = count(outcome.unnamed, "other key")
        log.warning("%s keeps %s that this work list does not name. prune=True would drop them.", url, others)
    if outcome.failed:
        failed = count(outcome.failed, "key")
        log.warning(
            "%s: %s failed; the next build tries again. `featcache status --failed` says why.", url, failed
        )
    return outcome


class _Build:
    def __init__(self, work: WorkList, settings: Settings) -> None:
        self._work, self._header, self._settings, self._name = work, work.header, settings, member_name()
        self._job = declaration(work, settings.prune, settings.token)
        self._declared = -1
        """The version at which this build last made sure that its keys are wanted."""
        self._company = {self._name}
        self._encoded = self._committed = self._failed = self._in_round = self._failing = 0
        self._reused: int | None = None
        """Known from the first round that this process takes part in."""
        self._solo: list[tuple[int, int]] = []
        """The version and the size of each round that this process went through alone."""
        self._began: float | None = None
        self._batch_began: float | None = None
        self._slowest: float | None = None
        self._committer: Committer | None = None

    def run(self) -> Outcome:
        if self._settings.force:
            self._declare(force=True)
        start, whole = repairing(self._header, self._look)
        hit = whole and self._is_hit(start)
        return self._outcome(completed(start, self._work) if hit else self._work_from(start))

    def _look(self) -> tuple[Version, bool]:
        """The head, and whether it is complete, with no damage in sight and no stray rows to prune."""
        state = read_state(self._header, strict=False)
        if not state.head.complete or state.unreadable or state.lost(state.merged):
            return state.head, False
        return state.head, not (self._settings.prune and may_hold_strays(state))

    def _is_hit(self, head: Version) -> bool:
        if head.work_list == self._job:
            return True
        try:
            self._header.store.put("work/probe", b"")
            self._header.store.delete("work/probe")
        except StorageError:
            # No leader can be chosen in a cache that cannot be written to, so each process compares for itself.
            return declared(head, self._work, prune=self._settings.prune, token=self._settings.token) is head
        return False

    def _work_from(self, start: Version) -> Round | None:
        """Go through rounds, and return the last. None if this process is not to wait for it."""
        rounds, straggled = Rounds(self._header, self._job, self._name), False
        while True:
            wait, self._in_round = self._settings.wait or self._reused is None, 0
            with rounds.attending(self._report):
                found = rounds.begin(lambda: self._lead(rounds, start), wait=wait)
                if found is None and not wait and not rounds.is_superseded():
                    return None
                # Its rows might be dead on arrival, or it might leave out keys that were deleted before this call.
                if found and found.declared < start.invalidated:
                    found = None
                if found and found.work:
                    self._take_part(rounds, found)
                    straggled = rounds.is_superseded()
            if found and found.work:
                if not self._settings.wait and not rounds.is_over():
                    return None
                self._await(rounds, found)
            elif found and straggled:
                # The others may have ended before this process's last commit. One more round absorbs it.
                self._company, straggled = self._company | set(found.company), False
            elif found and found.version >= start.version:
                rounds.leave(self._company)
                return found
            rounds.go_on()

    def _outcome(self, last: Round | None) -> Outcome:
        failed = last.failed if last else self._failed
        reused = len(self._work) - failed if self._reused is None else self._reused
        if self._began is not None:
            took, done = duration(time.monotonic() - self._began), count(self._committed, "row")
            say(f"{self._header.url}: encoded {done} in {took}, reused {reused:,}, failed {failed:,}")
        complete = read_version(self._header, last.version) if last and last.complete else None
        return Outcome(self._committed, reused, failed, last.unnamed if last else 0, complete)

    def _declare(self, force: bool = False) -> None:
        def change(head: Version) -> Version:
            return declared(
                head, self._work, prune=self._settings.prune, token=self._settings.token, force=force
            )

        self._declared = repairing(self._header, lambda: advance(self._header, change)).version

    def _lead(self, rounds: Rounds, start: Version) -> Round:
        # Once only: what others delete or restamp while this build runs is not undone by it.
        if self._declared < start.invalidated:
            self._declare()
        found = find_work(self._work, rounds.folder, self._settings.batch_size, self._company)
        return replace(found, declared=self._declared)

    def _take_part(self, rounds: Rounds, found: Round) -> None:
        assert found.work is not None
        settings, work = self._settings, self._work
        self._declared = max(self._declared, found.declared)
        if self._reused is None:
            self._reused = len(work) - found.work.rows - found.failed
        encoder = Encoder(work, settings.encode, self._name, found.version, record=settings.record)
        with (
            self._showing(rounds, found) as progress,
            self._loading(rounds, found) as batches,
            self._committing(rounds, found) as committer,
        ):
            for batch in batches:
                if (finished := self._timed(encoder, batch)) is not None:
                    committer.put(finished)
                    self._encoded += len(finished)
                    self._in_round += len(finished)
                    progress.advance(len(finished))
                    self._check_failures(finished, batch.fresh)

    @contextlib.contextmanager
    def _loading(self, rounds: Rounds, found: Round) -> Iterator[Iterator[Batch]]:
        """Batches, claimed and loaded just far enough ahead to keep every loading thread busy."""
        size, load, threads = self._settings.batch_size, self._settings.load, self._settings.load_threads
        pool = ThreadPoolExecutor(threads, "featcache-load")
        depth = 1 if load is None else 1 + math.ceil(threads / size)
        batches = prefetch(batches_of(self._work, rounds.units(found), size, found.fresh, load, pool), depth)
        try:
            yield batches
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            batches.close()

    @contextlib.contextmanager
    def _committing(self, rounds: Rounds, found: Round) -> Iterator[Committer]:
        seconds, stamp = self._settings.commit_seconds, self._settings.stamp
        committer = self._committer = Committer(
            self._work, self._name, found.version, rounds.folder, seconds, stamp if callable(stamp) else None
        )
        try:
            yield committer
        finally:
            with sigterm_deferred():
                committer.close()
        self._committer = None
        self._committed += committer.committed
        self._failed += committer.failed

    def _timed(self, encoder: Encoder, batch: Batch) -> EncodedRows | None:
        self._batch_began = began = time.monotonic()
        self._began = self._began or began
        finished = encoder.finish(batch)
        self._batch_began, self._slowest = None, max(self._slowest or 0, time.monotonic() - began)
        return finished

    def _check_failures(self, finished: EncodedRows, fresh: bool) -> None:
        """Keys that have failed in an earlier build are expected to fail again, and do not count."""
        if len(finished):
            self._failing = 0
        elif fresh:
            self._failing += len(finished.causes)
        if self._failing >= MOST_FAILURES_IN_A_ROW:
            what = "groups" if self._work.keep_together else "keys"
            raise CacheError(
                f"The build of {self._header.url} stopped, since {self._failing:,} {what} in a row failed; the last "
                f"with {brief(finished.causes[-1], 400)}. Correct that, then build again. If these {what} are "
                "really bad, the next build goes on past them."
            )

    def _await(self, rounds: Rounds, found: Round) -> None:
        assert found.work is not None
        members = set(rounds.members())
        if not rounds.is_over():
            with self._showing(rounds, found):
                next(True for _ in pauses() if rounds.is_over())
            members.update(rounds.members())
        self._company |= {*found.company, *members}
        if members <= {self._name}:
            self._solo.append((found.version, found.work.rows))
            if self._solo.count(self._solo[-1]) >= MOST_FRUITLESS_ROUNDS:
                raise StorageError(
                    f"The build of {self._header.url} stopped, since the files that it writes keep disappearing. "
                    "Stop whatever deletes them, such as gc with a short retention period, then build again."
                )

    @contextlib.contextmanager
    def _showing(self, rounds: Rounds, found: Round) -> Iterator[Progress]:
        """The progress of the whole build. Other processes' rows are looked up less often the more there are."""
        others, stopped = rounds.encoded_by_others(), threading.Event()
        done = len(self._work) - (found.work.rows if found.work else 0) + others + self._in_round

        def follow(others: int) -> None:
            took = 0.0
            while not stopped.wait(max(1, 200 * took, rounds.others / 10)):
                began = time.monotonic()
                with contextlib.suppress(StorageError):
                    progress.advance(more := max(0, rounds.encoded_by_others() - others))
                    others += more
                took = time.monotonic() - began

        # A whole path crowds out the bar, and the folder that Cache.under picks says nothing alone.
        with Progress("/".join(self._header.url.split("/")[-2:]), len(self._work), done=done) as progress:
            threading.Thread(target=follow, args=[others], name="featcache-progress", daemon=True).start()
            try:
                yield progress
            finally:
                stopped.set()

    def _report(self) -> dict[str, Any]:
        """For the heartbeat."""
        now, began, committer = time.monotonic(), self._batch_began, self._committer
        patience = FIRST_BATCH_SECONDS if self._slowest is None else STUCK_FACTOR * self._slowest
        return {
            "encoded": self._encoded,
            "in_round": self._in_round,
            "uncommitted": self._in_round - committer.committed if committer else 0,
            "rate": self._encoded / (now - self._began) if self._began and now > self._began else 0.0,
            "stuck": began is not None and now - began > max(patience, takeover_seconds()),
        }
