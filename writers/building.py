"""`cache.build`: the same call in any number of processes, until every key has a row or has failed."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from featcache.format.commits import Failure
from featcache.format.errors import CacheError, brief, count, log
from featcache.format.state import read_state
from featcache.format.storage import StorageError
from featcache.format.versions import Version, advance, read_version
from featcache.readers.ahead import ahead
from featcache.writers.committing import Committer
from featcache.writers.encoding import Batch, Encode, Encoder, Finished, Load, batches_of
from featcache.writers.expecting import declaration, declared
from featcache.writers.progress import Progress, duration, say
from featcache.writers.repairing import repairing
from featcache.writers.rounds import Rounds, pauses
from featcache.writers.signals import exiting_on_sigterm, sigterm_deferred
from featcache.writers.survey import Round, survey
from featcache.writers.team import member_name, takeover_seconds
from featcache.writers.verifying import noted
from featcache.writers.work_list import Stamp, WorkList

MOST_FAILURES_IN_A_ROW = 64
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
    url = work.home.url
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
        self._work, self._home, self._settings, self._name = work, work.home, settings, member_name()
        self._job = declaration(work, settings.prune, settings.token)
        self._declared, self._company = False, {self._name}
        self._encoded = self._committed = self._failed = self._in_round = self._failing = 0
        self._began: float | None = None
        self._batch_began: float | None = None
        self._slowest: float | None = None
        self._committer: Committer | None = None

    def run(self) -> Outcome:
        home, settings = self._home, self._settings
        if settings.force:
            self._declare(force=True)
        state = read_state(home, strict=False)
        head, reused = state.head, None
        whole = head.complete and not (state.unreadable or state.lost(state.merged) or noted(home))
        if whole and head.work_list == self._job:
            return self._hit(head)
        try:
            home.store.put(f"work/{self._job}/.probe", b"")
        except StorageError:
            # A cache that cannot be written to can still be a hit.
            if whole and declared(head, self._work, prune=settings.prune, token=settings.token) is head:
                return self._hit(head)
        rounds, worked = Rounds(home, self._job, self._name, head), False
        while True:
            with rounds.attending(self._report):
                found = rounds.begin(lambda: self._lead(rounds), wait=settings.wait or not worked)
                if found and found.work:
                    reused = len(self._work) - found.work.rows - found.failed if reused is None else reused
                    self._declared = worked = True
                    self._take_part(rounds, found)
            if found and not found.work and found.version >= head.version:
                rounds.leave()
                complete = read_version(home, found.version) if found.complete else None
                reused = len(self._work) - found.failed if reused is None else reused
                return self._outcome(reused, found.failed, found.unnamed, complete)
            if not settings.wait and worked and (found is None or not rounds.is_over()):
                return self._outcome(reused or 0, self._failed, 0, None)
            if found and found.work:
                self._await(rounds, found)
            rounds.go_on()

    def _hit(self, head: Version) -> Outcome:
        rows = head.snapshot.index.rows if head.snapshot else 0
        return Outcome(0, len(self._work), 0, rows - len(self._work), head)

    def _outcome(self, reused: int, failed: int, unnamed: int, complete: Version | None) -> Outcome:
        if self._began is not None:
            took, done = duration(time.monotonic() - self._began), count(self._committed, "row")
            say(f"{self._home.url}: encoded {done} in {took}, reused {reused:,}, failed {failed:,}")
        return Outcome(self._committed, reused, failed, unnamed, complete)

    def _declare(self, force: bool = False) -> None:
        options: dict[str, Any] = {"prune": self._settings.prune, "token": self._settings.token, "force": force}
        repairing(self._home, lambda: advance(self._home, lambda head: declared(head, self._work, **options)))
        self._declared = True

    def _lead(self, rounds: Rounds) -> Round:
        # Once only: what others delete or restamp while this build runs is not undone by it.
        if not self._declared:
            self._declare()
        return survey(self._work, rounds.folder, self._settings.batch_size, self._company)

    def _take_part(self, rounds: Rounds, found: Round) -> None:
        settings, work = self._settings, self._work
        encoder = Encoder(work, settings.encode, self._name, found.version, record=settings.record)
        stamp = settings.stamp if callable(settings.stamp) else None
        pool = ThreadPoolExecutor(settings.load_threads, "featcache-load")
        depth = 1 if settings.load is None else 1 + -(-settings.load_threads // settings.batch_size)
        batches = ahead(
            batches_of(work, rounds.units(found), settings.batch_size, found.fresh, settings.load, pool), depth
        )
        committer = self._committer = Committer(
            work, self._name, found.version, rounds.folder, settings.commit_seconds, stamp
        )
        self._in_round = 0
        try:
            with self._showing(rounds, found) as progress:
                for batch in batches:
                    if (finished := self._timed(encoder, batch)) is not None:
                        rows, failures = len(finished), list(finished.failures)
                        committer.put(finished)
                        self._encoded, self._in_round = self._encoded + rows, self._in_round + rows
                        progress.advance(rows)
                        self._check_failures(rows, failures if batch.fresh else [])
        finally:
            with sigterm_deferred():
                pool.shutdown(wait=False, cancel_futures=True)
                try:
                    committer.close()
                finally:
                    batches.close()
                    self._committer = None
                    self._committed, self._failed = (
                        self._committed + committer.committed,
                        self._failed + committer.failed,
                    )

    def _timed(self, encoder: Encoder, batch: Batch) -> Finished | None:
        self._batch_began = began = time.monotonic()
        self._began = self._began or began
        finished = encoder.finish(batch)
        self._batch_began, self._slowest = None, max(self._slowest or 0, time.monotonic() - began)
        return finished

    def _check_failures(self, rows: int, failures: list[Failure]) -> None:
        self._failing = 0 if rows else self._failing + len(failures)
        if self._failing >= MOST_FAILURES_IN_A_ROW:
            raise CacheError(
                f"The build of {self._home.url} stopped, since {self._failing:,} keys in a row failed; the last with "
                f"{brief(failures[-1].error, 400)}. Correct that, then build again. If these keys are really bad, "
                "the next build goes on past them."
            )

    def _await(self, rounds: Rounds, found: Round) -> None:
        with self._showing(rounds, found):
            for _ in pauses():
                if rounds.is_over():
                    break
        self._company |= {*found.company, *rounds.members()}

    @contextlib.contextmanager
    def _showing(self, rounds: Rounds, found: Round) -> Iterator[Progress]:
        """The progress of the whole build. Other processes' rows are looked up less often the more there are."""
        others, stopped = rounds.encoded_by_others(), threading.Event()
        done = len(self._work) - (found.work.rows if found.work else 0) + others + self._in_round

        def follow(others: int) -> None:
            took = 0.0
            while not stopped.wait(max(1, 200 * took)):
                began = time.monotonic()
                with contextlib.suppress(StorageError):
                    progress.advance(more := max(0, rounds.encoded_by_others() - others))
                    others += more
                took = time.monotonic() - began

        with Progress(self._home.url.rpartition("/")[2], len(self._work), done=done) as progress:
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
