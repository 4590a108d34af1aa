"""`cache.build`: the same call in any number of processes, until every key has a row or has failed."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from featcache.format.errors import StorageError, count, log
from featcache.format.manifests.state import read_state
from featcache.format.manifests.versions import Version, advance, read_version
from featcache.format.memory.prefetch import prefetch
from featcache.readers.state.heartbeats import takeover_seconds
from featcache.writers.build.committer import Committer
from featcache.writers.build.failure_limit import FailureLimit, too_many
from featcache.writers.build.find_work import Round, completed, find_work
from featcache.writers.build.first_build import first_declaration
from featcache.writers.build.heartbeats import member_name
from featcache.writers.build.recheck import recheck
from featcache.writers.build.rounds import Rounds, pauses
from featcache.writers.build.together import is_writable
from featcache.writers.encode.batching import BatchSizes, batches_of
from featcache.writers.encode.calls import Caller
from featcache.writers.encode.encoder import EncodedRows, Encoder, Explain
from featcache.writers.encode.equal_items import EqualItems
from featcache.writers.encode.loading import ItemLoader
from featcache.writers.encode.options import Settings
from featcache.writers.encode.watching import refusing_training_mode
from featcache.writers.intake.work_list import WorkList
from featcache.writers.progress import Progress, duration, say
from featcache.writers.signals import exiting_on_sigterm, uninterrupted
from featcache.writers.upkeep.repair import repairing
from featcache.writers.upkeep.wanted_keys import declaration, declared, may_hold_strays, retry_skipped

MOST_FRUITLESS_ROUNDS = 5
FIRST_BATCH_SECONDS = 600
STUCK_FACTOR = 10
"""A process is stuck once a batch has taken this many times its slowest, and longer than a takeover."""


@dataclass(frozen=True, slots=True)
class Outcome:
    encoded: int
    reused: int
    failed: int
    unnamed: int
    skipped: int
    complete: Version | None


def build_work(
    work: WorkList, settings: Settings, loader: ItemLoader, explain: Explain | None = None
) -> Outcome:
    work = BatchSizes(work, settings).arranged(work)
    settings = refusing_training_mode(settings, work.header.url)
    with exiting_on_sigterm():
        outcome = _Build(work, settings, loader, explain).run()
    url = work.header.url
    if outcome.failed:
        failed = count(outcome.failed, "key")
        log.warning(
            "%s: %s failed; the next build tries again. `featcache status --failed` says why.", url, failed
        )
    warn_of_skips(url, len(work), outcome.skipped)
    return outcome


def report_nothing_to_do(url: str, keys: int, skipped: int) -> None:
    """What a build would say in which each of the `keys` has a row or is skipped."""
    say(f"{url}: nothing to encode, {_counts(keys - skipped, 0, skipped)}")
    warn_of_skips(url, keys, skipped)


def _counts(reused: int, failed: int, skipped: int) -> str:
    counts = f"reused {reused:,}, failed {failed:,}"
    return f"{counts}, skipped {skipped:,}" if skipped else counts


def warn_of_skips(url: str, keys: int, skipped: int) -> None:
    if skipped:
        share = f"{skipped:,} of {count(keys, 'key')}"
        log.warning("%s has skipped %s. snapshot.skipped says why, and retry=True tries again.", url, share)


class _Build:
    def __init__(self, work: WorkList, settings: Settings, loader: ItemLoader, explain: Explain | None) -> None:
        self._work = work
        self._header = work.header
        self._settings = settings
        self._name = member_name()
        self._loader = loader
        self._caller = Caller(work, settings, loader)
        self._explain = explain
        self._limit = FailureLimit(work, settings)
        self._job = declaration(work, bool(settings.prune), settings.token)
        self._declared = -1
        """The version at which this build last made sure that its keys are wanted."""
        self._company = {self._name}
        self._encoded = self._committed = self._failed = self._skipped = self._in_round = 0
        self._reused: int | None = None
        """How many keys had a row before the first round that this process took part in."""
        self._solo: list[tuple[int, int]] = []
        """The version and the size of each round that this process went through alone."""
        self._began: float | None = None
        self._batch_began: float | None = None
        self._slowest: float | None = None
        self._committer: Committer | None = None
        self._copies_rows = loader.encodes_once and not work.keep_together
        self._equal_items: EqualItems | None = None

    def run(self) -> Outcome:
        work = self._work
        settings = self._settings
        repairing(self._header, lambda: recheck(work, settings, self._caller))
        if settings.force is True:
            self._declare(force=True)
        if settings.retry:
            repairing(self._header, lambda: retry_skipped(work))
        start, whole = repairing(self._header, self._look)
        hit = whole and self._is_hit(start)
        outcome = self._outcome(last := completed(start, work) if hit else self._work_from(start))
        if last and last.failed and (settings.on_error == "skip" or last.failed > self._limit.most):
            raise too_many(self._header.url, last.failed, len(work), self._limit.most, self._limit.last_cause)
        if outcome.complete:
            self._caller.suspects.clear()
        return outcome

    def _look(self) -> tuple[Version, bool]:
        """The head, and whether it is complete, with no damage in sight and no stray rows to prune."""
        state = read_state(self._header, strict=False)
        if not state.head.complete or state.unreadable or state.lost(state.merged):
            return state.head, False
        return state.head, not (self._settings.prune and may_hold_strays(state))

    def _is_hit(self, head: Version) -> bool:
        if head.work_list == self._job:
            return True
        # No leader can be chosen in a cache that cannot be written to, so each process compares for itself.
        return not is_writable(self._header) and self._with_keys(head) is head

    def _work_from(self, start: Version) -> Round | None:
        """Go through rounds, and return the last. None if this process is not to wait for it."""
        rounds = Rounds(self._header, self._job, self._name)
        straggled = False
        while True:
            wait = self._settings.wait or self._reused is None
            self._in_round = 0
            with rounds.attending(self._report):
                found = rounds.begin(lambda: self._lead(rounds, start), wait=wait)
                if found is None and not wait and not rounds.is_superseded():
                    return None
                # A round from before the last invalidation might store dead rows, or leave out keys deleted since.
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
                self._company = self._company | set(found.company)
                straggled = False
            elif found and found.version >= start.version:
                rounds.leave(self._company)
                return found
            rounds.go_on()

    def _outcome(self, last: Round | None) -> Outcome:
        failed, skipped = (last.failed, last.skipped) if last else (self._failed, self._skipped)
        reused = len(self._work) - failed - skipped if self._reused is None else self._reused
        complete = read_version(self._header, last.version) if last and last.complete else None
        counts = _counts(reused, failed, skipped)
        if self._began is not None:
            took = duration(time.monotonic() - self._began)
            done = count(self._committed, "row")
            say(f"{self._header.url}: encoded {done} in {took}, {counts}")
        elif complete:
            say(f"{self._header.url}: nothing to encode, {counts}")
        return Outcome(self._committed, reused, failed, last.unnamed if last else 0, skipped, complete)

    def _with_keys(self, head: Version, force: bool = False) -> Version:
        settings = self._settings
        if not (force or settings.token) and (first := first_declaration(head, self._work, self._job)):
            return first
        return declared(
            head, self._work, prune=bool(settings.prune), token=settings.token, force=force, building=True
        )

    def _declare(self, force: bool = False) -> None:
        def declare() -> Version:
            return advance(self._header, lambda head: self._with_keys(head, force))

        self._declared = repairing(self._header, declare).version

    def _lead(self, rounds: Rounds, start: Version) -> Round:
        # The keys are declared only once, so this build does not undo what others delete or restamp meanwhile.
        if self._declared < start.invalidated:
            self._declare()
        most = self._limit.most if self._settings.on_error == "skip" else 0
        found = find_work(self._work, rounds.folder, self._caller.sizes.usual_rows, self._company, most)
        return replace(found, declared=self._declared)

    def _take_part(self, rounds: Rounds, found: Round) -> None:
        assert found.work is not None
        work = self._work
        loader = self._loader
        self._declared = max(self._declared, found.declared)
        equal_items = self._equal_items = self._find_equal_items(found.work.rows)
        if self._reused is None:
            self._reused = len(work) - found.work.rows - found.failed - found.skipped
        encoder = Encoder(
            work, self._settings, self._caller, self._name, found.version, self._explain, equal_items
        )
        start = functools.partial(
            loader.start_at, work.table, needless=equal_items.needless if equal_items else None
        )
        self._caller.suspects.refresh()
        loader.prepare()
        batches = batches_of(work, rounds.units(found, self._rate), found.fresh, self._caller.sizes, start)
        # Units are claimed and loaded just far enough ahead to keep every loading thread or process busy.
        # On a local disk, a claim alone takes less time than passing a batch between threads.
        if loader.ahead or not self._header.store.mappable():
            batches = prefetch(batches, max(1, loader.ahead))
        with (
            self._showing(rounds, found) as progress,
            contextlib.closing(batches),
            self._committing(rounds, found) as committer,
            contextlib.closing(encoder.finished(batches)) as results,
        ):
            for finished in self._timed(results):
                progress.advance(len(finished) + len(finished.failures))
                self._limit.count(finished)
                committer.put(finished)
                self._encoded += len(finished)
                self._in_round += len(finished)
                self._limit.check()
        self._limit.check_doubts()

    def _find_equal_items(self, missing: int) -> EqualItems | None:
        work = self._work
        if self._equal_items and self._equal_items.failed:
            self._copies_rows = False
        if not self._copies_rows:
            return None
        first_round = self._reused is None
        has_rows = missing < len(work)
        return repairing(self._header, lambda: EqualItems(work, first_round=first_round, has_rows=has_rows))

    @contextlib.contextmanager
    def _committing(self, rounds: Rounds, found: Round) -> Iterator[Committer]:
        seconds = self._settings.commit_seconds
        stamp = self._settings.stamp
        committer = self._committer = Committer(
            self._work, self._name, found.version, rounds.folder, seconds, stamp if callable(stamp) else None
        )
        try:
            yield committer
        finally:
            with uninterrupted():
                committer.close()
        self._committer = None
        self._committed += committer.committed
        self._failed += committer.failed
        self._skipped += committer.skipped

    def _timed(self, results: Iterator[EncodedRows | None]) -> Iterator[EncodedRows]:
        """Note how long each batch takes, for the heartbeat."""
        self._batch_began = began = time.monotonic()
        for finished in results:
            self._began = self._began or began
            self._slowest = max(self._slowest or 0, time.monotonic() - began)
            self._batch_began = None
            if finished is not None:
                yield finished
            self._batch_began = began = time.monotonic()
        self._batch_began = None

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
        others = rounds.encoded_by_others()
        stopped = threading.Event()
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

    def _rate(self) -> float:
        """The rows a second that this process has finished."""
        seconds = time.monotonic() - self._began if self._began else 0
        return self._encoded / seconds if seconds else 0.0

    def _report(self) -> dict[str, Any]:
        """What this process says of itself in its heartbeat."""
        began = self._batch_began
        committer = self._committer
        patience = FIRST_BATCH_SECONDS if self._slowest is None else STUCK_FACTOR * self._slowest
        return {
            "encoded": self._encoded,
            "in_round": self._in_round,
            "uncommitted": self._in_round - committer.committed if committer else 0,
            "rate": self._rate(),
            "stuck": began is not None and time.monotonic() - began > max(patience, takeover_seconds()),
        }
