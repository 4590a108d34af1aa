"""Calling the user's encoder so that a bad item costs only itself, and only a bad item is given up."""

from __future__ import annotations

import contextlib
import traceback
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from featcache.format.errors import CacheError, SchemaError, brief, count, log, some_rows
from featcache.format.memory.rows import Ints, runs_of
from featcache.writers.encode.attempts import Attempts, Calling, Convert
from featcache.writers.encode.batching import BatchSizes, WorkBatch
from featcache.writers.encode.faults import Fault, OnPurpose
from featcache.writers.encode.lanes import Call, in_turn
from featcache.writers.encode.loading import ItemLoader
from featcache.writers.encode.options import Settings
from featcache.writers.encode.suspects import Suspects, Suspicion
from featcache.writers.encode.workers import WorkerDied, WorkersUnusable
from featcache.writers.intake.batch import key_values
from featcache.writers.intake.work_list import WorkList

T = TypeVar("T")
LONGEST_MESSAGE = 1_000
KEPT = "What was finished is committed."
MOST_NAMED_KEYS = 64
STRIKES = 3
"""How often an item must fail alone, with a witness that works in between, before the item is at fault."""
FLAKY_STRIKES = 8


class Skip(OnPurpose):
    """Raise it in a dataset, in `load` or in the encoder to leave an item out: `raise fc.Skip("too short")`.

    The key is recorded with that reason in `Snapshot.skipped`, and the cache is complete without it. This works
    whatever `on_error` is, and does not count towards `max_failed`. If an encoder raises it for a batch, the items
    are encoded one at a time, and only those for which it raises again are skipped.
    """


class ColumnMismatch(SchemaError):
    """The encoder's result does not fit the columns, through no fault of the item.

    It always stops the build, and reaches the user as a plain `SchemaError`.
    """


@dataclass(frozen=True, slots=True)
class Encoded(Generic[T]):
    ordinals: Ints
    groups: Ints
    value: T
    last: bool
    """Whether the encoder is not called again for this batch, so that memory of its own stays as it is."""


@dataclass(frozen=True, slots=True)
class Failed:
    """Some keys of one group that could not be encoded."""

    ordinals: Ints
    group: int
    reason: str
    skip: bool
    proven: bool = False
    """Whether the items were shown to be at fault. Only a build with on_error="skip" looks into that."""
    passing: bool = False


@dataclass(frozen=True, slots=True)
class _BatchWork(Generic[T]):
    """A batch, and what is to be done with it."""

    batch: WorkBatch
    convert: Convert[T]
    advice: str | None
    """The advice that is added to an error. None for a batch of the build itself."""
    proving: bool
    """Whether the batch's failures may become skips."""

    @property
    def check(self) -> Convert[Any]:
        """Checks a witness's result. Any other `convert` than the build's may count its items, so it is not used."""
        return self.convert if self.advice is None else lambda *_: None


class Caller:
    def __init__(self, work: WorkList, settings: Settings, loader: ItemLoader) -> None:
        self._work = work
        self._settings = settings
        self._loader = loader
        self._attempts = Attempts(work, settings.encode, loader)
        self.sizes = BatchSizes(work, settings)
        self.suspects = Suspects(work, settings)

    def batch(self, ordinals: Ints, groups: Ints | None = None) -> WorkBatch:
        """Start loading any rows of the work list, as for a trial or a recheck."""
        return self._attempts.batch(ordinals, groups)

    def results(self, batch: WorkBatch, convert: Convert[T], advice: str = "") -> Iterator[Encoded[T] | Failed]:
        """Encode the groups that loaded: together, in halves if memory runs out, and one by one after an error.

        `convert` gets each result with its ordinals, and may refuse it. With on_error="raise", errors are raised,
        with a note of their keys and the `advice`. So is an outage or a broken device, whatever `on_error` is.
        """
        return in_turn(self._steps(_BatchWork(batch, convert, advice, proving=False)))

    def steps(self, batch: WorkBatch, convert: Convert[T]) -> Iterator[Call | Encoded[T] | Failed]:
        """As `results`, but the calls are yielded for the build to make. `convert` may also get a witness's result."""
        return self._steps(_BatchWork(batch, convert, None, proving=self._settings.on_error == "skip"))

    def must_be_alone(self, batch: WorkBatch) -> bool:
        """Whether other calls at the same time would hide what breaks the device, or disturb a group's state."""
        return bool(self.suspects.among(batch.ordinals) or (self._work.keep_together and not batch.fresh))

    def _steps(self, job: _BatchWork[T], strikes: int = 1) -> Iterator[Call | Encoded[T] | Failed]:
        """`strikes` counts how often the batch has been loaded."""
        batch = job.batch
        unloaded = {place: Fault.of(error, loading=True) for place, error in batch.items.errors().items()}
        self._attempts.flaky |= strikes > 1 and len(unloaded) < len(batch.ordinals)
        lost = batch.groups[[*unloaded, *batch.items.passed_over()]].tolist()
        for place, fault in list(unloaded.items()):
            if fault.on_purpose or not job.proving:
                yield self._failed(job, np.array([place]), unloaded.pop(place))
        if suspects := self.suspects.among(batch.ordinals):
            for failed in self._convicted(batch, suspects):
                lost.append(failed.group)
                yield failed
            if not self._attempts.worked:
                yield from self._search(job)
        sound = np.flatnonzero(~np.isin(batch.groups, lost)) if lost else np.arange(len(batch.groups))
        tries = _by_group(batch, sound) if suspects else [sound]
        yield from self._encoded(
            job, [part for places in tries for part in self._cut(batch, places)], not unloaded
        )
        if unloaded:
            yield from self._unloaded(job, unloaded, strikes)

    def _encoded(
        self, job: _BatchWork[T], first: list[Ints], last: bool
    ) -> Iterator[Call | Encoded[T] | Failed]:
        batch = job.batch
        attempts = self._attempts
        grouped = bool(self._work.keep_together)
        tries = deque(first)
        fitted = self.sizes.fits
        lost: set[int] = set()
        strikes: Counter[int] = Counter()
        batch_reason = None
        while tries:
            places = tries.popleft()
            ordinals = batch.ordinals[places]
            groups = batch.groups[places]
            if (group := int(groups[0])) in lost:
                continue
            # Where the build may go on, a witness soon tells an outage from a batch that the service cannot take.
            patient = attempts.worked and not self._settings.tolerant
            outcome = yield from attempts.with_retries(batch, places, job.convert, patient)
            if not isinstance(outcome, Fault):
                self.sizes.count_success()
                attempts.flaky |= group in strikes
                if not grouped or (batch.ends_group and not tries):
                    attempts.remember(ordinals)
                yield Encoded(ordinals, groups, outcome, last and not tries)
                continue
            if outcome.breaks_device:
                self._stop_for_device(job, places, outcome)
            if outcome.out_of_memory and len(places) > 1:
                outcome.release()
                self._halve(ordinals)
                tries = deque(part for some in (places, *tries) for part in self._cut(batch, some))
                continue
            if not self._goes_on(outcome.error):
                self._raise(job, places, outcome)
            witnessed = yield from self._witnessed(job, places, outcome)
            if group != groups[-1]:
                batch_reason = reason_of(outcome.error)
                tries.extendleft(reversed(_by_group(batch, places)))
                continue
            strikes[group] += 1
            doubted = job.proving and not outcome.on_purpose and not outcome.passing
            # A group cannot be tried again from its middle, so its second try is in the next round.
            if doubted and not grouped and strikes[group] < (self._strikes_needed if witnessed else 2):
                # It waits behind the batch's other items, of which one may become the first witness.
                tries.append(places)
                continue
            # An item that does not fit even alone says nothing about the size of other batches.
            if outcome.out_of_memory:
                self.sizes.fits = fitted
            lost.add(group)
            yield self._failed(job, places, outcome, doubted and witnessed and not (grouped and batch.fresh))
        if batch_reason and not lost:
            self._say_once(
                "alone",
                "a batch failed, but each of its items succeeded alone, which is slow. "
                f"The batch raised {batch_reason}",
            )

    def _unloaded(
        self, job: _BatchWork[T], faults: dict[int, Fault], strikes: int
    ) -> Iterator[Call | Encoded[T] | Failed]:
        """Load these places again until they work or are shown to be bad."""
        batch = job.batch
        grouped = bool(self._work.keep_together)
        witnessed = yield from self._witnessed(job, np.array(list(faults)), next(iter(faults.values())))
        again = []
        for place, fault in faults.items():
            # An item that ends a worker process has been given several already.
            enough = grouped or strikes >= self._strikes_needed or isinstance(fault.error, WorkerDied)
            if witnessed and not fault.passing and not enough:
                again.append(place)
            else:
                proven = witnessed and not fault.passing and not (grouped and batch.fresh)
                yield self._failed(job, np.array([place]), fault, proven)
        if again:
            reloaded = replace(self.batch(batch.ordinals[again], batch.groups[again]), fresh=batch.fresh)
            yield from self._steps(replace(job, batch=reloaded), strikes + 1)

    def _witnessed(self, job: _BatchWork[Any], places: Ints, fault: Fault) -> Calling[bool]:
        """Whether an item that worked before works after `fault`. False if none is known. An outage is raised."""
        attempts = self._attempts
        if fault.on_purpose or not (job.proving or fault.passing):
            fault.release()
            return False
        if not len(attempts.witness) and (fault.passing or not job.batch.fresh):
            yield from self._search(job)
        if not len(attempts.witness) and fault.passing:
            self._raise(job, places, fault)
        fault.release()
        if not len(attempts.witness):
            return False
        outage = yield from attempts.outage(fault, None if fault.loading else job.check)
        if outage is None:
            return True
        if not (fault.loading or fault.passing or outage.loading or outage.passing or outage.out_of_memory):
            self._stop_for_device(job, places, fault, outage)
        raise CacheError(
            f"The build of {self._work.header.url} stopped, since items that worked before now fail, with "
            f"{brief(reason_of(outage.error), 400)}. So the items are not at fault, and none of these was skipped. "
            "Look for a busy GPU, a lost mount or a service that is down, then run again. "
            f"{job.advice or KEPT}"
        ) from outage.error

    def _search(self, job: _BatchWork[Any]) -> Calling[None]:
        def avoid(some: Ints) -> bool:
            return some[0] in job.batch.ordinals or bool(self.suspects.among(some))

        return self._attempts.search(avoid, job.check)

    @property
    def _strikes_needed(self) -> int:
        return FLAKY_STRIKES if self._attempts.flaky else STRIKES

    def _convicted(self, batch: WorkBatch, suspects: dict[int, Suspicion]) -> Iterator[Failed]:
        """The items that are not tried again, since they would break this process's device too."""
        for place, ordinal in enumerate(batch.ordinals.tolist() if self._settings.tolerant else []):
            suspicion = suspects.get(ordinal)
            if suspicion and suspicion.certain and suspicion.stamp in (None, self._stamp(batch, place)):
                reason = f"It broke the device twice, with {suspicion.reason}"
                yield Failed(batch.ordinals[[place]], int(batch.groups[place]), reason, False, proven=True)

    def _stamp(self, batch: WorkBatch, place: int) -> str | None:
        with contextlib.suppress(Exception):
            batch.items.part([place])
            stamp: str | None = self._work.row_stamps(batch.ordinals[[place]])[0].as_py()
            return stamp
        return None

    def _stop_for_device(
        self, job: _BatchWork[Any], places: Ints, fault: Fault, outage: Fault | None = None
    ) -> NoReturn:
        """Nothing works in this process after these places, so leave a note for the next."""
        ordinals = job.batch.ordinals[places]
        groups = job.batch.groups[places]
        reason = reason_of(fault.error)
        certain = bool(groups[0] == groups[-1] and self._attempts.worked and self.suspects.among(ordinals))
        stamp = self._stamp(job.batch, int(places[0])) if certain and len(places) == 1 else None
        self.suspects.note(ordinals, Suspicion(reason, certain, stamp))
        if certain:
            remedy = (
                'Run the job again, and with on_error="skip" it leaves that out. If you correct the encoder first, '
                "pass retry=True."
            )
        else:
            remedy = "Run the job again, and it tries these keys one at a time to find which of them does that."
        if not self._settings.tolerant:
            self._raise(job, places, fault, f"This process can no longer use its GPU. {remedy}")
        keys = key_values(self._work.keys(ordinals[:MOST_NAMED_KEYS]))
        named = ", ".join(map(brief, keys)) + (", ..." if len(ordinals) > len(keys) else "")
        why = "CUDA needs a new process after that"
        if outage:
            why = f"An item that had worked now raises {brief(reason_of(outage.error), 400)}"
        raise CacheError(
            f"The build of {self._work.header.url} stopped, since nothing works in this process after the batch of "
            f"the {'key' if len(keys) == 1 else 'keys'} {named} raised {brief(reason, 400)}. {why}. No key was "
            f"skipped for it. {remedy} {job.advice or KEPT}"
        ) from fault.error

    def _cut(self, batch: WorkBatch, places: Ints) -> list[Ints]:
        spans = self.sizes.spans(batch.ordinals[places], batch.groups[places])
        return [places[start:stop] for start, stop in spans]

    def _halve(self, ordinals: Ints) -> None:
        self.sizes.halve(ordinals)
        self._say_once(
            "memory",
            f"the encoder ran out of memory with {count(len(ordinals), 'item')}. The build goes on, and halves "
            "the batch whenever that happens. A smaller batch_size or budget would save those attempts.",
        )

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._settings.said:
            self._settings.said.add(topic)
            log.warning("%s: %s", self._work.header.url, text)

    def _goes_on(self, error: Exception) -> bool:
        stops = isinstance(error, ColumnMismatch | WorkersUnusable)
        return isinstance(error, Skip) or (self._settings.tolerant and not stops)

    def _failed(self, job: _BatchWork[Any], places: Ints, fault: Fault, proven: bool = False) -> Failed:
        if not self._goes_on(fault.error):
            self._raise(job, places, fault)
        ordinals = job.batch.ordinals[places]
        group = int(job.batch.groups[places[0]])
        return Failed(ordinals, group, reason_of(fault.error), fault.on_purpose, proven, fault.passing)

    def _raise(self, job: _BatchWork[Any], places: Ints, fault: Fault, remedy: str | None = None) -> NoReturn:
        keys = some_rows(self._work.keys(job.batch.ordinals[places]))
        url = self._work.header.url
        step = self._loader.step if fault.loading else "encode"
        where = f"This happened in {step}, for the {'key' if len(places) == 1 else 'keys'} {keys} of {url}."
        if isinstance(fault.error, ColumnMismatch):
            raise SchemaError(f"{fault.error} {where}") from None
        if fault.passing:
            remedy = (
                "It was tried several times, with growing pauses. Run again once the service or mount is back."
            )
        elif remedy is None and job.advice is None:
            remedy = 'With on_error="skip" a build notes the items that fail, and goes on.'
        advice = KEPT if job.advice is None else job.advice
        fault.error.add_note(" ".join(filter(None, [where, advice, remedy])))
        raise fault.error


def _by_group(batch: WorkBatch, places: Ints) -> list[Ints]:
    return [places[start:stop] for start, stop in runs_of(batch.groups[places])]


def reason_of(error: Exception) -> str:
    text = str(error) if isinstance(error, Skip) else ""
    text = text or traceback.format_exception_only(error)[0].strip()
    return text[:LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
