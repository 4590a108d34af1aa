"""How the processes of a build share its work, with no rank and no collective call.

A build goes in rounds, each a folder under `work/`. One process leads: it surveys the cache and publishes
units. All claim units by create-if-absent. A round is over when no live process is busy in it; what the dead
and the stuck left undone, the next survey finds. Losing any of these files only costs work done twice.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import random
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from featcache.format.errors import CorruptError, StorageError
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import ListFile, ListReader
from featcache.format.memory.rows import Flags, Ints, ints_of
from featcache.format.storage.store import UploadGone
from featcache.readers.state.heartbeats import HeartbeatMonitor
from featcache.readers.tensors.row_groups import RowGroupTable
from featcache.writers.build.find_work import WORK, Round
from featcache.writers.build.heartbeats import heartbeat

ROUND = "round.json"
CHECK_SECONDS = 0.5
LONGEST_PAUSE = 2.0
SAMPLED_MEMBERS = 16
RUN_UNITS = 32
RUN_SECONDS = 0.5
"""A process that gets through a *run* of `RUN_UNITS` units within this time claims them with one file."""


def pauses() -> Iterator[None]:
    """Wait a little between looks, and longer the longer it has taken."""
    started = time.monotonic()
    while True:
        yield
        time.sleep(min(LONGEST_PAUSE, 0.01 + (time.monotonic() - started) / 10))


class Rounds:
    """One process's view of the rounds of one job."""

    def __init__(self, header: CacheHeader, job: str, name: str) -> None:
        """Starts in the newest round if that is going on or being prepared, and else in the one after."""
        self._store = header.store
        self._job = f"work/{job}"
        self._name = name
        self._watch = HeartbeatMonitor(header.store)
        self._random = random.Random(name)
        self._led = False
        self.others = 0
        """How many other members there were when their rows were last counted."""
        self.number = self._newest() or 1
        found = self._published()
        if found and not (found.work and self._is_alive()):
            self.number += 1

    @property
    def folder(self) -> str:
        return f"{self._job}/{self.number}"

    def attending(self, report: Callable[[], dict[str, Any]]) -> contextlib.AbstractContextManager[None]:
        return heartbeat(self._store, f"{self.folder}/members/{self._name}.json", report)

    def members(self) -> list[str]:
        return [
            name.removesuffix(".json") for name in self._store.names(f"{self.folder}/members") if name[0] != "."
        ]

    def encoded_by_others(self) -> int:
        """The rows of the other members. It is estimated from a few of many, or requests would grow as their square."""
        paths = [f"{self.folder}/members/{name}.json" for name in sorted(self.members()) if name != self._name]
        self.others = len(paths)
        some = paths[:: 1 + len(paths) // SAMPLED_MEMBERS]
        rows: int = sum(report.get("in_round", 0) for report in self._store.each(self._watch.report, some))
        return rows * len(paths) // max(1, len(some))

    def begin(self, lead: Callable[[], Round], *, wait: bool) -> Round | None:
        """Lead the round or wait for its leader. None if a later round has begun, or if it may not `wait`."""
        self._led = False
        for _ in pauses():
            names = self._store.names(self.folder)
            if ROUND in names:
                return self._published()
            if self.is_superseded():
                break
            attempts = sum(name.startswith("lead-") for name in names)
            if attempts and self._is_leading(attempts - 1):
                if not wait:
                    break
            # A leader that is no longer busy may have published since the folder was listed.
            elif self._claim(f"lead-{attempts}") and ROUND not in self._store.names(self.folder):
                return self._lead(lead)
        return None

    def units(self, found: Round, rate: Callable[[], float] = lambda: 0) -> Iterator[tuple[int, Ints, Flags]]:
        """Claim units while there are any: each one's first row, its keys' ranks, and where its groups begin.

        `rate` tells how many rows a second this process has finished so far.
        """
        assert found.work is not None
        checked = time.monotonic()
        # The work file goes when the round's folder is cleared, and the round is then over.
        with contextlib.suppress(CorruptError, FileNotFoundError):
            table = RowGroupTable.of_list(self._store, ListReader(self._store, found.work, WORK))
            for edges in self._claims(found.units, rate):
                if time.monotonic() - checked > CHECK_SECONDS:
                    self._store.stat(found.work.path)
                    if self.is_superseded():
                        return
                    checked = time.monotonic()
                rows = table.take(np.arange(edges[0], edges[-1]))
                ranks = ints_of(rows["_at"])
                begins = np.array(rows["_first"])
                for start, stop in itertools.pairwise(edges):
                    unit = slice(start - edges[0], stop - edges[0])
                    yield start, ranks[unit], begins[unit]

    def is_superseded(self) -> bool:
        return self._newest() > self.number

    def is_over(self) -> bool:
        return self.is_superseded() or not any(self._watch.busy(f"{self.folder}/members"))

    def go_on(self) -> None:
        self.number = max(self.number + 1, self._newest())

    def leave(self, company: Collection[str]) -> None:
        """Clear the job's folder after the last round, unless a member or one of `company` may still read it."""
        if {*company, *self.members()} <= {self._name} and not self.is_superseded():
            self._store.clear(self._job)

    def _is_leading(self, attempt: int) -> bool:
        leader = self._watch.report(f"{self.folder}/lead-{attempt}").get("name")
        return leader not in (None, self._name) and any(self._watch.busy(f"{self.folder}/members", leader))

    def _lead(self, lead: Callable[[], Round]) -> Round | None:
        try:
            found = lead()
            self._led = True
        except UploadGone:
            # Others took this process for gone, and have cleared its round.
            return None
        with contextlib.suppress(StorageError):
            self._store.publish(f"{self.folder}/{ROUND}", json.dumps(asdict(found)).encode(), durable=False)
        # While there is work, the round before stays, for its members to learn who else was in it.
        oldest = self.number - 1 if found.work else self.number
        for name in self._store.names(self._job):
            if name.isdigit() and int(name) < oldest:
                self._store.clear(f"{self._job}/{name}")
        return self._published() or found

    def _claims(self, edges: list[int], rate: Callable[[], float]) -> Iterator[list[int]]:
        """The edges of consecutive units that this process has won. After a lost claim it goes on elsewhere."""
        total = len(edges) - 1
        shared: dict[int, bool] = {}
        free = [0] if self._led else list(range(total))
        while free:
            unit = self._random.choice(free)
            while unit < total:
                run, within = divmod(unit, RUN_UNITS)
                stop = min(total, unit + RUN_UNITS)
                quick = not within and edges[stop] - edges[unit] <= RUN_SECONDS * rate()
                if not (quick and self._claim(f"runs/{run}")):
                    stop = unit + 1
                    if run not in shared:
                        shared[run] = self._share(run)
                    if not (shared[run] and self._claim(f"units/{unit}")):
                        break
                yield edges[unit : stop + 1]
                unit = stop
            free = [unit for unit in self._free_units(total) if shared.get(unit // RUN_UNITS, True)]

    def _share(self, run: int) -> bool:
        """Have the units of a run claimed one by one. False if a process has claimed the whole run."""
        return self._store.publish(f"{self.folder}/runs/{run}", b"shared", durable=False)

    def _free_units(self, total: int) -> list[int]:
        runs, units = (
            {int(name) for name in self._store.names(f"{self.folder}/{kind}") if name.isdigit()}
            for kind in ("runs", "units")
        )
        # A run in which no unit is claimed has been claimed whole, or a process is just about to begin it.
        runs -= {unit // RUN_UNITS for unit in units}
        return [unit for unit in range(total) if unit not in units and unit // RUN_UNITS not in runs]

    def _newest(self) -> int:
        return max((int(name) for name in self._store.names(self._job) if name.isdigit()), default=0)

    def _is_alive(self) -> bool:
        with contextlib.suppress(FileNotFoundError, StorageError):
            now = 0.0
            # Only an object store gives all files their times from one clock.
            if self._store.remote:
                self._store.put(path := f"{self.folder}/clock-{self._name}", b"")
                now = self._store.stat(path).modified
            return any(self._watch.busy(f"{self.folder}/members", now=now))
        return False

    def _claim(self, name: str) -> bool:
        # Without a nonce, this process would take one of its own earlier claims for a new one.
        claim = {"name": self._name, "nonce": secrets.token_hex(8)}
        return self._store.publish(f"{self.folder}/{name}", json.dumps(claim).encode(), durable=False)

    def _published(self) -> Round | None:
        """The round's file, if it exists. A file that a crash has emptied stands for a round that is long over."""
        try:
            document = json.loads(self._store.read(f"{self.folder}/{ROUND}"))
            return Round(
                **document | {"work": document["work"] and ListFile.from_json(document["work"], "work")}
            )
        except FileNotFoundError:
            return None
        except (KeyError, TypeError, ValueError):
            return Round(version=-1)
